"""Runs the Triton kernels on a CPU, in Triton's interpreter with its numerical faults mended.

The stock interpreter misrounds casts to FP8, truncates casts to bfloat16, and multiplies bfloat16
bit patterns as integers. The mends use private names, so they are checked before any kernel runs.
They last only for a launch: compiling in the same process is unaffected. Import this module only to
interpret, so that no change in Triton's interpreter can stop a GPU.
"""

import contextlib
from collections.abc import Iterator
from functools import cache
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from .codes import pin

_TORCH_TYPES = {
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e4b8: torch.float8_e4m3fnuz,
    tl.bfloat16: torch.bfloat16,
    tl.float16: torch.float16,
    tl.float32: torch.float32,
}
_BIT_TYPES = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}


def _convert(bits: np.ndarray, source: tl.dtype, target: tl.dtype, _rounding: object = None) -> np.ndarray:
    """Round to nearest even, and saturate FP8, as a GPU does."""
    dtype = _TORCH_TYPES[target]
    values = torch.from_numpy(np.array(bits)).view(_TORCH_TYPES[source]).float()
    if target.is_fp8():
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return values.to(dtype).view(_BIT_TYPES[dtype.itemsize]).numpy()


def _dot(_builder: object, left: Any, right: Any, acc: Any, *_options: object) -> Any:
    a, b = (_convert(operand.data, operand.dtype.scalar, tl.float32).view(np.float32) for operand in (left, right))
    return interpreter.TensorHandle(a @ b + acc.data, acc.dtype.scalar)


@cache
def _interpreted(function: Any) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


@contextlib.contextmanager
def _mended() -> Iterator[None]:
    patch_tensor = interpreter._patch_lang_tensor

    splat = interpreter.InterpreterBuilder.create_splat

    def splat_keeping_booleans(builder: object, kind: object, value: Any) -> Any:
        # A comparison of scalars keeps its operands' type, which is then no mask.
        return splat(
            builder, kind, interpreter.TensorHandle(value.data, tl.int1) if value.data.dtype == bool else value
        )

    def patch_tensor_index(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))  # Triton 3.6 on NumPy 2.4

    def call(function: JITFunction, *args: object, **kwargs: object) -> object:
        if function is pin:  # an identity in assembly, which cannot be interpreted
            return args[0]
        # Triton binds its own helpers to the compiler at import, unless TRITON_INTERPRET is set.
        return _interpreted(function.fn)(*args, **kwargs)

    with (
        mock.patch.object(interpreter, "_convert_float", _convert),
        mock.patch.object(interpreter, "_patch_lang_tensor", patch_tensor_index),
        mock.patch.object(interpreter.InterpreterBuilder, "create_dot", _dot),
        mock.patch.object(interpreter.InterpreterBuilder, "create_splat", splat_keeping_booleans),
        mock.patch.object(JITFunction, "__call__", call),
        np.errstate(all="ignore"),
    ):
        yield


def launch(kernel: JITFunction, grid: tuple[int, ...], *args: object, **kwargs: object) -> None:
    with _mended():
        core = interpreter._patch_lang(tl.sum.fn)  # the names that Triton's helpers use
        try:
            interpreter.InterpretedFunction(kernel.fn)[grid](*args, **kwargs)
        finally:
            core.restore()


@triton.jit
def _probe_kernel(x: tl.tensor, codes: tl.tensor, product: tl.tensor) -> None:
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    values = tl.load(x + at)
    tl.store(codes + at, values.to(tl.float8e4nv))
    tl.store(product + at, tl.dot(values.to(tl.bfloat16), values.to(tl.bfloat16)))


@cache
def self_test() -> None:
    """Raise unless casts and dots come out as in torch."""
    x = torch.linspace(-440, 440, 1024).view(32, 32)
    codes, product = torch.empty_like(x, dtype=torch.float8_e4m3fn), torch.empty_like(x)
    refusal = f"the interpreter of Triton {triton.__version__} cannot be made to compute FP8 rightly: use --backend cpu"
    try:
        launch(_probe_kernel, (1,), x, codes, product)
    except Exception as error:
        raise ValueError(refusal) from error
    rounded = x.bfloat16().float()
    if not (
        torch.equal(codes.float(), x.to(codes.dtype).float()) and torch.allclose(product, rounded @ rounded, atol=1)
    ):
        raise ValueError(refusal)
