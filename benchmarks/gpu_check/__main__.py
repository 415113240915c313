"""The command `python -m benchmarks.gpu_check`."""

import argparse
import importlib
import sys
import time
from collections.abc import Callable
from functools import partial

import torch

from . import __doc__ as description
from .isolation import isolated
from .parts import PARTS, TARGETS, Job, describe_card, on_simulated, plan
from .sizes import FULL, TOY

Run = Callable[[Job], str | None]  # returns why the job failed, if it did


def check(parts: dict[str, dict[str, Job]], chosen: list[str], run: Run) -> int:
    """Runs each job even if an earlier one fails. A missed mark is no failure: the tiles may need tuning."""
    outcomes = dict.fromkeys(parts, "not asked for")
    for part in chosen:
        started, faults = time.perf_counter(), []
        for name, job in parts[part].items():
            print(f"\n## {part}: {name}\n", flush=True)
            if fault := run(job):
                print(f"FAILED: {fault}", flush=True)
                faults.append(f"{fault} ({name})")
        outcomes[part] = (
            f"FAILED: {'; '.join(faults)}" if faults else f"passed in {time.perf_counter() - started:.0f} s"
        )
    print("\n" + "\n".join(f"{part}: {outcome}" for part, outcome in outcomes.items()))
    return int(any(outcome.startswith("FAILED") for outcome in outcomes.values()))


def simulating(target: str, seconds: float) -> Run:
    """CUDA does not survive a fork, but its simulation does, so each job is spared the slow imports."""
    print("This card is simulated, so the times, and how they compare with the marks, mean nothing.", flush=True)
    importlib.import_module("transformers.modeling_utils")
    return lambda job: isolated(partial(on_simulated, target, job), seconds, "fork")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=description)
    add = parser.add_argument
    add("--only", choices=PARTS, action="append", help="run this part alone; may be repeated")
    add("-k", default="", metavar="WORDS", help="select among the tests of the part `tests`, as in pytest")
    add("--toy", action="store_true", help="tiny sizes; without a GPU, on a simulated sm_90")
    add("--simulate", choices=TARGETS, help="tiny sizes, on a simulated card of this kind")
    add("--time-limit", type=float, default=480, metavar="SECONDS", help="for each process (default: %(default)s)")
    args = parser.parse_args()
    if not 0 < args.time_limit <= 86400:
        parser.error("--time-limit must be above 0 and at most 86400")
    run: Run = partial(isolated, seconds=args.time_limit, start_method="spawn")
    if args.simulate or not torch.cuda.is_available():
        if not (args.toy or args.simulate):
            sys.exit("error: there is no GPU; --toy runs the same steps on a simulated one")
        run = simulating(args.simulate or "sm_90", args.time_limit)
    if fault := run(describe_card):
        sys.exit(f"error: {fault}")
    parts = plan(TOY if args.toy or args.simulate else FULL, args.k)
    return check(parts, list(dict.fromkeys(args.only or parts)), run)


if __name__ == "__main__":
    sys.exit(main())
