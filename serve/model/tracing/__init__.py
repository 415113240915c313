"""Turns a forward pass into a list of calls: trace it, swap and fuse its parts, split it, and run it."""
