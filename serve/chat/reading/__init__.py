"""Reads an answer by its control tokens and its structure, in a format that is derived from the chat template."""
