"""Launches every kernel as on an H100: the simulated device's tensors, Triton's own launcher, and mock_libcuda.c.

The argument is a folder to build in. The mock and this script print JSON lines.
"""

import contextlib
import ctypes
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.nvidia import driver
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from fp8_kernels.backends import create_backend
from fp8_kernels.operands import FP8, Attention, Batch, Norm, Quantizer, Recurrence, Router
from simulated_cuda import CUDA, simulated_cuda


@contextlib.contextmanager
def mock_card(folder):
    library, source = folder / "libcuda.so.1", Path(__file__).with_name("mock_libcuda.c")
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", *(f"-I{path}" for path in driver.include_dirs)]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    ctypes.CDLL(library)  # whatever asks for this name now gets the mock
    triton.knobs.nvidia.libcuda_path = str(folder)
    run = JITFunction.run
    with simulated_cuda(), mock.patch.object(JITFunction, "run", run):
        triton.knobs.build.impl = None
        triton.runtime.driver.active.get_current_stream = lambda _device: 0
        yield


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, device=CUDA)


def multiply(ops, rows, quantizer):
    weight = ops.pack(zeros(1, 256, 4096, dtype=FP8 if quantizer else ops.dtype), torch.ones(1, 256, 1))
    ops.scaled_mm(ops.quantize(zeros(rows, 4096), quantizer), weight)


def launch_all(ops):
    multiply(ops, 1, Quantizer())  # split
    multiply(ops, 300, Quantizer())  # through TMA
    multiply(ops, 300, None)

    x, indices = zeros(2, 256), zeros(2, dtype=torch.int32)
    ops.embed(indices, ops.pack(x[None], torch.ones(1, 2, 1)))
    ops.add_norm(x, x, Norm(zeros(256, dtype=torch.float32), None, 1e-5), Quantizer())
    ops.combine(zeros(4, 256), ops.route(zeros(2, 8), Router(2, True)))

    spec = Attention(32, 8, 128, 0.1, rotary=zeros(16, 128, dtype=torch.float32))
    starts, tables = zeros(3, dtype=torch.int32), zeros(1, 2, 64, dtype=torch.int32)
    batch = Batch(*[indices] * 3, indices[None], starts, indices, indices, tables, 1)
    step = zeros(2, sum(spec.qkv_widths)), spec, ops.new_cache(1, spec), batch
    ops.rope_and_cache(*step)
    ops.attention(*step)

    wide, heads = zeros(2, 4, 128, dtype=torch.float32), zeros(2, 4, 128)
    ops.convolve(heads[:, 0], wide[0], wide[1, 0], True, wide[:, :3], batch)
    state = zeros(2, 4, 128, 128, dtype=torch.float32)
    ops.recur(heads, heads, heads, wide, heads[:, 0, :4], Recurrence(True, True), state, batch)

    logits, settings = zeros(2, 2048, dtype=torch.float32), zeros(2, 3, dtype=torch.float32)
    ops.cutoff(ops.penalise(logits, logits.int(), indices, settings), settings)


def plant_a_tall_grid(ops):
    launch = ops.launch
    with mock.patch.object(ops, "launch", lambda kernel, _, *args, **more: launch(kernel, (1, 65536), *args, **more)):
        multiply(ops, 1, Quantizer())


def plant_overlapping_rows(ops):
    def overlapping(tensor, block):
        return TensorDescriptor(tensor, tensor.shape, [16, 1], block)

    with mock.patch.object(TensorDescriptor, "from_tensor", overlapping):
        multiply(ops, 300, Quantizer())


def main():
    # From here on, importing either interpreter raises.
    for name in ("triton.runtime.interpreter", "fp8_kernels.gpu.interpreter"):
        assert sys.modules.setdefault(name, None) is None, f"{name} has been imported"
    with mock_card(Path(sys.argv[1])):
        ops = create_backend("triton", CUDA, torch.bfloat16)
        ops.tuned = {}
        launch_all(ops)
        for plant in (plant_a_tall_grid, plant_overlapping_rows):
            try:
                plant(ops)
            except RuntimeError as error:
                print(json.dumps({"refused": plant.__name__, "error": str(error)}), flush=True)


if __name__ == "__main__":
    main()
