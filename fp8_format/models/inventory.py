"""What a model holds, as plain data. The quantizer and the reader know a model by this alone.

Every `name` is as on disk, without `.weight`. Every `module` is as transformers has it in memory.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

Kind = Literal["projection", "expert", "router", "embedding", "head", "tower", "other"]

REASONS = {
    "embedding": "its rows are looked up, not multiplied",
    "head": "its error would reach the logits undamped",
    "router": "a small error changes which experts or tokens are chosen",
    "tower": "it is not part of the language model",
}
UNLOADED = "transformers does not load it"
ONLY_STACKED = "experts that it keeps only stacked"
# Caveats that hold only for some schemes.
CONV1D = "Conv1D layers, except with per-tensor scales and dequantize: true"
ROW_SCALES_ONLY = "matrices that it splits or joins, unless their only scales are per channel"
COMPRESSED_ONLY = "these experts, except in compressed-tensors"
# Older files hold them, and models now compute them.
OLD_BUFFERS = (".rotary_emb.inv_freq", ".attn.bias", ".attention.bias", ".masked_bias", ".causal_mask")
UNUSED_HEAD = re.compile(r"(?!lm_head\.)(\w+_heads?|score|classifier|qa_outputs)\.")  # as trainers add them


@dataclass(frozen=True)
class Matrix:
    """One entry: logically [rows, columns] = [out, in]."""

    name: str
    module: str
    rows: int
    columns: int
    kind: Kind = "projection"
    reason: str = ""  # why it stays in 16 bits; empty if it may be quantized
    bias: bool = False
    transposed: bool = False  # stored as [in, out]
    sections: tuple[int, ...] = ()  # the rows of each part, when several were fused before saving
    aliases: tuple[str, ...] = ()  # further names that it has in memory
    caveat: str = ""  # the kind of thing that it is, if transformers cannot load that kind in FP8

    @property
    def disk_shape(self) -> tuple[int, int]:
        return (self.columns, self.rows) if self.transposed else (self.rows, self.columns)


@dataclass(frozen=True)
class Group:
    """Matrices that read the same input, and that engines fuse into one."""

    name: str
    members: tuple[Matrix, ...]
    fed_by: Matrix | None = None  # input column i is linear in the i-th of this matrix's last rows

    @property
    def rows(self) -> int:
        return sum(member.rows for member in self.members)

    @property
    def columns(self) -> int:
        return self.members[0].columns


Stack = tuple[Group, ...]  # one group per expert, or just one


def members(stack: Stack) -> tuple[Matrix, ...]:
    return tuple(member for group in stack for member in group.members)


class Stacked(NamedTuple):
    """One [experts, out, in] tensor that may hold some members of every group of a GEMM."""

    name: str
    members: range
    transposed: bool = False  # it is [experts, in, out]
    interleaved: bool = False  # the members' rows alternate

    def split(self, matrix: Any) -> list[Any]:
        """Each member's rows of one expert's [out, in] tensor."""
        count = len(self.members)
        return [matrix[index::count] for index in range(count)] if self.interleaved else [*matrix.chunk(count)]


@dataclass(frozen=True)
class Gemm:
    """One matrix product of a layer, as engines run it. It has one static input scale."""

    label: str  # its key in the report: unique in its layer, and the same from layer to layer
    unit: str  # the GEMMs of a unit are quantized together or not at all
    groups: Stack
    norm: str | None = None  # the `x * (offset + weight) + bias` whose output it reads, if nothing else reads that
    norm_offset: float = 0.0
    stacked: tuple[Stacked, ...] = ()  # where a file may hold its experts
    in_memory: tuple[Stacked, ...] = ()  # transformers' parameters for it, be they experts or not

    @cached_property
    def matrices(self) -> tuple[Matrix, ...]:
        return members(self.groups)

    @property
    def routed(self) -> bool:
        return self.matrices[0].kind == "expert"


@dataclass(frozen=True)
class Attention:
    """A module with a KV cache, under which that cache's scales are stored."""

    name: str
    kv_heads: int
    module: str  # the one that fills the cache: itself, unless it reads another's. It is listed in that one's layer


@dataclass(frozen=True)
class Layer:
    name: str
    gemms: tuple[Gemm, ...]  # in the order that they run
    attentions: tuple[Attention, ...] = ()

    @property
    def groups(self) -> list[Group]:
        return [group for gemm in self.gemms for group in gemm.groups]


@dataclass(frozen=True)
class Inventory:
    config: Mapping[str, Any]  # from which transformers builds the model that calibration runs
    layers: tuple[Layer, ...]
    embedding: Matrix
    head: Matrix
    parameters: Mapping[str, tuple[int, ...]]  # the shape of each tensor that belongs to no matrix, by its full name
    reasons: Mapping[str, str] = field(default_factory=dict)  # why those that are no vectors stay in 16 bits
    integers: frozenset[str] = frozenset()  # those that are no floats
    others: tuple[Matrix, ...] = ()  # the remaining matrices that stay in 16 bits, the towers' among them
    tied: bool = False  # either of the embedding and the head may stand for both
    towers: tuple[str, ...] = ()  # modules beside the language model, which are copied unchecked
    unchecked: frozenset[str] = frozenset()  # the towers' tensors, where a prefix may not tell them
    unloaded: frozenset[str] = frozenset()  # tensors that transformers has no use for, which are carried over
    repeats: bool = False  # some layer runs more than once
    chained: bool = True  # a layer takes nothing from those before it but the hidden states
    # Other spellings.
    known_as: str = ""  # transformers' model_type for it, if its config has its maker's own
    prefix: str = ""  # before each of its tensors on disk, where `config` is that of a wrapper's language model
    modules: Mapping[str, str] = field(default_factory=dict)  # for whatever is no matrix, where it is not the name
    renames: Mapping[str, str] = field(default_factory=dict)  # for tensors that a file has under their names in memory
    linears: tuple[str, ...] = ()  # Linear modules that are made from `parameters`, and so must be ignored too

    @property
    def model_type(self) -> str:
        return str(self.config["model_type"])

    @cached_property
    def gemms(self) -> list[Gemm]:
        return [gemm for layer in self.layers for gemm in layer.gemms]

    @cached_property
    def units(self) -> dict[str, tuple[Matrix, ...]]:
        """A fused group, or all of a layer's experts."""
        units: dict[str, tuple[Matrix, ...]] = {}
        for gemm in self.gemms:
            units[gemm.unit] = units.get(gemm.unit, ()) + gemm.matrices
        return units

    @cached_property
    def projections(self) -> list[Matrix]:
        """Everything that may be quantized, experts included."""
        return [matrix for unit in self.units.values() for matrix in unit]

    @cached_property
    def routers(self) -> list[Matrix]:
        return [matrix for matrix in self.others if matrix.kind == "router"]

    @cached_property
    def unquantized(self) -> list[Matrix]:
        """The language model's matrices that we never quantize."""
        return [matrix for matrix in (self.embedding, *self.others, self.head) if matrix.kind != "tower"]

    @cached_property
    def attentions(self) -> list[Attention]:
        return [attention for layer in self.layers for attention in layer.attentions]

    @cached_property
    def experts(self) -> int:
        """The most in a layer; 1 for a dense model."""
        return max(len(gemm.groups) for gemm in self.gemms)

    @property
    def keep_stacked(self) -> bool:
        """Whether 16-bit experts must stay in one tensor, since transformers knows no names for them one by one."""
        return any(gemm.matrices[0].caveat for gemm in self.gemms if gemm.routed)

    @property
    def top_k(self) -> int:
        """How many of them a token uses. It is for estimates: a config with another name for it gives 1."""
        text = self.config.get("text_config") or self.config
        return min(text.get("num_experts_per_tok") or text.get("top_k_experts") or 1, self.experts)

    def in_tower(self, name: str) -> bool:
        return name in self.unchecked or in_any(name, self.towers)

    def module(self, name: str) -> str:
        return self._matrices[name].module if name in self._matrices else self.modules.get(name, name)

    def path(self, layer: Layer) -> str:
        """Its module in the model that `config` describes."""
        return self.module(layer.name)

    def spellings(self, name: str) -> list[str]:
        """The name on disk, then those in memory that differ."""
        aliases = self._matrices[name].aliases if name in self._matrices else ()
        return list(dict.fromkeys([name, self.module(name), *aliases]))

    @cached_property
    def _matrices(self) -> dict[str, Matrix]:
        return {matrix.name: matrix for matrix in (*self.projections, *self.unquantized, *self.others)}


def in_any(name: str, towers: tuple[str, ...]) -> bool:
    """Files name a wrapper's towers with or without a leading `model.`."""
    return name.removeprefix("model.").startswith(tuple(f"{tower}." for tower in towers))
