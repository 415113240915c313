"""Requests in, tokens out: scheduling, sampling and detokenizing."""
