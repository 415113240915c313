"""The quantizer's cost on models that no family row describes: a real one, and the plan of a very large one."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from .processes import measured

_SAVE = """
import pathlib, sys
from benchmarks.random_model import save_hollow_deepseek_v3
save_hollow_deepseek_v3(pathlib.Path(sys.argv[1]))
"""
_PEER = Path(__file__).with_name("llm_compressor_peer.py")
_ROUNDS = 3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="allenai/OLMo-2-0425-1B-Instruct")
    parser.add_argument("--peer-python", required=True, help="the Python of an environment that has llmcompressor")
    args = parser.parse_args()
    ours, theirs = [], []
    quantize = [sys.executable, "-m", "quantize", "--no-verify", "--model"]
    for _ in range(_ROUNDS):
        with tempfile.TemporaryDirectory() as scratch:
            ours.append(measured(*quantize, args.model, "--out", f"{scratch}/ours"))
            peer = ["--model", args.model, "--out", f"{scratch}/theirs", "--recipe", "model-free"]
            theirs.append(measured(args.peer_python, _PEER, *peer))
    with tempfile.TemporaryDirectory() as scratch:
        measured(sys.executable, "-c", _SAVE, scratch)
        plan = measured(*quantize, scratch, "--dry-run")

    from .harness import machine, print_table

    own, other = ([*map(statistics.median, zip(*runs, strict=True))] for runs in (ours, theirs))
    costs = {"fp8kit": own, "llm-compressor, `model_free_ptq`": other, "DeepSeek-V3's plan": plan}
    print(machine())
    print_table(
        ["", "seconds", "peak GB"], [[name, f"{cost[0]:.1f}", f"{cost[1]:.2f}"] for name, cost in costs.items()]
    )
    return int(own[0] > 0.6 * other[0] or own[1] >= 0.8 or plan[0] >= 30 or plan[1] >= 2)


if __name__ == "__main__":
    sys.exit(main())
