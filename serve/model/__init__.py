"""The decoder's forward pass, and loading it."""
