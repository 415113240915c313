"""A tensor with an adapter's changes, computed as it is read."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fp8_format.files.storage import Entry, torch_dtype

if TYPE_CHECKING:
    import torch

_BLOCK = 256  # rows. A value is always computed with the same neighbours, so that every slice rounds it alike


@dataclass(frozen=True, kw_only=True)
class MergedEntry(Entry):
    """Its offset and strides are those that it would have if the whole result were stored."""

    base: Entry
    factors: tuple[Entry, ...] = ()  # B and A; for stacked experts, a stack of each
    transposed: bool = False  # the base is [in, out]
    scale: float = 1.0
    tokens: Entry | None = None  # rows that take the place of those at `indices`
    indices: tuple[int, ...] = ()

    def tensor(self) -> "torch.Tensor":
        if self.strides or not self.size:
            return super().tensor()
        if not self.base.shape:
            return self.base.tensor().to(torch_dtype(self.dtype))
        first, width = self.offset // self.itemsize, math.prod(self.base.shape[1:])
        block = 1 if self._stacked else _BLOCK
        start = first // (width * block) * block
        stop = math.ceil((first + self.size) / (width * block)) * block
        return self._rows(start, stop).reshape(-1)[first - start * width :][: self.size].view(self.shape)

    @property
    def _stacked(self) -> bool:
        return bool(self.factors) and len(self.base.shape) == 3

    def _rows(self, start: int, stop: int) -> "torch.Tensor":
        rows = self.base.rows(start, stop).tensor().to(torch_dtype(self.dtype), copy=True)
        if self._stacked:
            for index, expert in enumerate(rows, start):
                left, right = (factor.rows(index, index + 1).tensor()[0].float() for factor in self.factors)
                expert.copy_((left @ right).mul_(self.scale).add_(expert))
        elif self.factors:
            b, a = (factor.tensor() for factor in self.factors)
            left, right = (a.T, b.T) if self.transposed else (b, a)
            left, right = left[start:stop].float().contiguous(), right.float().contiguous()
            for block, part in zip(rows.split(_BLOCK), left.split(_BLOCK), strict=True):
                block.copy_((part @ right).mul_(self.scale).add_(block))  # in float32, rounded once
        if self.tokens:
            for index, row in zip(self.indices, self.tokens.tensor(), strict=True):
                if start <= index < stop:
                    rows[index - start] = row
        return rows


def same_values(one: Entry, other: Entry) -> bool:
    steps = range(0, one.shape[0], 8 * _BLOCK)
    pairs = ((one.rows(at, at + steps.step), other.rows(at, at + steps.step)) for at in steps)
    return one.shape == other.shape and all(first.tensor().equal(second.tensor()) for first, second in pairs)
