"""The modules that a model must hold, under their on-disk names."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from .architecture import Architecture
from .families import TOWERS


@dataclass(frozen=True)
class Projection:
    """One stored matrix: logically [rows, columns] = [out, in]."""

    name: str
    rows: int
    columns: int
    bias: bool = False
    transposed: bool = False

    @property
    def disk_shape(self) -> tuple[int, int]:
        return (self.columns, self.rows) if self.transposed else (self.rows, self.columns)


@dataclass(frozen=True)
class Group:
    """Projections that read the same input, and that engines fuse into one GEMM."""

    name: str
    members: tuple[Projection, ...]

    @property
    def rows(self) -> int:
        return sum(member.rows for member in self.members)

    @property
    def columns(self) -> int:
        return self.members[0].columns


Stack = tuple[Group, ...]  # one group per expert, or just one


@dataclass(frozen=True)
class Layer:
    name: str
    attention_norm: str
    attention: str
    qkv: Group
    out: Group
    mlp_norm: str
    mlp: str
    router: Projection | None
    up: Stack
    down: Stack

    @property
    def stacks(self) -> dict[str, Stack]:
        """Each GEMM of the layer. A stack shares one static input scale."""
        return {"qkv": (self.qkv,), "out": (self.out,), "up": self.up, "down": self.down}

    @property
    def groups(self) -> tuple[Group, ...]:
        return self.qkv, self.out, *self.up, *self.down

    def unit_of(self, role: str) -> str:
        return f"{self.mlp}.experts" if self.router and role in ("up", "down") else self.stacks[role][0].name

    @property
    def units(self) -> dict[str, tuple[Projection, ...]]:
        """What must be quantized together or not at all: a fused group, or all of a layer's experts."""
        units: dict[str, tuple[Projection, ...]] = {}
        for role, stack in self.stacks.items():
            units[self.unit_of(role)] = units.get(self.unit_of(role), ()) + members(stack)
        return units


def members(stack: Stack) -> tuple[Projection, ...]:
    return tuple(member for group in stack for member in group.members)


class Layout:
    def __init__(self, architecture: Architecture, names: Collection[str], wrapped: bool = False) -> None:
        """`names` are the stored tensors. They decide only the prefix, which varies from file to file."""
        self.architecture = a = architecture
        self.wrapped = wrapped
        family = a.family
        nested = [f"language_model.{family.root}", "model.language_model.", "language_model."]
        roots = nested if wrapped else [family.root, ""]
        self.root = max(roots, key=lambda root: sum(name.startswith(f"{root}{family.layers}.") for name in names))
        self.embedding = Projection(self.root + family.embedding, a.vocab, a.hidden)
        self.positions = Projection(self.root + family.positions, a.context, a.hidden) if family.positions else None
        self.final_norm = self.root + family.final_norm
        outer = "language_model." if self.root.startswith("language_model.") else ""
        self.head = Projection(f"{outer}lm_head", a.vocab, a.hidden)
        self.layers = [self._layer(index) for index in range(len(a.experts))]

    @cached_property
    def units(self) -> dict[str, tuple[Projection, ...]]:
        return {name: unit for layer in self.layers for name, unit in layer.units.items()}

    @cached_property
    def projections(self) -> list[Projection]:
        """Everything that may be quantized."""
        return [projection for unit in self.units.values() for projection in unit]

    @cached_property
    def unquantized(self) -> list[Projection]:
        """The matrices that we never quantize."""
        routers = [layer.router for layer in self.layers]
        return [each for each in (self.embedding, self.positions, *routers, self.head) if each]

    @cached_property
    def norms(self) -> dict[str, int]:
        """Each norm's width."""
        a = self.architecture
        widths = {self.final_norm: a.hidden}
        for layer in self.layers:
            widths |= {layer.attention_norm: a.hidden, layer.mlp_norm: a.hidden}
            if a.family.qk_norm:
                widths |= {f"{layer.attention}.{which}_norm": a.head_dim for which in "qk"}
        return widths

    def in_tower(self, name: str) -> bool:
        return self.wrapped and name.removeprefix("model.").startswith(tuple(f"{tower}." for tower in TOWERS))

    def spellings(self, name: str) -> list[str]:
        """A module's name on disk, then in transformers' memory if that differs."""
        family, renamed = self.architecture.family, name
        if name == self.head.name:
            renamed = "lm_head"
        elif self.in_tower(name):
            renamed = "model." + name.removeprefix("model.")
        elif name.startswith(self.root):
            renamed = ("model.language_model." if self.wrapped else family.root) + name.removeprefix(self.root)
            if moe := family.experts:
                router = f".{moe.memory_block}.{moe.memory_router}"
                renamed = f"{renamed}.".replace(f".{moe.block}.{moe.router}.", f"{router}.")[:-1]
                renamed = renamed.replace(f".{moe.block}.", f".{moe.memory_block}.")
        return list(dict.fromkeys([name, renamed]))

    def _layer(self, index: int) -> Layer:
        a, family = self.architecture, self.architecture.family
        name = f"{self.root}{family.layers}.{index}"

        def group(parent: str, names: tuple[str, ...], rows: list[int], columns: int, role: str) -> Group:
            rows = rows if len(names) > 1 else [sum(rows)]
            fused = names[0] if len(names) == 1 else "qkv_proj" if role == "qkv" else "gate_up_proj"
            parts = (
                Projection(f"{parent}.{part}", height, columns, role in a.biases, family.transposed)
                for part, height in zip(names, rows, strict=True)
            )
            return Group(f"{parent}.{fused}", tuple(parts))

        attention, width = f"{name}.{family.attention}", a.mlp_widths[index]
        queries, keys = a.heads * a.head_dim, a.kv_heads * a.head_dim
        mlp, router, up, down = f"{name}.mlp", None, family.up, family.down
        parents = [mlp]
        if family.experts and a.experts[index]:
            mlp, up, down = f"{name}.{family.experts.block}", family.experts.up, family.experts.down
            router = Projection(f"{mlp}.{family.experts.router}", a.experts[index], a.hidden)
            parents = [f"{mlp}.experts.{expert}" for expert in range(a.experts[index])]
        return Layer(
            name=name,
            attention_norm=f"{name}.{family.attention_norm}",
            attention=attention,
            qkv=group(attention, family.qkv, [queries, keys, keys], a.hidden, "qkv"),
            out=group(attention, (family.out,), [a.hidden], queries, "out"),
            mlp_norm=f"{name}.{family.mlp_norm}",
            mlp=mlp,
            router=router,
            up=tuple(group(parent, up, [width] * (1 + family.gated), a.hidden, "mlp") for parent in parents),
            down=tuple(group(parent, (down,), [a.hidden], width, "mlp") for parent in parents),
        )
