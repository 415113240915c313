"""Tokens per second on a CPU: fp8kit beside llama.cpp, in turns, with the machine's limits."""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from urllib.parse import quote

from fp8_format.checkpoint.validation import open_checkpoint
from fp8_kernels.cpu.library import Library
from quantize import quantize

from ..harness import ROOT, machine, print_table
from . import llama_cpp, ours
from .cases import CASES, DECODE, ENOUGH_OF_THE_LIMIT, MOST_MEMORY, PREFILL, SMALL_MODEL_DECODE, Case
from .limits import Machine, limit
from .models import MODELS, SMALL_MODEL, made_once, original

CACHE = ROOT / "build/bench"  # llama.cpp, and each model in both formats
MEMORY = "memory"
MISSED = "missed"

Rows = list[list[str]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("--model", nargs="+", default=[*MODELS], help=f"16-bit models, or of {', '.join(MODELS)}")
    parser.add_argument("--llama-bench", type=Path, help="your own build, with llama-batched-bench beside it")
    parser.add_argument("--gguf", type=Path, help="your own Q8_0 of the one model")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long-rounds", type=int, default=1, help="of the cases that first read 2,048 tokens")
    every = [*CASES, MEMORY]
    parser.add_argument("--only", nargs="+", choices=every, default=every, metavar="CASE", help=f"of {every}")
    parser.add_argument(
        "--quick", action="store_const", dest="only", const=[DECODE, PREFILL], help="only decode and prefill"
    )
    args = parser.parse_args()
    if args.gguf and len(args.model) > 1:
        parser.error("--gguf is of one model: name it with --model")
    if min(args.rounds, args.long_rounds) < 1:
        parser.error("there must be at least one round")
    return args


def speed_rows(name: str, fp8: Path, bench: Path, gguf: Path, host: Machine, args: argparse.Namespace) -> Rows:
    """Each round times llama.cpp, then the machine's limits, then fp8kit."""
    cases = {label: CASES[label] for label in args.only if label in CASES}
    loaded = {weight_only: ours.load(fp8, weight_only) for weight_only in {case.weight_only for case in cases.values()}}
    for case in cases.values():  # records its steps
        ours.rate(loaded[case.weight_only], case._replace(prompt=1, new_tokens=3))
    inventory = open_checkpoint(fp8).inventory
    rounds: dict[str, list[tuple[float, float, float]]] = defaultdict(list)
    turns = Counter({case.shape: args.long_rounds if case.long else args.rounds for case in cases.values()})
    for shape in turns.elements():
        theirs = llama_cpp.rate(bench, gguf, shape)
        peaks = host.bytes_a_second(), host.products_a_second()
        for label, case in cases.items():
            if case.shape == shape:
                llm = loaded[case.weight_only]
                rounds[label].append((ours.rate(llm, case), theirs, limit(case, inventory, llm._engine.spec, *peaks)))
    return [_speed_row(name, label, case, rounds[label]) for label, case in cases.items()]


def _speed_row(name: str, label: str, case: Case, rounds: list[tuple[float, float, float]]) -> list[str]:
    ours_median, theirs_median, _ = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(here / there for here, there, _ in rounds)
    share = statistics.median(here / most for here, _, most in rounds)
    least = case.least_ratio
    if least and case.bound_by_memory and name in (SMALL_MODEL, MODELS[SMALL_MODEL]):
        least = SMALL_MODEL_DECODE
    reached = ratio >= least or (case.bound_by_memory and share >= ENOUGH_OF_THE_LIMIT)
    figures = [f"{ours_median:.1f}", f"{theirs_median:.1f}", f"{ratio:.2f}x", f"{share:.0%}"]
    print(name, label, *figures, file=sys.stderr)
    return [name, label, *figures, "" if reached else MISSED]


def memory_row(name: str, fp8: Path) -> list[str]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        resident = pool.apply(ours.loaded_bytes, (fp8,))
    size = sum(path.stat().st_size for path in fp8.glob("*.safetensors"))
    head = open_checkpoint(fp8).inventory.head
    copy = head.rows * head.columns
    ratio = (resident - copy) / size
    megabytes = [f"{count / 1e6:.0f}" for count in (size, resident, copy)]
    return [name, *megabytes, f"{ratio:.2f}x", "" if ratio <= MOST_MEMORY else MISSED]


def main() -> int:
    args = parse_arguments()
    isa = Library().isa
    bench = None
    if set(args.only) & set(CASES):
        bench = args.llama_bench or llama_cpp.build(CACHE, isa)
    speeds: Rows = []
    memories: Rows = []
    with tempfile.TemporaryDirectory() as scratch:
        host = Machine(isa, Path(scratch))
        for name in args.model:
            folder = (CACHE if name in MODELS else Path(scratch)) / quote(name, safe="")  # any other may change
            source = original(name, folder)
            fp8 = made_once(folder / "fp8", partial(quantize, source, verify=False))
            if bench:
                gguf = args.gguf or made_once(folder / "Q8_0.gguf", partial(llama_cpp.convert, CACHE, source))
                speeds += speed_rows(name, fp8, bench, gguf, host, args)
            if MEMORY in args.only:
                memories.append(memory_row(name, fp8))
        peaks = f"reads {host.bytes_a_second() / 1e9:.0f} GB/s and peaks at {host.products_a_second() / 5e8:.0f} GFLOPS"
    print(f"\n{machine()}. It {peaks}. Medians of {args.rounds} and {args.long_rounds} rounds.\n")
    print_table(["Tokens a second", "", "fp8kit", "llama.cpp", "ratio", "of the limit", ""], speeds)
    print_table(["MB", "checkpoint", "loaded", "the head's copy", "the rest, to the checkpoint", ""], memories)
    return int(any(row[-1] == MISSED for row in speeds + memories))


if __name__ == "__main__":
    sys.exit(main())
