"""The command that rewrites a checkpoint in a portable form."""
