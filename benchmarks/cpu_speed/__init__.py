"""Tokens per second on a CPU: fp8kit beside llama.cpp, in turns, with the machine's limits."""
