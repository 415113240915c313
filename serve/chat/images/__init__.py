"""From the image parts of a conversation to the rows that the engine is given."""
