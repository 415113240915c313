"""The FP8 cast, and the ways of sharing a scale."""
