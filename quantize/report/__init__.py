"""What a run tells the user: on the terminal, and in the output folder."""
