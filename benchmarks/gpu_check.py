"""Tests the Triton kernels on this GPU, then times the GEMM and a decode step. It installs and downloads nothing."""

import argparse
import gc
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import triton
from triton.testing import do_bench_cudagraph

from fp8_format.architecture import parse_architecture
from fp8_format.errors import first_line
from fp8_format.layout import Layout
from fp8_kernels.gpu.backend import TritonBackend
from fp8_kernels.gpu.verify import difference
from fp8_kernels.operands import FP8, Activations, Quantizer, Weight, ceil_div
from fp8_kernels.reference import Backend
from quantize import quantize
from serve import LLM, SamplingParams

from .harness import print_table
from .random_model import LLAMA_8B, LLAMA_70B, TINY, save_random_llama

ROOT = Path(__file__).parents[1]
TESTS = [
    ["tests/test_ops.py", "-k", "triton and scaled_mm"],
    ["tests/test_ops.py", "-k", "triton and attention"],
    ["tests/test_ops.py", "-k", "triton and not scaled_mm and not attention"],
    ["tests/test_round_trip.py", "-k", "triton and whole"],
    ["tests/test_round_trip.py", "-k", "triton and not whole"],
    ["tests/test_families.py", "tests/test_kv_cache.py", "tests/test_graphs.py", "-k", "triton"],
]
TOY_TESTS = [["tests/test_ops.py", "-k", "triton and routing"], ["tests/test_round_trip.py", "-k", "triton and 16_bit"]]
TEST_SECONDS = 200
COLD_BYTES = 256 << 20  # timed calls rotate through this much weight, so that none finds its own in the L2 cache


def run_tests(selections: list[list[str]], parallel: bool) -> bool:
    """Side by side on a GPU, since most of their time goes to compiling."""

    def run(selection: list[str]) -> bool:
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *selection]
        env = os.environ | ({"OMP_NUM_THREADS": "2"} if parallel else {})
        try:
            result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=TEST_SECONDS)
        except subprocess.TimeoutExpired:
            print(f"{' '.join(selection)}: FAILED to finish in {TEST_SECONDS} s")
            return False
        report = (result.stdout + result.stderr)[-3000:] if result.returncode else result.stdout.splitlines()[-1]
        print(f"{' '.join(selection)}: {report}", flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(len(selections) if parallel else 1) as pool:
        return all(list(pool.map(run, selections)))


def milliseconds(call: Callable[[Weight], object], weights: list[Weight]) -> float:
    turns = itertools.cycle(weights)
    if weights[0].data.is_cuda:  # in a graph, as the server runs it: a launch can cost more than the GEMM
        return float(do_bench_cudagraph(lambda: call(next(turns)), rep=10, return_mode="median"))
    started = time.perf_counter()
    call(next(turns))
    return 1e3 * (time.perf_counter() - started)


def torch_fp8(x: Activations, weight: Weight) -> torch.Tensor:
    assert x.scale is not None
    return torch._scaled_mm(x.values, weight.data[0].T, x.scale, weight.scale[0].view(1, -1), out_dtype=torch.bfloat16)


def torch_bf16(x: torch.Tensor, weight: Weight) -> torch.Tensor:
    return x @ weight.data[0].T


def gemm_rows(ops: TritonBackend, n: int, k: int, counts: list[int]) -> Iterator[list[str]]:
    copies = ceil_div(COLD_BYTES, n * k) if ops.device.type == "cuda" else 1
    matrix, scale = torch.randn(1, n, k, device=ops.device), torch.rand(1, n, 1) + 0.5
    fp8, bf16 = ([ops.pack(matrix.to(dtype), scale) for _ in range(copies)] for dtype in (FP8, torch.bfloat16))
    for m in counts:
        plain = torch.randn(m, k, device=ops.device, dtype=torch.bfloat16)
        x = ops.quantize(plain, Quantizer() if ops.fp8_arithmetic else None)
        if fault := difference(ops.scaled_mm(x, fp8[0]), Backend.scaled_mm(ops, x, fp8[0]), ops.dtype):
            raise SystemExit(f"scaled_mm is wrong at {m} x {n} x {k}: {fault}")
        ours = milliseconds(partial(ops.scaled_mm, x), fp8)
        try:
            theirs = f"{milliseconds(partial(torch_fp8, x), fp8) / ours:.2f}x" if ops.fp8_arithmetic else "none"
        except RuntimeError as error:  # not every build of torch has per-row scales for every device
            print(f"torch._scaled_mm refused {m} x {n} x {k}: {first_line(error)}")
            theirs = "refused"
        versus_bf16 = milliseconds(partial(torch_bf16, plain), bf16) / ours
        traffic = n * k + m * k * x.values.itemsize + 2 * m * n
        yield [
            f"{m} x {n} x {k}",
            f"{2e-9 * m * n * k / ours:.0f}",
            f"{1e-6 * traffic / ours:.0f}",
            theirs,
            f"{versus_bf16:.2f}x",
        ]


def decode_rates(folder: Path, batches: list[int], tokens: int) -> list[float]:
    llm = LLM(folder, backend="triton", max_num_seqs=max(batches), max_model_len=512)
    params, rates = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True), []
    for batch in batches:
        for _ in range(2):  # the first warms up
            started = time.perf_counter()
            llm.generate([[token] for token in range(batch)], params)
        rates.append(batch * tokens / (time.perf_counter() - started))
    if torch.cuda.is_available() and not llm._engine.runner.graphs.sizes:
        raise SystemExit("decode graphs were turned off: see the warning above")
    del llm
    gc.collect()
    torch.cuda.empty_cache()
    return rates


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="tiny sizes, which also run in the interpreter")
    toy = parser.parse_args().toy
    if not (toy or torch.cuda.is_available()):
        sys.exit("error: there is no GPU; --toy runs the same steps in Triton's interpreter")
    ops = TritonBackend(torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.bfloat16)
    card = "The interpreter, whose times mean nothing" if ops.interpreted else torch.cuda.get_device_name()
    print(f"{card}; {ops.target.name}, torch {torch.__version__}, Triton {triton.__version__}\n", flush=True)
    passed = run_tests(TOY_TESTS if toy else TESTS, parallel=not toy)

    rows: list[list[str]] = []
    for config in [TINY] if toy else [LLAMA_8B, LLAMA_70B]:
        for (group,) in Layout(parse_architecture(config), []).layers[0].stacks.values():
            rows += gemm_rows(ops, group.rows, group.columns, [1, 70] if toy else [1, 16, 64, 256, 1024, 8192])
    print("\nOur GEMM with per-channel and per-token scales. Above 1x, ours is faster.\n")
    print_table(["M x N x K", "TFLOPS", "GB/s", "to torch._scaled_mm", "to bfloat16"], rows)

    batches, tokens = ([1, 2], 2) if toy else ([1, 32], 128)
    with tempfile.TemporaryDirectory() as scratch:  # 26 GB for the 8B model
        source = save_random_llama(Path(scratch) / "bf16", TINY if toy else LLAMA_8B)
        fp8, plain = (decode_rates(each, batches, tokens) for each in (quantize(source, Path(scratch) / "fp8"), source))
    rows = [
        [str(batch), f"{a:.0f}", f"{b:.0f}", f"{a / b:.2f}x"] for batch, a, b in zip(batches, fp8, plain, strict=True)
    ]
    print_table(["Decoding streams", "FP8 tokens/s", "16-bit tokens/s", "ratio"], rows)
    print("The tests passed." if passed else "SOME TESTS FAILED.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
