"""What the ops take and return. Every backend shares these types."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
MIN_AMAX = 1e-20  # keeps the scale of an all-zero row positive and normal
PAGE = 16  # tokens in one block of the KV cache
SAMPLING_BLOCK = 64  # tokens of the vocabulary that a draw sums together
MOST_LEADING = 128  # logits of a row that a screened head can be asked for
# Plain torch holds a score for each query and key at once. So it takes at most PIECE queries at a time, and
# beyond a context of WIDEST_CONTEXT fewer, so that there are never more scores than there.
PIECE, WIDEST_CONTEXT = 512, 4096
ACTIVATIONS = ("silu", "gelu_tanh", "gelu", "relu")


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def pieces(start: int, end: int, context: int) -> list[slice]:
    """A run of tokens, cut for plain torch. `context` is the most positions that any of them sees."""
    size = max(PIECE * WIDEST_CONTEXT // max(context, WIDEST_CONTEXT), 1)
    return [slice(first, min(first + size, end)) for first in range(start, end, size)]


@dataclass(frozen=True)
class Quantizer:
    """How activations become FP8. The default is one dynamic scale per row."""

    group: int = 0  # columns that share a dynamic scale; 0 is the whole row
    scale: Tensor | None = None  # [1] float32: a static scale
    limit: float = math.inf  # cap on a dynamic absolute maximum

    def groups(self, width: int) -> int:
        return ceil_div(width, self.group) if self.group else 1


class Activations(NamedTuple):
    values: Tensor  # [M, K]: FP8 when there is a scale
    scale: Tensor | None = None  # [M, groups] float32
    group: int = 0  # columns per scale; 0 is the whole row
    padded: bool = False  # in memory, zeros follow each row up to a multiple of 16 columns


@dataclass(frozen=True)
class Screen:
    """A coarse copy of an output head, which shows the logits that cannot be among a row's highest."""

    leading: Tensor  # [1] int32, read at each product: so many of each row's highest logits are wanted, or with 0 all
    ceiling: float  # logits that are further from 0 may be made equal by a later op
    copy: dict[str, Tensor]  # laid out by the backend


@dataclass(frozen=True)
class Weight:
    """A stack of [rows, columns] matrices, laid out by the backend that packed it."""

    data: Tensor
    scale: Tensor  # float32, one per expert, run of `scale_rows` rows and group of columns
    bias: Tensor | None  # float32, a row for each expert
    experts: int  # 1 for a dense layer
    rows: int
    columns: int
    group: int  # columns per scale; 0 is the whole row
    scale_rows: int = 1
    counters: Tensor | None = None  # int32 zeros that a GPU's GEMMs borrow, so no two may run at once
    screen: Screen | None = None


@dataclass(frozen=True)
class Norm:
    """RMSNorm, or LayerNorm when there is a bias."""

    weight: Tensor  # [H] float32
    bias: Tensor | None
    eps: float


@dataclass(frozen=True)
class Router:
    """How a token's logits choose its experts, and weigh them."""

    top_k: int
    renormalise: bool  # the chosen scores are divided by their sum
    scoring: str = "softmax"  # or "sigmoid"
    scale: float = 1.0  # multiplies the weights, last
    bias: Tensor | None = None  # [experts] float32: added to the scores for choosing only
    groups: int = 1  # equal runs of experts
    top_groups: int = 1  # only so many of the best groups can be chosen from
    group_top: int = 2  # a group's score is the sum of its best 1 or 2

    def check(self, experts: int) -> None:
        if self.scoring not in ("softmax", "sigmoid"):
            raise ValueError(f"a router scores by softmax or sigmoid, not by {self.scoring!r}")
        if not 0 < self.top_groups <= self.groups or experts % self.groups:
            raise ValueError(f"a router cannot keep {self.top_groups} of {self.groups} groups of {experts} experts")
        size = experts // self.groups
        if self.groups > 1 and not 0 < self.group_top <= min(size, 2):
            raise ValueError(f"a router cannot score a group of {size} experts by its best {self.group_top}")
        if not 0 < self.top_k <= self.top_groups * size:
            raise ValueError(f"a router cannot choose {self.top_k} of {self.top_groups * size} experts")
        if self.bias is not None and (self.bias.shape != (experts,) or self.bias.dtype != torch.float32):
            raise ValueError(f"a router's bias must be {experts} float32 values")


class Routing(NamedTuple):
    """Pair p is the (p % top_k)-th choice of token p // top_k."""

    weights: Tensor  # [M, top_k] float32
    order: Tensor  # [M * top_k] int32: pairs sorted by expert
    starts: Tensor  # [experts + 1] int32: each expert's run in `order`


@dataclass(frozen=True)
class Attention:
    """One layer's attention constants."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # multiplies q . k
    window: int = 0  # a token sees this many positions, its own included; 0 is all
    rotary: Tensor | None = None  # [rows, rotated dims] float32: cosines, then sines
    q_norm: Norm | None = None  # per head, before the rotation
    k_norm: Norm | None = None
    k_scale: float = 1.0  # of an FP8 cache
    v_scale: float = 1.0
    softcap: float = 0.0  # scores become softcap * tanh(scale * q . k / softcap); 0 is none
    sinks: Tensor | None = None  # [heads] float32: one more logit in each softmax, with no value, scale or cap
    value_dim: int = 0  # of a value head; 0 is head_dim
    interleaved: bool = False  # the rotation pairs columns 2i and 2i + 1, rather than i and i + half
    chunked: bool = False  # the window does not slide: it starts again at each multiple of its length
    group: int = 0  # which of a batch's tables lists its blocks

    @property
    def value_width(self) -> int:
        return self.value_dim or self.head_dim

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        """A row of `qkv` holds so many columns of queries, then of keys, then of values."""
        return self.heads * self.head_dim, self.kv_heads * self.head_dim, self.kv_heads * self.value_width


@dataclass(frozen=True)
class Recurrence:
    """The constants of `Backend.recur`."""

    delta: bool  # a value is first corrected by what the state already recalls for its key
    normalise: bool = False  # each query and key is divided by sqrt(its sum of squares + 1e-6)
    scale: float = 1.0  # multiplies the result


class KVCache(NamedTuple):
    """One layer's view of the pool. Other layers' pages lie between its blocks."""

    keys: Tensor  # [blocks, kv_heads, PAGE, head_dim]; the strides are the backend's
    values: Tensor  # [blocks, kv_heads, PAGE, value_width]


@dataclass(frozen=True)
class Batch:
    """The new tokens of S sequences, one run after another. All tensors are int32.

    A graph has fixed shapes, so the last runs may be empty, and tokens may follow the last run.
    Those are padding: they write no cache, and their results mean nothing.
    """

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    angles: Tensor  # [T] rows of the rotary table
    slots: Tensor  # [groups, T] block * PAGE + offset in the cache; negative for padding
    starts: Tensor  # [S + 1] each sequence's run of tokens
    table_rows: Tensor  # [S] each sequence's row of `tables`, and of the recurrent states
    state_rows: Tensor  # [S] the same, or negative where the step must leave the states as they are
    tables: Tensor  # [groups, rows, width] cache blocks. Those behind a window may hold anything
    longest_run: int  # an upper bound; 1 marks a decode step
    # [T] the last position that each token attends to, if not its own. It lies within the token's run, and never falls.
    horizons: Tensor | None = None

    @property
    def last_seen(self) -> Tensor:
        return self.positions if self.horizons is None else self.horizons
