"""Decode and prefill beside another checkout of fp8kit, whose C core is built. The two take turns."""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path

from .harness import machine, print_table

LEAST_RATIO = 0.97
# Each case's prompts, tokens in a prompt, and tokens to generate. The rate counts whichever there are more of.
CASES = {"decode": (1, 1, 64), "prefill of 512": (1, 512, 1), "16 streams": (16, 1, 32)}
_WORKER = """
import random, sys, time
from serve import LLM, SamplingParams
llm = LLM(sys.argv[1], speculative_config=None, max_model_len=1024)
for line in sys.stdin:
    count, length, tokens = map(int, line.split())
    prompts = [random.choices(range(1000, 20000), k=length) for _ in range(count)]
    started = time.perf_counter()
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True), use_tqdm=False)
    seconds = time.perf_counter() - started
    time.sleep(0.05)  # until its threads have stopped spinning
    print(count * max(length, tokens) / seconds, flush=True)
"""


def start(checkout: Path, model: Path) -> "subprocess.Popen[str]":
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(checkout), str(checkout / "kernels")])}
    command = [sys.executable, "-c", _WORKER, str(model.resolve())]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=checkout, env=environment
    )


def rate(worker: "subprocess.Popen[str]", case: str) -> float:
    assert worker.stdin and worker.stdout
    print(*CASES[case], file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--model", type=Path, required=True, help="a checkpoint that both can serve")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    rows, ratios = [], []
    with start(Path(__file__).parents[1], args.model) as ours, start(args.checkout.resolve(), args.model) as theirs:
        for case in CASES:
            pairs = [(rate(ours, case), rate(theirs, case)) for _ in range(args.rounds + 1)][1:]
            ratios.append(statistics.median(here / there for here, there in pairs))
            rates = (f"{statistics.median(column):.0f}" for column in zip(*pairs, strict=True))
            rows.append([case, *rates, f"{ratios[-1]:.3f}x"])
    print(f"{machine()}\n")
    print_table(["Tokens a second", "here", "there", "median ratio"], rows)
    return int(min(ratios) < LEAST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
