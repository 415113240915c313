"""Runs a model of any size, with the weights of one layer at a time."""
