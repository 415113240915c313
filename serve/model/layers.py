"""A model's matrices, attention layers and recurrent states, and the share of each that this rank holds."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from fp8_format.discovery.mixing import StateCall
from fp8_kernels.interface import Backend
from fp8_kernels.operands import Attention, Quantizer, Weight

from .split import Split, fits

Read = Callable[[Tensor | None, range | None], tuple[Weight, Quantizer | None]]  # of these rows and columns, or of all


@dataclass(eq=False)
class Linear:
    """One GEMM. Its weight is read only once the trace has shown how best to split it."""

    rows: int
    columns: int
    read: Read
    precise: bool = False  # its result is float32
    own_rows: Tensor | None = None  # ascending; None is all
    own_columns: range | None = None  # then the ranks' results are summed
    derived: bool = False  # made for this rank from another's weight, and so not split again
    overlaps: bool = False  # other ranks may hold some of `own_rows` too
    weight: Weight | None = None
    quantizer: Quantizer | None = None  # of its input
    _multiples: dict[float, Weight] = field(default_factory=dict, repr=False)

    def load(self, split: Split) -> None:
        """Unless a better share was found, each rank computes some of the rows, and all are gathered."""
        undecided = self.own_rows is None and self.own_columns is None and not self.derived
        if undecided and 1 < split.size <= self.rows:
            self.own_rows = indices(split.share(self.rows))
        self.weight, self.quantizer = self.read(self.own_rows, self.own_columns)
        if self.own_rows is not None:
            self.own_rows = self.own_rows.to(self.weight.data.device)

    def screen(self, ops: Backend, leading: Tensor, ceiling: float) -> None:
        assert self.weight is not None
        self.weight = ops.screened(self.weight, leading, ceiling)
        for factor, multiple in self._multiples.items():
            self._multiples[factor] = replace(multiple, screen=self.weight.screen)

    def times(self, factor: float) -> Weight:
        """The weight with other scales and the same data. The plain forward still needs the scales as they were."""
        assert self.weight is not None
        if factor == 1:
            return self.weight
        if factor not in self._multiples:
            bias = None if self.weight.bias is None else self.weight.bias * factor
            self._multiples[factor] = replace(self.weight, scale=self.weight.scale * factor, bias=bias)
        return self._multiples[factor]


class Absorbed(NamedTuple):
    """Latent attention's expansion, moved out of the cache. The last two have this rank's heads for experts."""

    rounding: Linear  # the identity, with the expansion's quantizer: the cache holds what that would have been given
    to_latent: Linear  # from the part of a query that is not rotated
    from_latent: Linear  # from the mixed latents to a head's result


@dataclass(frozen=True, eq=False)
class AttentionLayer:
    whole: Attention
    own: Attention  # this rank's heads
    heads: range  # which they are
    cache: int  # which of the model's it reads
    writes: bool  # otherwise an earlier layer has filled that
    inputs: Tensor | None  # this rank's columns of qkv, unless it has all
    absorbed: Absorbed | None = None
    two_way: bool = False  # the tokens of an image also see its later ones

    @classmethod
    def of(cls, whole: Attention, cache: int, writes: bool, split: Split, device: torch.device) -> "AttentionLayer":
        heads, kv_heads = split.heads(whole.heads, whole.kv_heads)
        sinks = None if whole.sinks is None else whole.sinks[heads.start : heads.stop].clone()
        own = replace(whole, heads=len(heads), kv_heads=len(kv_heads), sinks=sinks)
        queries, keys, _ = whole.qkv_widths
        columns = [
            indices(columns_of(heads, whole.head_dim)),
            indices(columns_of(kv_heads, whole.head_dim)) + queries,
            indices(columns_of(kv_heads, whole.value_width)) + queries + keys,
        ]
        inputs = torch.cat(columns).to(device) if split.size > 1 else None
        return cls(whole, own, heads, cache, writes, inputs)

    @property
    def result_width(self) -> int:
        """Of one head."""
        return self.absorbed.from_latent.rows if self.absorbed else self.whole.value_width

    @property
    def outputs(self) -> range:
        """This rank's columns of the result."""
        return columns_of(self.heads, self.result_width)


@dataclass(frozen=True, eq=False)
class StateLayer:
    """A convolution's state is small, and every rank has all of it."""

    index: int  # among the model's states
    shape: tuple[int, ...]  # of this rank's
    heads: range | None = None  # of a recurrence that is split: this rank's,
    key_heads: range | None = None  # and those that they read

    @classmethod
    def of(cls, call: StateCall, index: int, split: Split) -> "StateLayer":
        if split.size == 1 or not call.key_heads or not fits(call.shape[0], call.key_heads, split.size):
            return cls(index, call.shape)
        heads, key_heads = split.heads(call.shape[0], call.key_heads)
        return cls(index, (len(heads), *call.shape[1:]), heads, key_heads)


def indices(run: range) -> Tensor:
    return torch.arange(run.start, run.stop)


def columns_of(heads: range, width: int) -> range:
    return range(heads.start * width, heads.stop * width)
