"""A family row, laid out: its matrices by role for the native loader, and as an inventory for everyone else."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from ..files.source import Source
from .architecture import Architecture, parse_architecture, text_config
from .families import TOWERS, WRAPPERS
from .inventory import (
    CONV1D,
    OLD_BUFFERS,
    ONLY_STACKED,
    REASONS,
    Attention,
    Gemm,
    Group,
    Inventory,
    Kind,
    Layer,
    Matrix,
    Stack,
    Stacked,
    in_any,
    members,
)
from .rope import with_whole_rope

_TITLES = {"qkv": "q, k, v", "out": "attention out", "up": "gate, up", "down": "down"}
_STACKED = {"up": ("input_linear", "experts.gate_up_proj"), "down": ("output_linear", "experts.down_proj")}


@dataclass(frozen=True)
class Roles:
    """One layer, by the part that each module plays in the native decoder."""

    name: str
    attention_norm: str
    attention: str
    qkv: Group
    out: Group
    mlp_norm: str
    mlp: str
    router: Matrix | None
    up: Stack
    down: Stack

    @property
    def stacks(self) -> dict[str, Stack]:
        return {"qkv": (self.qkv,), "out": (self.out,), "up": self.up, "down": self.down}


class Layout:
    def __init__(self, architecture: Architecture, names: Collection[str], wrapped: bool = False) -> None:
        """`names` are the stored tensors. They decide only the prefix, which varies from file to file."""
        self.architecture = a = architecture
        self.wrapped = wrapped
        family = a.family
        nested = [f"language_model.{family.root}", "model.language_model.", "language_model."]
        roots = nested if wrapped else [family.root, ""]
        self.root = max(roots, key=lambda root: sum(name.startswith(f"{root}{family.layers}.") for name in names))
        self.memory_root = "model.language_model." if wrapped else family.root
        self.embedding = self._kept(self.root + family.embedding, a.vocab, "embedding")
        self.positions = self._kept(self.root + family.positions, a.context, "embedding") if family.positions else None
        self.final_norm = self.root + family.final_norm
        outer = "language_model." if self.root.startswith("language_model.") else ""
        self.head = Matrix(f"{outer}lm_head", "lm_head", a.vocab, a.hidden, "head", REASONS["head"])
        self.layers = [self._roles(index) for index in range(len(a.experts))]

    @classmethod
    def of(cls, source: Source) -> "Layout":
        return cls(parse_architecture(source.config), source.entries, source.config.get("model_type") in WRAPPERS)

    @property
    def projections(self) -> list[Matrix]:
        return [matrix for layer in self.layers for stack in layer.stacks.values() for matrix in members(stack)]

    @property
    def unquantized(self) -> list[Matrix]:
        return [*filter(None, (self.embedding, self.positions, *(layer.router for layer in self.layers), self.head))]

    @property
    def norms(self) -> dict[str, int]:
        """Each norm's width."""
        a = self.architecture
        widths = {self.final_norm: a.hidden}
        for layer in self.layers:
            widths |= {layer.attention_norm: a.hidden, layer.mlp_norm: a.hidden}
            if a.family.qk_norm:
                widths |= {f"{layer.attention}.{which}_norm": a.head_dim for which in "qk"}
        return widths

    def module(self, name: str) -> str:
        """What transformers calls a part of the decoder in memory."""
        module = f"{self.memory_root}{name.removeprefix(self.root)}."
        if moe := self.architecture.family.experts:
            module = module.replace(f".{moe.block}.{moe.router}.", f".{moe.block}.{moe.memory_router}.")
            module = module.replace(f".{moe.block}.", f".{moe.memory_block}.")
        return module.removesuffix(".")

    def _kept(self, name: str, rows: int, kind: Kind) -> Matrix:
        return Matrix(name, self.module(name), rows, self.architecture.hidden, kind, REASONS[kind])

    def _roles(self, index: int) -> Roles:
        a, family = self.architecture, self.architecture.family
        name = f"{self.root}{family.layers}.{index}"
        attention, width = f"{name}.{family.attention}", a.mlp_widths[index]
        queries, keys = a.heads * a.head_dim, a.kv_heads * a.head_dim
        mlp, router, up, down = f"{name}.mlp", None, family.up, family.down
        parents = [mlp]
        if family.experts and a.experts[index]:
            mlp, up, down = f"{name}.{family.experts.block}", family.experts.up, family.experts.down
            router = self._kept(f"{mlp}.{family.experts.router}", a.experts[index], "router")
            parents = [f"{mlp}.experts.{expert}" for expert in range(a.experts[index])]

        def group(parent: str, parts: tuple[str, ...], rows: list[int], columns: int, role: str) -> Group:
            kind: Kind = "expert" if router and role == "mlp" else "projection"
            caveat = CONV1D if family.transposed else ""
            if kind == "expert" and family.experts and family.experts.stacked:
                caveat = ONLY_STACKED

            def matrix(part: str, height: int, sections: tuple[int, ...] = ()) -> Matrix:
                path, bias = f"{parent}.{part}", role in a.biases
                plain = Matrix(path, self.module(path), height, columns, kind, "", bias, family.transposed, sections)
                return replace(plain, caveat=caveat)

            if len(parts) > 1:
                fused = "qkv_proj" if role == "qkv" else "gate_up_proj"
                return Group(f"{parent}.{fused}", tuple(map(matrix, parts, rows)))
            whole = matrix(parts[0], sum(rows), tuple(rows) if len(rows) > 1 and not a.qkv_interleaved else ())
            return Group(whole.name, (whole,))

        ups = tuple(group(parent, up, [width] * (1 + family.gated), a.hidden, "mlp") for parent in parents)
        downs = tuple(group(parent, (down,), [a.hidden], width, "mlp") for parent in parents)
        if family.gated:  # act(gate) * up is linear in up
            downs = tuple(replace(down, fed_by=up.members[-1]) for up, down in zip(ups, downs, strict=True))
        return Roles(
            name=name,
            attention_norm=f"{name}.{family.attention_norm}",
            attention=attention,
            qkv=group(attention, family.qkv, [queries, keys, keys], a.hidden, "qkv"),
            out=group(attention, (family.out,), [a.hidden], queries, "out"),
            mlp_norm=f"{name}.{family.mlp_norm}",
            mlp=mlp,
            router=router,
            up=ups,
            down=downs,
        )


def inventory_from_row(source: Source) -> Inventory:
    layout = Layout.of(source)
    a, family = layout.architecture, layout.architecture.family
    layers = tuple(_layer(layout, roles) for roles in layout.layers)
    groups = [group.name for layer in layers for group in layer.groups]
    units = [gemm.unit for layer in layers for gemm in layer.gemms]
    blocks = [name for roles in layout.layers for name in (roles.name, roles.attention)]
    ends = ("weight", "bias") if "norm" in a.biases else ("weight",)
    wrapped = [name for name in source.entries if layout.wrapped]
    towers = tuple(tower for tower in TOWERS if any(in_any(name, (tower,)) for name in wrapped))
    kept = filter(None, (layout.positions, *(roles.router for roles in layout.layers)))
    return Inventory(
        config=with_whole_rope(text_config(source.config)) | {"head_dim": a.head_dim},  # Ministral does not derive it
        layers=layers,
        embedding=layout.embedding,
        head=layout.head,
        parameters={f"{norm}.{end}": (width,) for norm, width in layout.norms.items() for end in ends},
        others=(*kept, *_tower_matrices(source, towers)),
        tied=a.tied,
        towers=towers,
        derived=OLD_BUFFERS,
        nesting=dict.fromkeys((layout.memory_root, layout.root), family.root),
        modules={name: layout.module(name) for name in (*blocks, *layout.norms, *groups, *units)},
        renames=_renames(a),
        keep_stacked=bool(family.experts and family.experts.stacked),
    )


def _layer(layout: Layout, roles: Roles) -> Layer:
    a, gemms = layout.architecture, []
    norms = {"qkv": roles.attention_norm, "up": roles.mlp_norm}
    for role, stack in roles.stacks.items():
        if roles.router and role in _STACKED:  # no norm: the router reads it too
            parts = range(len(stack[0].members))
            stacked = tuple(Stacked(f"{roles.mlp}.{name}", parts) for name in _STACKED[role])
            held = [Stacked(layout.module(stacked[1].name), parts)]
            gemms.append(Gemm(role, _TITLES[role], f"{roles.mlp}.experts", stack, None, 0.0, stacked, tuple(held)))
        else:
            held = [
                Stacked(f"{matrix.module}.weight", range(index, index + 1), matrix.transposed)
                for index, matrix in enumerate(stack[0].members)
            ]
            gemms.append(Gemm(role, _TITLES[role], stack[0].name, stack, norms.get(role), in_memory=tuple(held)))
    return Layer(roles.name, tuple(gemms), (Attention(roles.attention, a.kv_heads, layout.module(roles.attention)),))


def _tower_matrices(source: Source, towers: tuple[str, ...]) -> tuple[Matrix, ...]:
    matrices = []
    for tensor, entry in source.entries.items():
        name, _, end = tensor.rpartition(".")
        if end == "weight" and len(entry.shape) == 2 and in_any(tensor, towers):
            rows, columns = entry.shape
            matrices.append(
                Matrix(name, f"model.{name.removeprefix('model.')}", rows, columns, "tower", REASONS["tower"])
            )
    return tuple(matrices)


def _renames(architecture: Architecture) -> tuple[tuple[str, str], ...]:
    """save_original_format=False writes an expert block under transformers' own names for it."""
    moe = architecture.family.experts
    if moe is None:
        return ()
    renames = [
        (rf"\.{moe.memory_block}\.", f".{moe.block}."),
        (rf"\.{moe.block}\.{moe.memory_router}\.(?=\w+$)", f".{moe.block}.{moe.router}."),
    ]
    if moe.stacked:
        renames += [(rf"\.{in_memory}$", f".{on_disk}.weight") for on_disk, in_memory in _STACKED.values()]
    return tuple(renames)
