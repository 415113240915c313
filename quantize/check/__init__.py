"""The command that explains a checkpoint."""
