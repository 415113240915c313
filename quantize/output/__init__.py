"""Writes a checkpoint, and puts its folder in place whole."""
