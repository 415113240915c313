"""The matrices that may be FP8, as they are on disk, layer by layer and GEMM by GEMM."""

import re
from dataclasses import replace

from ..models.inventory import (
    COMPRESSED_ONLY,
    CONV1D,
    ONLY_STACKED,
    ROW_SCALES_ONLY,
    Attention,
    Gemm,
    Group,
    Layer,
    Matrix,
    Stacked,
)
from .names import DiskNames

_ROW_STEPS = {"Chunk", "Split", "Concatenate", "Interleave", "PermuteForRope"}  # they may move whole rows only
_GATE_AND_UP = "gate_up_proj"  # transformers' name for the two in one tensor

Parts = list[tuple[Matrix, ...]]  # one parameter's matrices: for each expert, or just once


class Layers:
    def __init__(self, names: DiskNames) -> None:
        self._names, self._structure = names, names.structure
        self._model, self._seen = names.structure.model, names.structure.seen
        self.parts: dict[str, Parts] = {}  # empty for a parameter whose rows are not simply rows on disk
        self.layers = tuple(map(self._layer, self._structure.layers))

    def _layer(self, module: str) -> Layer:
        seen, on_disk = self._seen, self._names.on_disk
        gemms = filter(None, (self._gemm(module, parameters) for parameters in self._structure.fused[module]))
        latent = getattr(self._model.config.get_text_config(), "kv_lora_rank", None)  # engines cache no plain keys
        attentions = tuple(
            Attention(on_disk(reader), heads, owner)
            for owner, heads in seen.attentions.items()
            if heads and not latent and f"{owner}.".startswith(f"{module}.")
            for reader in (owner, *(other for other, lender in seen.lenders.items() if lender == owner))
        )
        return Layer(on_disk(module), tuple(gemms), attentions)

    def _gemm(self, layer: str, parameters: list[str]) -> Gemm | None:
        routed = parameters[0] in self._structure.stacks
        self.parts |= {
            parameter: (self._experts if routed else self._projections)(parameter) for parameter in parameters
        }
        if not (parameters := [parameter for parameter in parameters if self.parts[parameter]]):
            return None
        use, groups = self._seen.uses[parameters[0]], []
        for index, parts in enumerate(zip(*(self.parts[parameter] for parameter in parameters), strict=True)):
            members = tuple({matrix.name: matrix for part in parts for matrix in part}.values())
            name = _fused_name(members)
            if routed and parameters[0].endswith(_GATE_AND_UP):  # whatever the two are called on disk
                name = f"{name.rpartition('.')[0]}.{_GATE_AND_UP}"
            groups.append(Group(name, members, self._fed_by(use.maker, index)))
        label = parameters[0].removeprefix(f"{layer}.").removesuffix(".weight")
        in_memory = tuple(self._in_memory(parameter, groups[0]) for parameter in parameters)
        gemm = Gemm(label, groups[0].name, tuple(groups), in_memory=in_memory)
        if not routed:
            return self._with_norm(gemm, parameters)
        stacked = tuple(stack for held in in_memory for stack in self._stacked(held))
        return replace(gemm, unit=self._block(parameters[0]), stacked=stacked)

    def _in_memory(self, parameter: str, group: Group) -> Stacked:
        own = self.parts[parameter][0]
        first = [member.name for member in group.members].index(own[0].name)
        interleaved = not getattr(self._model.get_submodule(parameter.rpartition(".")[0]), "is_concatenated", True)
        return Stacked(parameter, range(first, first + len(own)), self._seen.uses[parameter].transposed, interleaved)

    def _with_norm(self, gemm: Gemm, parameters: list[str]) -> Gemm:
        seen, use = self._seen, self._seen.uses[parameters[0]]
        gain, readers = f"{use.norm}.weight", {seen.uses[parameter].module for parameter in parameters}
        if use.norm not in seen.norm_offsets or seen.norm_readers[use.norm] != readers or self._names.steps(gain):
            return gemm
        for name, shape in self._names.shapes(gain).items():
            if name.endswith(".weight") and shape == (use.columns,):
                return replace(gemm, norm=name.removesuffix(".weight"), norm_offset=seen.norm_offsets[use.norm])
        return gemm

    def _fed_by(self, maker: str | None, index: int) -> Matrix | None:
        parts = self.parts.get(maker or "", [])
        shuffled = {*self._names.steps(maker or "")} & (_ROW_STEPS - {"Concatenate"})
        return parts[index][-1] if index < len(parts) and not shuffled else None

    def _projections(self, parameter: str) -> Parts:
        names, use = self._names, self._seen.uses[parameter]
        shapes, steps = names.shapes(parameter), names.steps(parameter)
        module = parameter.removesuffix(".weight")
        transposed = use.transposed != self._is_turned(parameter)
        stems = [name.removesuffix(".weight") for name in shapes if name.endswith(".weight")]
        sizes = [shape[::-1] if transposed else shape for shape in shapes.values()]
        movable = steps == ["Transpose"] or ({*steps} <= _ROW_STEPS and not (steps and transposed))
        biases = names.sources(f"{module}.bias")
        if not movable or len(stems) < len(shapes) or biases not in ([], [f"{stem}.bias" for stem in stems]):
            return []
        partly_kept = any(sibling in self._structure.kept for sibling in names.siblings(parameter))
        if partly_kept or any(size[1:] != (use.columns,) for size in sizes):
            return []
        caveat = ROW_SCALES_ONLY if steps else CONV1D if transposed else ""
        caveat = "matrices that it transposes on loading" if steps == ["Transpose"] else caveat
        common = Matrix("", module, 0, use.columns, bias=f"{module}.bias" in names.state, transposed=transposed)
        common = replace(common, caveat=caveat, aliases=names.aliases(names.siblings(parameter)))
        if not steps:
            common = replace(common, sections=_sections(self._seen.sections[parameter], use.rows))
        return [tuple(replace(common, name=stem, rows=size[0]) for stem, size in zip(stems, sizes, strict=True))]

    def _experts(self, parameter: str) -> Parts:
        """They are always presented and written one by one."""
        names, use, (module, _, leaf) = self._names, self._seen.uses[parameter], parameter.rpartition(".")
        steps, block, listed = names.steps(parameter), self._block(parameter), names.lists_experts(parameter)
        if not listed and not {*steps} <= {"Transpose", "Concatenate", "Interleave"}:
            return []
        known = names.conversions.expert_leaves(block, parameter)
        leaves = known or (["gate_proj", "up_proj"] if leaf == _GATE_AND_UP else [leaf.replace("weight", "proj")])
        transposed = listed and use.transposed != ("Transpose" in steps)
        caveat = COMPRESSED_ONLY if names.conversions.unstacks_when_quantized(module) else ONLY_STACKED
        caveat = "" if known and not transposed else caveat
        common = Matrix("", "", use.rows // len(leaves), use.columns, "expert", transposed=transposed, caveat=caveat)
        return [
            tuple(replace(common, name=f"{block}.{index}.{end}", module=f"{module}.{index}.{end}") for end in leaves)
            for index in range(names.state[parameter].numel() // (use.rows * use.columns))
        ]

    def _block(self, parameter: str) -> str:
        """What precedes an expert's number."""
        if self._names.lists_experts(parameter):
            return re.sub(r"(.*)\.\d+\..*", r"\1", self._names.sources(parameter)[0])
        return self._names.on_disk(parameter.rpartition(".")[0])

    def _stacked(self, held: Stacked) -> list[Stacked]:
        """How this checkpoint stacks the experts, if it does."""
        sources = [] if self._names.lists_experts(held.name) else self._names.sources(held.name)
        transposed = held.transposed != self._is_turned(held.name)
        interleaved = held.interleaved != ("Interleave" in self._names.steps(held.name))
        share = len(held.members) // max(len(sources), 1)
        stacks = [
            Stacked(name.removesuffix(".weight"), held.members[index * share :][:share], transposed, interleaved)
            for index, name in enumerate(sources)
        ]
        as_in_memory = f"{self._block(held.name)}.{held.name.rpartition('.')[2]}"
        if len(stacks) == 1 and stacks[0].name != as_in_memory:  # its scales may still be named after that
            stacks.append(stacks[0]._replace(name=as_in_memory))
        return stacks

    def _is_turned(self, parameter: str) -> bool:
        """Whether transformers transposes it on loading. Some converters do so only where it does not fit."""
        names = self._names
        if "Transpose" not in (steps := names.steps(parameter)):
            return False
        fits = [*names.shapes(parameter).values()] == [names.state[parameter].shape]
        return not (fits and names.made_by[parameter].operations[steps.index("Transpose")].check_dims)


def _sections(cuts: set[range], rows: int) -> tuple[int, ...]:
    """The rows of each part, if the model cuts a product's outputs into parts that leave no gap and do not overlap."""
    parts = sorted(cuts, key=lambda part: part.start)
    if [part.start for part in parts] + [rows] != [0] + [part.stop for part in parts]:
        return ()
    return tuple(map(len, parts))


def _fused_name(members: tuple[Matrix, ...]) -> str:
    """As engines name theirs: q_proj, k_proj and v_proj make qkv_proj, and gate_proj and up_proj gate_up_proj."""
    if len(members) == 1:
        return members[0].name
    leaves = [matrix.name.rpartition(".")[2] for matrix in members]
    ending = "_proj" if all(leaf.endswith("_proj") for leaf in leaves) else ""
    stems = [leaf.removesuffix(ending) for leaf in leaves]
    return f"{members[0].name.rpartition('.')[0]}.{('_' if max(map(len, stems)) > 1 else '').join(stems)}{ending}"
