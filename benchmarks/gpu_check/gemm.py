"""Times the GEMM beside torch's."""

import itertools
import statistics
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from fp8_format.errors import first_line
from fp8_kernels.backends import create_backend
from fp8_kernels.gpu import verify
from fp8_kernels.interface import Backend
from fp8_kernels.operands import FP8, Activations, Quantizer, Weight, ceil_div
from fp8_kernels.reference import Reference

from .isolation import Failure
from .sizes import Config, Sizes
from .tables import FEW_ROWS, MANY_ROWS, judged, print_header, print_row

Cold = TypeVar("Cold")  # an operand of which each timed call has its own


def time_gemms(name: str, sizes: Sizes) -> None:
    ops = create_backend("triton", torch.device("cuda", torch.cuda.current_device()), torch.bfloat16)
    title = f"Our GEMM at the shapes of {name}, with per-channel and per-token scales. Above 1x, ours is faster."
    print_header(title, "M x N x K", "TFLOPS", "GB/s", "to torch._scaled_mm", "to bfloat16")
    if wrong := sum(time_shape(ops, n, k, sizes) for n, k in layer_shapes(sizes.gemms[name])):
        raise Failure(f"scaled_mm is wrong at {wrong} shapes")


def layer_shapes(config: Config) -> list[tuple[int, int]]:
    """[out, in] of a Llama's four GEMMs, as they are fused."""
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    return [(hidden + 2 * keys, hidden), (hidden, hidden), (2 * mlp, hidden), (hidden, mlp)]


def time_shape(ops: Backend, n: int, k: int, sizes: Sizes) -> int:
    """Returns how many row counts gave a wrong result. Those are not timed."""
    assert isinstance(ops, Reference)  # whose GEMM then reads this backend's layout
    copies, timed = ceil_div(sizes.cold_bytes, n * k), partial(milliseconds, repeats=sizes.repeats)
    matrix, scale = torch.randn(1, n, k, device=ops.device), torch.rand(1, n, 1) + 0.5
    fp8, bf16 = ([ops.pack(matrix.to(dtype), scale) for _ in range(copies)] for dtype in (FP8, torch.bfloat16))
    wrong = 0
    for m in sizes.rows:
        plain = torch.randn(m, k, device=ops.device, dtype=torch.bfloat16)
        x = ops.quantize(plain, Quantizer() if ops.fp8_arithmetic else None)
        if fault := verify.difference(ops.scaled_mm(x, fp8[0]), Reference.scaled_mm(ops, x, fp8[0]), ops.dtype):
            print_row(f"{m} x {n} x {k}", f"WRONG: {fault}", "", "", "")
            wrong += 1
            continue
        ours, theirs = timed(partial(ops.scaled_mm, x), fp8), "none: this card is weight-only"
        if ops.fp8_arithmetic:
            try:
                theirs = judged(timed(partial(torch_fp8, x), fp8) / ours, FEW_ROWS if m <= 64 else MANY_ROWS)
            except RuntimeError as error:  # not every build of torch has per-row scales for every device
                theirs = f"refused: {first_line(error)}"
        traffic = n * k + m * k * x.values.itemsize + 2 * m * n
        rates = f"{2e-9 * m * n * k / ours:.0f}", f"{1e-6 * traffic / ours:.0f}"
        print_row(f"{m} x {n} x {k}", *rates, theirs, f"{timed(partial(torch_bf16, plain), bf16) / ours:.2f}x")
    return wrong


def milliseconds(call: Callable[[Cold], object], operands: list[Cold], repeats: int) -> float:
    """In a graph, as the server runs it: a launch can cost more than the GEMM."""
    call(operands[0])
    graph, events = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    with torch.cuda.graph(graph):
        for operand in operands:
            call(operand)
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events)) / len(operands)


def torch_fp8(x: Activations, weight: Weight) -> torch.Tensor:
    assert x.scale is not None
    return torch._scaled_mm(x.values, weight.data[0].T, x.scale, weight.scale[0].view(1, -1), out_dtype=torch.bfloat16)


def torch_bf16(x: torch.Tensor, weight: Weight) -> torch.Tensor:
    return x @ weight.data[0].T
