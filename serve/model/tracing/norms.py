"""Finds a model's norms, gated ones too, by what they compute, whatever their class and their way with the gain."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8_kernels.operands import Norm

from ..calls import Calls
from .regions import REFERENCE, agree

_HUGE, _TINY = 2.0**20, 2.0**-10
_OPEN = 64.0  # a gate whose function is then a power of two
_SIZES = (1e-3, 1.0, 1.0, 30.0)  # of the rows on which a norm is tried


class _Gate(NamedTuple):
    function: Callable[[Tensor], Tensor]
    first: bool  # it multiplies the norm's input, not its result


class _Found(NamedTuple):
    norm: Norm
    gate: _Gate | None
    gain: Tensor | None  # if runs of columns are normalised apart, it follows the norm


_GATES = (_Gate(F.silu, False), _Gate(F.silu, True), _Gate(torch.sigmoid, False))


class Norms:
    def __init__(self, model: Any, calls: Calls) -> None:
        self._calls = calls
        self._found: dict[tuple[nn.Module, int, int], _Found | None] = {}
        # Stand-ins for every module that might be one. Each decides when it is first called.
        self.forwards: dict[Any, Callable[..., Any]] = {
            module: partial(self._forward, module, module.forward) for module in model.modules() if _is_small(module)
        }

    def _forward(self, module: nn.Module, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = [value for value in (*args, *kwargs.values()) if value is not None]
        if len(given) not in (1, 2) or not all(self._may_be_input(value, given[0]) for value in given):
            return own(*args, **kwargs)
        key = module, len(given), given[0].shape[-1]
        if key not in self._found:
            self._found[key] = None  # while it is tried
            with self._calls.tracer.paused():
                self._found[key] = _as_norm(module, given)
        found = self._found[key]
        if found is None:
            return own(*args, **kwargs)
        return _compute(found, self._calls.norm, *given)

    def _may_be_input(self, value: Any, first: Tensor) -> bool:
        if not isinstance(value, Tensor):
            return False
        return value.dtype == self._calls.ops.dtype and value.dim() >= 2 and value.shape == first.shape


def _compute(found: _Found, normalise: Callable[[Tensor, Norm], Any], x: Tensor, gate: Tensor | None = None) -> Tensor:
    if found.gate and gate is not None and found.gate.first:
        x = x * found.gate.function(gate)
    y = normalise(x.reshape(-1, len(found.norm.weight)).contiguous(), found.norm).view(x.shape)
    if found.gain is not None:
        y = y * found.gain
    if found.gate and gate is not None and not found.gate.first:
        y = y * found.gate.function(gate)
    return y


def _is_small(module: nn.Module) -> bool:
    vectors = all(parameter.dim() < 2 for parameter in module.parameters())
    return next(module.children(), None) is None and vectors and "forward" not in vars(module)


def _as_norm(module: nn.Module, examples: list[Tensor]) -> _Found | None:
    """With a second input, that is a gate."""
    precise = {name: parameter.float() for name, parameter in module.named_parameters()}
    example = examples[0]

    def apply(*inputs: Tensor) -> Tensor:
        shape = (*[1] * (example.dim() - 2), *inputs[0].shape)
        given = tuple(rows.view(shape).to(example.device, copy=True) for rows in inputs)
        return torch.func.functional_call(module, precise, given).cpu().view(inputs[0].shape)

    random = torch.Generator().manual_seed(0)
    trial = [torch.randn(len(_SIZES), example.shape[-1], generator=random) + 0.5 for _ in examples]
    trial[0] *= torch.tensor(_SIZES)[:, None]
    try:
        if module(*(x.clone() for x in examples)).dtype != example.dtype:
            return None
        expected = apply(*trial)
        gates = _GATES if len(examples) == 2 else (None,)
        candidates = [found for gate in gates for found in _candidates(apply, gate, example.shape[-1])]
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError):  # it takes or gives something else
        return None
    for found in candidates:
        if agree(_compute(found, lambda x, norm: REFERENCE.add_norm(x, None, norm, None).values, *trial), expected):
            return _moved(found, example)
    return None


def _candidates(apply: Callable[..., Tensor], gate: _Gate | None, width: int) -> Iterator[_Found]:
    """A huge input shows the gain, zeros the bias, a tiny one the epsilon, and one column how many share its norm."""
    signs = 1.0 - 2 * (torch.arange(width) % 2)  # so that the mean is zero
    x = torch.stack([signs * _HUGE, signs * _TINY, signs * 0, (torch.arange(width) == 0) * _HUGE])
    if gate is None:
        y = apply(x)
    else:
        wide_open = torch.full_like(x, _OPEN)
        factor = gate.function(wide_open)
        y = apply(x / factor, wide_open) if gate.first else apply(x, wide_open) / factor
    huge, tiny, bias, alone = y
    gain = (huge - bias) * signs
    shrunk = float((tiny - bias).norm() / gain.norm())
    if not 0 < shrunk <= 1:
        return
    eps = float(f"{(shrunk**-2 - 1) * _TINY**2:.4g}")
    yield _Found(Norm(gain, None, eps), gate, None)
    yield _Found(Norm(gain, bias, eps), gate, None)
    run = round(float((alone[0] / gain[0]).nan_to_num(0, 0, 0).square()))
    if 0 < run < width and width % run == 0:
        yield _Found(Norm(torch.ones(run), None, eps), gate, gain)


def _moved(found: _Found, example: Tensor) -> _Found:
    norm, device = found.norm, example.device
    bias = None if norm.bias is None else norm.bias.to(device, copy=True)
    gain = None if found.gain is None else found.gain.to(device, example.dtype)
    return _Found(Norm(norm.weight.to(device), bias, norm.eps), found.gate, gain)
