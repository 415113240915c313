"""Images: from pixels to the rows that stand for them in the language model."""
