"""The CPU time that `make gpu-check` spends compiling kernels from a cold cache. It needs no GPU.

The parts run on the simulated device, and Triton compiles each launch for the card. The tests are interpreted.
The timings keep their real shapes, with few layers and repeats, and compute nothing.
"""

import argparse
import contextlib
import io
import math
import os
import sys
import tempfile
from collections import defaultdict
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from triton.runtime.jit import JITFunction

from fp8_kernels.gpu import verify
from fp8_kernels.gpu.target import Target
from serve.model.proof import Proof

from .gpu_check import matching
from .gpu_check.isolation import Failure
from .gpu_check.parts import PARTS, TARGETS, TESTED, TESTS, plan, simulated
from .gpu_check.sizes import FULL
from .harness import machine, print_table

BUDGET = 150  # CPU-seconds
_LAYERS = {"decode": 2, "windowed": 6, "hybrid": 4}  # enough for one of each kind
_LARGE = 1 << 20  # elements


class Hollow(TorchDispatchMode):
    """An operator on large tensors computes nothing, and returns zeros that take no memory until written."""

    def __torch_dispatch__(self, operator: Any, _types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator is torch.ops.aten.fill_.Scalar and math.isnan(args[1]):
            return args[0]  # a graph's check spoils the logits, and no kernel will rewrite them
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if any(tensor.is_meta for tensor in tensors) or kwargs.get("device") == torch.device("meta"):
            return operator(*args, **kwargs)  # discovery knows a weight by its being on the meta device
        sizes = [tensor.numel() for tensor in tensors]
        large = max(sizes or [math.prod(args[0]) if isinstance(args[0], list) else 0]) > _LARGE
        if not large or operator.is_view or operator is torch.ops.aten.equal.default:
            return operator(*args, **kwargs)
        if operator is torch.ops.aten.index.Tensor and any(tensor.dtype == torch.bool for tensor in tensors):
            return operator(*args, **kwargs)  # the result's shape depends on the mask
        if operator._schema.is_mutable:
            return kwargs.get("out", args[0])
        args, kwargs = tree_map(_as_meta, (args, kwargs))
        return tree_map_only(Tensor, _zeros_like, operator(*args, **kwargs))


def _as_meta(argument: object) -> object:
    if isinstance(argument, Tensor):
        return torch.empty_strided(argument.shape, argument.stride(), dtype=argument.dtype, device="meta")
    return torch.device("meta") if isinstance(argument, torch.device) else argument


def _zeros_like(like: Tensor) -> Tensor:
    storage = torch.from_numpy(np.zeros(like.untyped_storage().nbytes(), np.uint8)).untyped_storage()
    return torch.empty(0, dtype=like.dtype).set_(storage, 0, like.shape, like.stride())


def cpu_seconds() -> float:
    return sum(os.times()[:4])  # with the children's: ptxas is one


def measure(part: str, target: str, compiled: set[str]) -> dict[str, list[float]]:
    """The seconds of each variant that `part` is the first to compile, by kernel."""
    compile_kernel, seconds, hollow = JITFunction.run, defaultdict(list), part not in TESTED

    def launch(kernel: JITFunction, *args: object, **options: Any) -> None:
        started = cpu_seconds()
        with torch._C.DisableTorchFunction():
            variant = compile_kernel(kernel, *args, **options | {"warmup": True})
        if variant.hash not in compiled:
            compiled.add(variant.hash)
            seconds[kernel.__name__].append(cpu_seconds() - started)
        simulate(kernel, *args, **options)

    models = {name: model._replace(layers=_LAYERS[name], compared=1, tokens=3) for name, model in FULL.models.items()}
    sizes = FULL._replace(models=models, cold_bytes=1, repeats=1)
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))  # its timings mean nothing
        if hollow:
            stack.enter_context(Hollow())
            stack.enter_context(mock.patch.object(verify, "difference", return_value=None))  # there are no values
            stack.enter_context(mock.patch.object(Proof, "_error", return_value=0.0))
            stack.enter_context(mock.patch.object(matching, "match", return_value=""))
        gpu = stack.enter_context(simulated(target))
        simulate, gpu.launch, gpu.compute = gpu.launch, launch, not hollow
        if part == "gemm":  # a replay compiles nothing, and these would run torch's GEMMs in full
            stack.enter_context(mock.patch.object(torch.cuda.CUDAGraph, "replay"))
        try:
            for job in plan(sizes)[part].values():
                job()
        except Failure as failure:
            sys.exit(f"{log.getvalue()}error: the part {part!r} did not compile all that it needs: {failure}")
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=TARGETS, default="sm_90")
    parser.add_argument("--only", choices=PARTS, action="append", help="in place of decode, gemm and tests")
    args = parser.parse_args()
    target, chosen = args.target, args.only or ["decode", "gemm", "tests"]
    sys.path.append(str(TESTS / "support"))
    from compile_kernels import Driver

    triton.runtime.driver.set_active(Driver(Target(target)))
    compiled: set[str] = set()
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache):
        parts = {part: measure(part, target, compiled) for part in chosen}
    rows = [(part, kernel, len(times), sum(times)) for part in parts for kernel, times in parts[part].items()]
    print_table(["Part", "Kernel", "New variants", "CPU-seconds"], [(*row[:3], f"{row[3]:.1f}") for row in rows])
    total = sum(row[3] for row in rows)
    print(f"{len(compiled)} variants for {target} in {total:.0f} CPU-seconds, of a budget of {BUDGET}")
    print(f"{machine()}, Triton {triton.__version__}")
    return int(total >= BUDGET)


if __name__ == "__main__":
    sys.exit(main())
