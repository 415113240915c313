"""An FP8 checkpoint in each dialect: planned, written, validated and read."""
