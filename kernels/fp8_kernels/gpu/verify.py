"""Compares each kernel with its reference on the operands of a real forward pass, and retires any that differs."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..interface import OPS, Backend
from ..operands import Activations, KVCache
from ..reference import Reference

logger = logging.getLogger(__name__)


def reference_op(ops: Backend, name: str) -> Callable[..., Any]:
    return partial(getattr(Reference, name), ops)


@contextlib.contextmanager
def replacing(ops: Backend, stand_in: Callable[[str], Callable[..., Any]]) -> Iterator[None]:
    """Inside, each op is `stand_in(name)`. Afterwards it is what it was, so a retired kernel stays retired."""
    before = {name: vars(ops)[name] for name in OPS if name in vars(ops)}
    vars(ops).update({name: stand_in(name) for name in OPS})
    try:
        yield
    finally:
        for name in OPS:
            delattr(ops, name)
        vars(ops).update(before)


@contextlib.contextmanager
def verifying(ops: Backend) -> Iterator[list[str]]:
    """Inside, each op is checked once per shape. Yields the names of those that now run as the reference."""
    retired: list[str] = []
    try:
        with replacing(ops, lambda name: _CheckedOp(ops, name, retired)):
            yield retired
    finally:
        for name in retired:
            setattr(ops, name, reference_op(ops, name))


class _CheckedOp:
    """Stands in for one op. If the kernel fails, its name joins `retired`."""

    def __init__(self, ops: Backend, name: str, retired: list[str]) -> None:
        self._name, self._dtype, self._retired = name, ops.dtype, retired
        self._kernel = partial(getattr(type(ops), name), ops)
        self._reference = reference_op(ops, name)
        self._checked_shapes: set[object] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._name in self._retired:
            return self._reference(*args, **kwargs)
        shapes = _shapes((*args, *kwargs.items()))
        if shapes in self._checked_shapes:
            return self._kernel(*args, **kwargs)
        self._checked_shapes.add(shapes)
        return self._check(args, kwargs)

    def _check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns the reference's result. Some ops write to their arguments, so those are compared too."""
        name, copies = self._name, tuple(map(_copy, args))
        named_copies = {key: _copy(value) for key, value in kwargs.items()}  # or both would write one `out`
        expected = self._reference(*args, **kwargs)
        try:
            actual = self._kernel(*copies, **named_copies)
            fault = difference((actual, copies), (expected, args), self._dtype)
        except torch.AcceleratorError as error:  # nothing more can run on this device
            raise ValueError(f"the kernel {name} crashed the device ({error}): use --backend reference") from error
        except Exception as error:  # Triton's compiler and loader raise many types
            fault = f"{type(error).__name__}: {str(error).strip()[-200:]}"
        if fault:
            logger.error("THE KERNEL %s FAILED ITS CHECK (%s). The slow reference runs in its place.", name, fault)
            self._retired.append(name)
        return expected


def difference(actual: Any, expected: Any, dtype: torch.dtype) -> str | None:
    """What is wrong, if they differ by more than rounding in `dtype`, FP8 tensor cores or a flipped FP8 tie can."""
    if isinstance(expected, Activations):
        return difference((actual.values, actual.scale), (expected.values, expected.scale), dtype)
    if isinstance(expected, tuple):
        for actual_part, expected_part in zip(actual, expected, strict=True):
            if fault := difference(actual_part, expected_part, dtype):
                return fault
        return None
    if not isinstance(expected, Tensor) or not expected.numel():
        return None
    if not expected.is_floating_point():
        return None if torch.equal(actual, expected) else "its indices differ"
    rms, peak = _tolerances(expected, dtype)
    expected = expected.float()
    error = actual.float() - expected
    if error.norm() <= rms * expected.norm() and error.abs().max() <= peak * expected.abs().max():
        return None
    return f"relative error {float(error.norm() / expected.norm()):.2g} at {list(expected.shape)}"


def _tolerances(expected: Tensor, dtype: torch.dtype) -> tuple[float, float]:
    """Relative to the expected values: of the error's RMS, and of its peak."""
    if expected.itemsize == 1:  # FP8 codes
        return 3e-2, 0.13
    return (2e-3, 4e-3) if dtype == expected.dtype == torch.float32 else (1e-2, 3e-2)


def _copy(argument: Any) -> Any:
    if isinstance(argument, KVCache):
        return KVCache(*map(_copy, argument))
    return argument.clone() if isinstance(argument, Tensor) else argument


def _shapes(argument: Any) -> object:
    """What selects a kernel variant: everything but the tensors' values, and of a float only whether it is zero."""
    if isinstance(argument, Tensor):
        return argument.shape, argument.dtype
    if is_dataclass(argument):
        argument = tuple(getattr(argument, field.name) for field in fields(argument))
    if isinstance(argument, tuple):
        return tuple(map(_shapes, argument))
    return bool(argument) if isinstance(argument, float) else argument
