"""Sample text and conversations, as calibration and evaluation read them."""
