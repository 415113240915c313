"""The process that has vLLM. For each line `[folder, ranks]` of JSON, it answers with a line `[outcome, evidence]`."""

import functools
import json
import os
import sys

import torch

from . import host


@functools.lru_cache(maxsize=1)
def _meaning(folder):
    return torch.load(f"{folder}.meaning")


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever vLLM prints is no answer
    host.install()
    import vllm

    from . import comparing, loading, mixers, products

    for module in (products, mixers, loading):
        module.install()
    torch.use_deterministic_algorithms(True, warn_only=True)  # torch.empty gives NaN, so an unfilled weight shows
    print(json.dumps(vllm.__version__), file=answers, flush=True)
    for line in sys.stdin:
        folder, ranks = json.loads(line)
        print(json.dumps(comparing.outcome(folder, _meaning(folder), ranks)), file=answers, flush=True)


if __name__ == "__main__":
    main()
