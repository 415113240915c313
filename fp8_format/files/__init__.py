"""Finding, reading and replacing a model's files."""
