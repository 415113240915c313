"""Loads tiny checkpoints in vLLM's own code, on a CPU, and holds `fp8kit check` to what happens: `make vllm-check`.

`cases` and `verdicts` run in our environment. `worker` runs in a process of its own, which has vLLM on its path.
"""
