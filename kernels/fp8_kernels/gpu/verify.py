"""Compares each kernel with its reference on the operands of a real forward pass, and retires any that differs."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..operands import Activations, KVCache
from ..reference import Backend

OPS = (
    "embed",
    "quantize",
    "scaled_mm",
    "add_norm",
    "activate",
    "rope_and_cache",
    "attention",
    "route",
    "combine",
    "penalise",
    "cutoff",
)

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def verifying(ops: Backend) -> Iterator[list[str]]:
    """Inside, each op is checked once per shape. Yields the names of those that now run as the reference."""
    failed: list[str] = []
    seen: set[object] = set()

    def checked(name: str, *args: Any, **kwargs: Any) -> Any:
        kernel, reference = partial(getattr(type(ops), name), ops), partial(getattr(Backend, name), ops)
        if name in failed or (signature := (name, _shapes(args))) in seen:
            return (reference if name in failed else kernel)(*args, **kwargs)
        seen.add(signature)
        copies = tuple(map(_copy, args))  # some ops write to their arguments
        expected = reference(*args, **kwargs)
        try:
            fault = difference((kernel(*copies, **kwargs), copies), (expected, args), ops.dtype)
        except torch.AcceleratorError as error:  # nothing more can run on this device
            raise ValueError(f"the kernel {name} crashed the device ({error}): use --backend reference") from error
        except Exception as error:  # Triton's compiler and loader raise many types
            fault = f"{type(error).__name__}: {str(error).strip()[-200:]}"
        if fault:
            logger.error("THE KERNEL %s FAILED ITS CHECK (%s). The slow reference runs in its place.", name, fault)
            failed.append(name)
        return expected

    vars(ops).update({name: partial(checked, name) for name in OPS})
    try:
        yield failed
    finally:
        for name in OPS:
            delattr(ops, name)
        vars(ops).update({name: partial(getattr(Backend, name), ops) for name in failed})


def difference(actual: Any, expected: Any, dtype: torch.dtype) -> str | None:
    """What is wrong, if they differ by more than rounding in `dtype`, FP8 tensor cores or a flipped FP8 tie can."""
    if isinstance(expected, Activations):
        actual, expected = actual[:2], expected[:2]
    if isinstance(expected, tuple):
        return next(filter(None, (difference(*pair, dtype) for pair in zip(actual, expected, strict=True))), None)
    if not isinstance(expected, Tensor) or not expected.numel():
        return None
    if not expected.is_floating_point():
        return None if torch.equal(actual, expected) else "its indices differ"
    rms, peak = (3e-2, 0.13) if expected.itemsize == 1 else (2e-3, 4e-3) if dtype == torch.float32 else (1e-2, 3e-2)
    error, expected = actual.float() - expected.float(), expected.float()
    if error.norm() <= rms * expected.norm() and error.abs().max() <= peak * expected.abs().max():
        return None
    return f"relative error {float(error.norm() / expected.norm()):.2g} at {list(expected.shape)}"


def _copy(argument: Any) -> Any:
    if isinstance(argument, KVCache):
        return KVCache(*map(_copy, argument))
    return argument.clone() if isinstance(argument, Tensor) else argument


def _shapes(argument: Any) -> object:
    """What selects a kernel variant: everything but the tensors' values and the float constants."""
    if isinstance(argument, Tensor):
        return argument.shape, argument.dtype
    if is_dataclass(argument):
        argument = tuple(getattr(argument, field.name) for field in fields(argument))
    if isinstance(argument, tuple):
        return tuple(map(_shapes, argument))
    return None if isinstance(argument, float) else argument
