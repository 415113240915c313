"""The inventory of any model that transformers knows: built without weights, watched, and named as on disk."""
