"""Stand-ins for ATen's elementwise ops, on the one strided op of elementwise.c.

They give an element the same bits wherever it lies, and a recording joins them to the C calls around them.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from ..operands import ACTIVATIONS
from .calls import Arguments

aten = torch.ops.aten
AXES = 6  # as in calls.h
_ARITHMETIC = ("copy", "add", "mul", "div", "neg", "clamp")
FUNCTIONS = (*ACTIVATIONS, *_ARITHMETIC, "sigmoid", "tanh", "exp", "softplus", "rsqrt", "pow")  # as in functions.h

Sizes = tuple[int, ...]
Layout = tuple[Sizes, Sizes]  # a shape and its strides
Operand = Tensor | float


class _UncoveredError(Exception):
    """These arguments are left to ATen, which also words the error if they are wrong."""


class Elementwise:
    def __init__(self, empty: Callable[[Sizes], Tensor], call: Callable[..., None]) -> None:
        self._empty, self._call = empty, call

    def kernels(self) -> dict[OpOverload, Callable[..., Tensor]]:
        covered: dict[OpOverload, Callable[..., Tensor]] = {
            aten.rsub.Scalar: lambda x, other, alpha=1: self._map("add", other, x, -alpha),
            aten.pow.Tensor_Scalar: lambda x, exponent: self._map("pow", x, p=exponent),
            aten.softplus.default: lambda x, beta=1, threshold=20: self._map("softplus", x, p=beta, q=threshold),
            aten.gelu.default: self._gelu,
            aten.clamp.default: self._clamp,
            aten.clone.default: self._clone,
            aten.cat.default: self._cat,
            aten.stack.default: self._stack,
        }
        for form in ("Tensor", "Scalar"):
            covered[getattr(aten.add, form)] = lambda x, other, alpha=1: self._map("add", x, other, alpha)
            covered[getattr(aten.sub, form)] = lambda x, other, alpha=1: self._map("add", x, other, -alpha)
            covered[getattr(aten.mul, form)] = lambda x, other: self._map("mul", x, other)
            covered[getattr(aten.div, form)] = lambda x, other: self._map("div", x, other)
        for name in ("neg", "relu", "sigmoid", "tanh", "silu", "exp", "rsqrt"):
            covered[getattr(aten, name).default] = partial(self._map, name)
        return {op: partial(_or_aten, kernel, op) for op, kernel in covered.items()}

    def _gelu(self, x: Tensor, approximate: str = "none") -> Tensor:
        if approximate not in ("none", "tanh"):
            raise _UncoveredError
        return self._map("gelu" if approximate == "none" else "gelu_tanh", x)

    def _clamp(self, x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:  # ATen's names
        if min is None and max is None:
            raise _UncoveredError
        return self._map("clamp", x, p=-math.inf if min is None else min, q=math.inf if max is None else max)

    def _clone(self, x: Tensor, memory_format: torch.memory_format | None = None) -> Tensor:
        if memory_format == torch.contiguous_format:
            shape, _ = _layout(x)
            return self._copy(self._empty(shape), x)
        if memory_format not in (None, torch.preserve_format):
            raise _UncoveredError
        return self._map("copy", x)

    def _cat(self, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
        shapes = [_layout(x)[0] for x in tensors]
        if not shapes or not -len(shapes[0]) <= dim < len(shapes[0]):
            raise _UncoveredError
        dim %= len(shapes[0])
        if len({(len(shape), shape[:dim], shape[dim + 1 :]) for shape in shapes}) > 1:
            raise _UncoveredError
        lengths = [shape[dim] for shape in shapes]
        out = self._empty((*shapes[0][:dim], sum(lengths), *shapes[0][dim + 1 :]))
        for part, x in zip(out.split_with_sizes(lengths, dim), tensors, strict=True):
            self._copy(part, x)
        return out

    def _stack(self, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
        return self._cat([x.unsqueeze(dim) for x in tensors], dim)

    def _copy(self, out: Tensor, x: Tensor) -> Tensor:
        self._launch("copy", out, x, 0.0, _axes(out.shape, out.stride(), _layout(x), _layout(0.0)))
        return out

    def _map(self, function: str, a: Operand, b: Operand = 0.0, p: float = 0.0, q: float = 0.0) -> Tensor:
        if not (isinstance(a, Tensor) or isinstance(b, Tensor)) or not (_is_number(p) and _is_number(q)):
            raise _UncoveredError
        shape, strides, axes = _plan(_layout(a), _layout(b))
        out = self._empty(shape)
        if out.stride() != strides:
            out = out.as_strided(shape, strides)
        self._launch(function, out, a, b, axes, p, q)
        return out

    def _launch(
        self, function: str, out: Tensor, a: Operand, b: Operand, axes: Arguments, p: float = 0.0, q: float = 0.0
    ) -> None:
        scalar = next((x for x in (a, b) if not isinstance(x, Tensor)), 0.0)
        self._call(
            "elementwise",
            function=FUNCTIONS.index(function),
            out=out,
            a=a if isinstance(a, Tensor) else None,
            b=b if isinstance(b, Tensor) else None,
            scalar=float(scalar),
            p=float(p),
            q=float(q),
            **axes,
        )


def _or_aten(kernel: Callable[..., Tensor], op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    try:
        return kernel(*args, **kwargs)
    except _UncoveredError:
        return op(*args, **kwargs)


def _is_number(x: object) -> bool:
    return type(x) in (int, float) and x == x  # no bool, complex or NaN


def _layout(x: Operand) -> Layout:
    if isinstance(x, Tensor) and x.dtype == torch.float32 and x.is_cpu and x.ndim <= AXES:
        return x.shape, x.stride()
    if _is_number(x):
        return (), ()
    raise _UncoveredError


def _broadcast(layout: Layout, shape: Sizes) -> Sizes:
    """An operand's strides along the axes of the result."""
    sizes, strides = layout
    missing = len(shape) - len(sizes)
    own = zip(sizes, strides, shape[missing:], strict=True)
    return (0,) * missing + tuple(stride if size == full else 0 for size, stride, full in own)


@lru_cache(maxsize=4096)
def _plan(a: Layout, b: Layout) -> tuple[Sizes, Sizes, Arguments]:
    """The result's shape and strides, and the axes of the call."""
    rank = max(len(a[0]), len(b[0]))
    pairs = list(zip(*((1,) * (rank - len(sizes)) + tuple(sizes) for sizes, _ in (a, b)), strict=True))
    if any(left != right and 1 not in (left, right) for left, right in pairs):
        raise _UncoveredError
    shape = tuple(right if left == 1 else left for left, right in pairs)
    strides, step = [0] * rank, 1
    for axis in _memory_order(shape, [_broadcast(a, shape), _broadcast(b, shape)]):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return shape, tuple(strides), _axes(shape, tuple(strides), a, b)


def _memory_order(shape: Sizes, operands: list[Sizes]) -> list[int]:
    """The result's axes, innermost first. As in torch, the first operand that moves along two axes orders them."""

    def is_outside(axis: int, other: int) -> bool | None:
        for strides in operands:
            if strides[axis] and strides[other]:
                if strides[axis] != strides[other]:
                    return strides[axis] > strides[other]
                if shape[axis] > shape[other]:
                    return True
        return None

    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):  # an insertion sort, which steps over the pairs that no operand orders
        moving = start
        for before in reversed(range(start)):
            outside = is_outside(order[before], order[moving])
            if outside:
                order[before], order[moving] = order[moving], order[before]
                moving = before
            elif outside is not None:
                break
    return order


@lru_cache(maxsize=4096)
def _axes(shape: Sizes, out_strides: Sizes, a: Layout, b: Layout) -> Arguments:
    """The arrays of the call. Axes that continue one another in every operand become one."""
    given = zip(shape, out_strides, _broadcast(a, shape), _broadcast(b, shape), strict=True)
    axes: list[list[int]] = []
    for size, *strides in sorted(given, key=lambda axis: axis[1]):
        if axes and strides == [axes[-1][0] * stride for stride in axes[-1][1:]]:
            axes[-1][0] *= size
        elif size != 1:
            axes.append([size, *strides])
    axes += [[1, 0, 0, 0]] * (AXES - len(axes))
    names = ("sizes", "out_strides", "a_strides", "b_strides")
    return {f"{name}{index}": axis[column] for column, name in enumerate(names) for index, axis in enumerate(axes)}
