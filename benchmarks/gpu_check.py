"""Tests the Triton kernels on this GPU, then times the GEMM and decoding. It installs and downloads nothing."""

import argparse
import contextlib
import gc
import itertools
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from torch.profiler import ProfilerActivity

from fp8_format.errors import first_line
from fp8_format.models.architecture import parse_architecture
from fp8_format.models.layout import Layout
from fp8_kernels.backends import create_backend
from fp8_kernels.gpu import verify
from fp8_kernels.gpu.target import Target
from fp8_kernels.interface import Backend
from fp8_kernels.operands import FP8, Activations, Quantizer, Weight, ceil_div
from fp8_kernels.reference import Reference
from quantize import quantize
from serve import LLM, SamplingParams

from .random_model import LLAMA_8B, LLAMA_70B, TINY, save_random_llama

TESTS = Path(__file__).parents[1] / "tests"
PARTS = ("tests", "gemm", "decode")
TARGETS = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")
# An H100's marks, as (must reach, aim): against torch._scaled_mm, and against decoding in 16 bits.
FEW_ROWS, MANY_ROWS, DECODING = (1.0, 1.15), (0.9, 1.0), (1.5, 1.8)
MOST_IDLE = 0.05
_LONG_GAP = 10  # microseconds: longer than the card takes to go from one queued kernel to the next


class Sizes(NamedTuple):
    models: list[dict[str, object]]  # the GEMM is timed at the shapes of each, and the first one decodes
    rows: list[int]
    cold_bytes: int  # timed calls rotate through this much weight, so that none finds its own in the L2 cache
    repeats: int
    streams: list[int]
    tokens: int
    step_tokens: int | None


FULL = Sizes([LLAMA_8B, LLAMA_70B], [1, 16, 64, 256, 1024, 8192], 256 << 20, 20, [1, 32, 256], 128, None)
TOY = Sizes([TINY], [1, 70], 1, 1, [1, 2], 2, 16)


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(title: str, *names: str) -> None:
    print(f"{title}\n")
    print_row(*names)
    print_row("---", *["--:"] * (len(names) - 1))


def judged(ratio: float, marks: tuple[float, float]) -> str:
    must, aim = marks
    verdict = f"MISSES {must}x" if ratio < must else f"reaches {must}x" if ratio < aim else f"reaches the aim, {aim}x"
    return f"{ratio:.2f}x ({verdict})"


def run_tests(keywords: str) -> None:
    """In this process, so that the later parts reuse what these compile."""
    try:
        import hypothesis  # noqa: F401
        import pytest
    except ImportError as error:
        raise ValueError(f"{error.name} is missing: pip install pytest hypothesis") from None
    options = ["-v", "--tb=short", "--no-header", "-p", "no:cacheprovider", "-W", "ignore::pytest.PytestWarning"]
    if code := pytest.main([str(TESTS / "test_whole/test_card.py"), "-k", keywords, *options]):
        raise ValueError(f"no test matches {keywords!r}" if code == pytest.ExitCode.NO_TESTS_COLLECTED else "see above")


def milliseconds(call: Callable[[Weight], object], weights: list[Weight], repeats: int) -> float:
    """In a graph, as the server runs it: a launch can cost more than the GEMM."""
    call(weights[0])
    graph, events = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    with torch.cuda.graph(graph):
        for weight in weights:
            call(weight)
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events)) / len(weights)


def torch_fp8(x: Activations, weight: Weight) -> torch.Tensor:
    assert x.scale is not None
    return torch._scaled_mm(x.values, weight.data[0].T, x.scale, weight.scale[0].view(1, -1), out_dtype=torch.bfloat16)


def torch_bf16(x: torch.Tensor, weight: Weight) -> torch.Tensor:
    return x @ weight.data[0].T


def time_gemms(ops: Backend, sizes: Sizes) -> None:
    title = "Our GEMM with per-channel and per-token scales. Above 1x, ours is faster."
    print_header(title, "M x N x K", "TFLOPS", "GB/s", "to torch._scaled_mm", "to bfloat16")
    for config in sizes.models:
        for (group,) in Layout(parse_architecture(config), []).layers[0].stacks.values():
            time_shape(ops, group.rows, group.columns, sizes)


def time_shape(ops: Backend, n: int, k: int, sizes: Sizes) -> None:
    assert isinstance(ops, Reference)  # whose GEMM then reads this backend's layout
    copies, timed = ceil_div(sizes.cold_bytes, n * k), partial(milliseconds, repeats=sizes.repeats)
    matrix, scale = torch.randn(1, n, k, device=ops.device), torch.rand(1, n, 1) + 0.5
    fp8, bf16 = ([ops.pack(matrix.to(dtype), scale) for _ in range(copies)] for dtype in (FP8, torch.bfloat16))
    for m in sizes.rows:
        plain = torch.randn(m, k, device=ops.device, dtype=torch.bfloat16)
        x = ops.quantize(plain, Quantizer() if ops.fp8_arithmetic else None)
        if fault := verify.difference(ops.scaled_mm(x, fp8[0]), Reference.scaled_mm(ops, x, fp8[0]), ops.dtype):
            raise ValueError(f"scaled_mm is wrong at {m} x {n} x {k}: {fault}")
        ours, theirs = timed(partial(ops.scaled_mm, x), fp8), "none: this card is weight-only"
        if ops.fp8_arithmetic:
            try:
                theirs = judged(timed(partial(torch_fp8, x), fp8) / ours, FEW_ROWS if m <= 64 else MANY_ROWS)
            except RuntimeError as error:  # not every build of torch has per-row scales for every device
                theirs = f"refused: {first_line(error)}"
        traffic = n * k + m * k * x.values.itemsize + 2 * m * n
        rates = f"{2e-9 * m * n * k / ours:.0f}", f"{1e-6 * traffic / ours:.0f}"
        print_row(f"{m} x {n} x {k}", *rates, theirs, f"{timed(partial(torch_bf16, plain), bf16) / ours:.2f}x")


def idle_share(spans: list[tuple[float, float]], least_gap: float = 0) -> float:
    """Of the middle half of a run, whose steps are steady: the share in gaps over `least_gap` between the spans."""
    first, last = min(start for start, _ in spans), max(end for _, end in spans)
    low, high, idle, busy_until = first + (last - first) / 4, last - (last - first) / 4, 0.0, first
    for start, end in sorted(spans):
        if start - busy_until > least_gap:
            idle += max(min(start, high) - max(busy_until, low), 0)
        busy_until = max(busy_until, end)
    return idle / (high - low)


def idleness(run: Callable[[], object]) -> str:
    if ProfilerActivity.CUDA not in torch.profiler.supported_activities():
        return "not measured, since this build of torch cannot profile a GPU"
    with torch.profiler.profile(activities=[ProfilerActivity.CUDA]) as profile:
        run()
    events = (event for event in profile.events() or [] if event.device_type == torch.autograd.DeviceType.CUDA)
    if not (spans := [(event.time_range.start, event.time_range.end) for event in events]):
        return "not measured, since the profiler saw no kernel (CUPTI may be missing or forbidden)"
    share = idle_share(spans)
    verdict = f"{'under' if share < MOST_IDLE else 'MISSES'} the aim, {MOST_IDLE:.0%}"
    return f"{share:.1%} ({verdict}); {idle_share(spans, _LONG_GAP):.1%} is in gaps over {_LONG_GAP} us"


def decode_rates(folder: Path, sizes: Sizes) -> Iterator[float]:
    """Tokens a second for each count of streams, and then a line on the largest count's idle time."""
    llm = LLM(folder, max_num_seqs=sizes.streams[-1], max_num_batched_tokens=sizes.step_tokens, max_model_len=512)

    def generate(streams: int, tokens: int = sizes.tokens) -> None:
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        llm.generate([[token] for token in range(streams)], params)

    for streams in sizes.streams:
        generate(streams, 2)  # a graph's first replay is checked
        started = time.perf_counter()
        generate(streams)
        yield streams * sizes.tokens / (time.perf_counter() - started)
    if not llm._engine.runner.graphs.buckets:
        raise ValueError("graphs were turned off: see the warning above")
    idle = idleness(partial(generate, streams, ceil_div(sizes.tokens, 4)))
    print(f"\nThe card's idle share of a step at {streams} streams: {idle}\n", flush=True)


def time_decoding(sizes: Sizes) -> None:
    with tempfile.TemporaryDirectory() as scratch:  # 26 GB for the 8B model
        print("Writing a random Llama.\n", flush=True)
        source, plain = save_random_llama(Path(scratch) / "bf16", sizes.models[0]), []
        print_header("Decoding in 16 bits.", "Streams", "tokens/s")
        for streams, rate in zip(sizes.streams, decode_rates(source, sizes), strict=True):
            print_row(streams, f"{rate:.0f}")
            plain.append(rate)
        release_memory()
        out = quantize(source, Path(scratch) / "fp8", device="cuda")
        print_header("Decoding in FP8.", "Streams", "tokens/s", "to 16 bits")
        for streams, base, rate in zip(sizes.streams, plain, decode_rates(out, sizes), strict=True):
            print_row(streams, f"{rate:.0f}", judged(rate / base, DECODING))


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def check(parts: list[str], sizes: Sizes, keywords: str = "") -> int:
    """Runs each part even if an earlier one fails. A missed mark is no failure: the tiles may need tuning."""
    try:
        ops = create_backend("triton", torch.device("cuda", torch.cuda.current_device()), torch.bfloat16)
    except ValueError as error:
        sys.exit(f"error: {error}")
    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    print(f"{torch.cuda.get_device_name()}, {Target.of(ops.device).name}; {versions}. The marks are an H100's.")
    runs: dict[str, Callable[[], None]] = {
        "tests": partial(run_tests, keywords),
        "gemm": partial(time_gemms, ops, sizes),
        "decode": partial(time_decoding, sizes),
    }
    outcomes = dict.fromkeys(PARTS, "not asked for")
    for part in parts:
        print(f"\n## {part}\n", flush=True)
        started = time.perf_counter()
        try:
            runs[part]()
            outcomes[part] = f"passed in {time.perf_counter() - started:.0f} s"
        except Exception as error:
            if not isinstance(error, ValueError):
                traceback.print_exc()
            outcomes[part] = f"FAILED: {first_line(error)}"
            print(outcomes[part], flush=True)
        release_memory()
    print("\n" + "\n".join(f"{part}: {outcome}" for part, outcome in outcomes.items()))
    return int(any(outcome.startswith("FAILED") for outcome in outcomes.values()))


def simulated(target: str) -> contextlib.AbstractContextManager[Any]:
    sys.path.append(str(TESTS / "support"))
    from simulated_cuda import simulated_cuda

    print("This card is simulated, so the times, and how they compare with the marks, mean nothing.")
    return simulated_cuda(divmod(Target(target).capability, 10))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", choices=PARTS, action="append", help="run this part alone; may be repeated")
    add("-k", default="", metavar="WORDS", help="select tests, as in pytest")
    add("--toy", action="store_true", help="tiny sizes; without a GPU, on a simulated sm_90")
    add("--simulate", choices=TARGETS, help="tiny sizes, on a simulated card of this kind")
    args = parser.parse_args()
    if not (args.toy or args.simulate or torch.cuda.is_available()):
        sys.exit("error: there is no GPU; --toy runs the same steps on a simulated one")
    real = torch.cuda.is_available() and not args.simulate
    with contextlib.nullcontext() if real else simulated(args.simulate or "sm_90"):
        return check(args.only or list(PARTS), TOY if args.toy or args.simulate else FULL, args.k)


if __name__ == "__main__":
    sys.exit(main())
