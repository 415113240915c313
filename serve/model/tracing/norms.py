"""Finds a model's norms by what they compute, whatever their class and however they keep their gain."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fp8_kernels.operands import Norm

from ..calls import Calls
from .regions import REFERENCE, agree, on_the_cpu

_HUGE, _TINY = 2.0**20, 2.0**-10
_SIZES = (1e-3, 1.0, 1.0, 30.0)  # of the rows on which a norm is tried


class Norms:
    def __init__(self, model: Any, calls: Calls) -> None:
        self._calls = calls
        self._found: dict[tuple[nn.Module, torch.dtype, int], Norm | None] = {}
        # Stand-ins for every module that might be one. Each decides when it is first called.
        self.forwards: dict[Any, Callable[..., Any]] = {
            module: partial(self._forward, module, module.forward) for module in model.modules() if _is_small(module)
        }

    def _forward(self, module: nn.Module, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        x = given[0] if len(given) == 1 else None
        if not isinstance(x, Tensor) or x.dtype != self._calls.ops.dtype or x.dim() < 2:
            return own(*args, **kwargs)
        key = module, x.dtype, x.shape[-1]
        if key not in self._found:
            self._found[key] = None  # while it is tried
            with self._calls.tracer.paused():
                self._found[key] = _as_norm(module, x)
        norm = self._found[key]
        if norm is None:
            return own(*args, **kwargs)
        rows: Any = self._calls.norm(x.reshape(-1, x.shape[-1]).contiguous(), norm)
        return rows.view(x.shape)


def _is_small(module: nn.Module) -> bool:
    vectors = all(parameter.dim() < 2 for parameter in module.parameters())
    return next(module.children(), None) is None and vectors and "forward" not in vars(module)


def _as_norm(module: nn.Module, example: Tensor) -> Norm | None:
    """A huge input shows the gain, zeros the bias, and a tiny one the epsilon. Then other values must agree."""
    precise = {name: parameter.float() for name, parameter in module.named_parameters()}

    def apply(rows: Tensor) -> Tensor:
        shape = (*[1] * (example.dim() - 2), *rows.shape)
        return torch.func.functional_call(module, precise, rows.view(shape).to(example.device)).cpu().view(rows.shape)

    width = example.shape[-1]
    signs = 1.0 - 2 * (torch.arange(width) % 2)  # so that the mean is zero
    trial = torch.randn(len(_SIZES), width, generator=torch.Generator().manual_seed(0)) + 0.5
    trial *= torch.tensor(_SIZES)[:, None]
    try:
        if module(example.clone()).dtype != example.dtype:
            return None
        huge, tiny, bias, *expected = apply(torch.cat([torch.stack([signs * _HUGE, signs * _TINY, signs * 0]), trial]))
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError):  # it takes or gives something else
        return None
    gain = (huge - bias) * signs
    shrunk = float((tiny - bias).norm() / gain.norm())
    if not 0 < shrunk <= 1:
        return None
    eps = float(f"{(shrunk**-2 - 1) * _TINY**2:.4g}")
    for candidate in (Norm(gain, None, eps), Norm(gain, bias, eps)):
        if agree(REFERENCE.add_norm(trial, None, on_the_cpu(candidate), None).values, torch.stack(expected)):
            device = example.device
            return Norm(gain.to(device), None if candidate.bias is None else bias.to(device, copy=True), eps)
    return None
