"""Seconds from a command to its first token, beside importing torch alone."""

import argparse
import json
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from functools import partial

from .harness import machine, print_table, server


def first_output(*arguments: str) -> float:
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout and process.stdout.read(1), "it printed nothing"
        return time.perf_counter() - started


def first_response(model: str) -> float:
    started = time.perf_counter()
    with server(model, "--disable-log-requests") as (_, port):
        body = json.dumps({"prompt": "Hello", "max_tokens": 1}).encode()
        urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/completions", body).read()
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="an FP8 checkpoint")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    cases: dict[str, Callable[[], float]] = {
        "import torch": partial(first_output, "-u", "-c", "import torch; print()"),
        "--prompt": partial(first_output, "-m", "serve", args.model, "--prompt", "Hello", "--max-tokens", "1"),
        "a server and one request": partial(first_response, args.model),
    }
    rounds = [[measure() for measure in cases.values()] for _ in range(args.rounds)]
    print(f"{args.model} on {machine()}; the median of {args.rounds} rounds\n")
    print_table([*cases], [[f"{statistics.median(times):.1f} s" for times in zip(*rounds, strict=True)]])


if __name__ == "__main__":
    main()
