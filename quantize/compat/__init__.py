"""Other tools' checkpoints, and what other engines make of ours."""
