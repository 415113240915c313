"""What a model holds, as plain data. The quantizer and the reader know a model by this alone.

Every `name` is as on disk, without `.weight`. Every `module` is as transformers has it in memory.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

Kind = Literal["projection", "expert", "router", "embedding", "head", "tower", "other"]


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


@dataclass(frozen=True)
class Gemm:
    """One matrix product of a layer, as engines run it. It has one static input scale."""

    label: str  # its key in the report: unique in its layer, and the same from layer to layer
    title: str  # its column's heading there
    unit: str  # the GEMMs of a unit are quantized together or not at all
    groups: Stack
    norm: str | None = None  # the `x * weight + bias` whose output it reads, if nothing else reads that
    stacked: tuple[str, ...] = ()  # the names under which one [experts, out, in] tensor may hold all its groups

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


@dataclass(frozen=True)
class Mixture:
    """The block that sends each token to `top_k` experts of its layer's routed GEMMs."""

    module: str
    router: Matrix
    top_k: int
    renormalise: bool


@dataclass(frozen=True)
class Layer:
    name: str
    gemms: tuple[Gemm, ...]  # in the order that they run
    attention: Attention | None = None
    mixture: Mixture | None = None

    @property
    def groups(self) -> list[Group]:
        return [group for gemm in self.gemms for group in gemm.groups]


@dataclass(frozen=True)
class Inventory:
    config: Mapping[str, Any]  # of the language model alone, as transformers builds it
    layers: tuple[Layer, ...]
    embedding: Matrix
    head: Matrix
    final_norm: str
    parameters: Mapping[str, tuple[int, ...]]  # the shape of each tensor that belongs to no matrix, by its full name
    positions: Matrix | None = None  # a learned table
    others: tuple[Matrix, ...] = ()  # the remaining matrices that stay in 16 bits, the towers' among them
    tied: bool = False  # either of the embedding and the head may stand for both
    towers: tuple[str, ...] = ()  # modules beside the language model, which are copied unchecked
    derived: tuple[str, ...] = ()  # endings of tensors that a file may hold, and that the model computes for itself
    # Other spellings.
    decoder: str = "model."  # what precedes the language model's modules in memory
    modules: Mapping[str, str] = field(default_factory=dict)  # for whatever is no matrix, where it is not the name
    nested_names: Mapping[str, str] = field(default_factory=dict)  # as a config inside a wrapper's would have them
    renames: tuple[tuple[str, str], ...] = ()  # re.sub's arguments, for tensors saved under their names in memory
    keep_stacked: bool = False  # engines expect 16-bit experts in one tensor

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
        return [layer.mixture.router for layer in self.layers if layer.mixture]

    @cached_property
    def unquantized(self) -> list[Matrix]:
        """The language model's matrices that we never quantize."""
        matrices = (self.embedding, self.positions, *self.routers, *self.others, self.head)
        return [matrix for matrix in matrices if matrix and matrix.kind != "tower"]

    @cached_property
    def attentions(self) -> list[Attention]:
        return [layer.attention for layer in self.layers if layer.attention]

    def in_tower(self, name: str) -> bool:
        return in_any(name, self.towers)

    def module(self, name: str) -> str:
        return self._modules.get(name, name)

    def spellings(self, name: str) -> list[str]:
        """The name on disk, then in memory if that differs."""
        return list(dict.fromkeys([name, self.module(name)]))

    @cached_property
    def _modules(self) -> dict[str, str]:
        matrices = (*self.projections, *self.unquantized, *self.others)
        return {**self.modules, **{matrix.name: matrix.module for matrix in matrices}}


def in_any(name: str, towers: tuple[str, ...]) -> bool:
    """Files name a wrapper's towers with or without a leading `model.`."""
    return name.removeprefix("model.").startswith(tuple(f"{tower}." for tower in towers))
