"""Spares Triton's interpreter work that changes no result. Like the product's mends, these last only for a launch."""

from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from fp8_kernels.gpu.interpreter import launch as plain_launch

# The stock options work out whether each integer operation overflows, and then drop the answer: a third of the time.
_OPTIONS = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
_NUMPY_TYPES: dict[str, np.dtype] = {}
_TENSOR_FIELDS: dict[str, dict[str, object]] = {}
_BLOCK_FIELDS: dict[tuple[object, ...], dict[str, object]] = {}


def _numpy_type(kind: tl.dtype, look_up: Any = interpreter._get_np_dtype) -> np.dtype:
    """The stock function builds its table anew for every operation."""
    if kind.name not in _NUMPY_TYPES:
        _NUMPY_TYPES[kind.name] = look_up(kind)
    return _NUMPY_TYPES[kind.name]


def _init_tensor(tensor: tl.tensor, handle: object, type: tl.dtype, stock: Any = tl.tensor.__init__) -> None:
    """All but the handle follows from the type, and takes longer to derive than most operations do to run."""
    if type.name not in _TENSOR_FIELDS:
        stock(tensor, None, type)
        _TENSOR_FIELDS[type.name] = dict(vars(tensor))
    vars(tensor).update(_TENSOR_FIELDS[type.name], handle=handle)


def _init_block(block: tl.block_type, element_ty: tl.dtype, shape: Any, stock: Any = tl.block_type.__init__) -> None:
    key = (element_ty.name, *(getattr(size, "value", size) for size in shape))
    if key not in _BLOCK_FIELDS:
        stock(block, element_ty, shape)
        _BLOCK_FIELDS[key] = dict(vars(block))
    vars(block).update(_BLOCK_FIELDS[key])


def launch(kernel: Any, grid: tuple[int, ...], *args: object, **options: object) -> None:
    with (
        mock.patch.object(interpreter, "_get_np_dtype", _numpy_type),
        mock.patch.object(interpreter.interpreter_builder, "options", _OPTIONS),
        mock.patch.object(tl.tensor, "__init__", _init_tensor),
        mock.patch.object(tl.block_type, "__init__", _init_block),
    ):
        plain_launch(kernel, grid, *args, **options)
