"""The ways to put a step through transformers' model in Python. The start-up proof chooses among them."""
