"""From a user's data to statistics of each matrix's inputs."""
