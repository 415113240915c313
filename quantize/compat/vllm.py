"""What vLLM would make of a checkpoint, beyond the dialect rules that it shares with other engines."""

import re
from collections.abc import Iterator

from fp8_format.checkpoint.dialects import COMPRESSED_TENSORS, FP8_DIALECT, MODELOPT, QuantConfig
from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.errors import some
from fp8_format.numerics.scheme import BLOCK, Scheme

from .finding import CONVERT, Finding, not_run
from .quirks import FUSED, VLLM_NEVER_QUANTIZES, VLLM_QUANTIZES_UNLESS_LISTED, quirks_of, unread


def type_findings(
    quant: QuantConfig, schemes: set[Scheme], scale_names: set[str], model_type: str
) -> Iterator[Finding]:
    """What follows from the outer model type, the config and the tensors' suffixes, with no inventory."""
    quirks, weights = quirks_of(model_type), {scheme.weights for scheme in schemes}
    if "vllm" in unread(model_type):
        yield not_run("vllm", model_type)
    per_tensor_inv = quant.dialect == FP8_DIALECT and "tensor" in weights and "weight_scale_inv" in scale_names
    if per_tensor_inv and not quirks.vllm_reads_scale_inv:
        yield Finding("vllm", "it does not know per-tensor weight_scale_inv")
    if quant.dialect == COMPRESSED_TENSORS and "block" in weights and quirks.with_compressed_blocks:
        yield Finding(*quirks.with_compressed_blocks)


def findings(checkpoint: Checkpoint, quant: QuantConfig, tensor_parallel_size: int) -> Iterator[Finding]:
    outer, inner = checkpoint.source.config["model_type"], checkpoint.inventory.model_type
    if "vllm" in unread(inner) and "vllm" not in unread(outer):
        yield not_run("vllm", inner)
    yield from _config_findings(checkpoint, quant)
    yield from _module_findings(checkpoint, quant)
    yield from _block_findings(checkpoint)
    yield from _model_findings(checkpoint, quant)


def _config_findings(checkpoint: Checkpoint, quant: QuantConfig) -> Iterator[Finding]:
    inventory, stored = checkpoint.inventory, checkpoint.stored
    quirks = quirks_of(inventory.model_type)
    routers = [router.name for router in inventory.routers if stored[router.name].scheme]
    if routers and not quirks.vllm_quantizes_routers and "vllm" not in unread(inventory.model_type):
        yield Finding("vllm", f"it builds routers unquantized: KeyError at {routers[0]}.weight_scale")
    if stored[inventory.embedding.name].scheme or (
        stored[inventory.head.name].scheme and quant.dialect not in (COMPRESSED_TENSORS, MODELOPT)
    ):
        yield Finding("vllm", "it cannot load an FP8 embedding or output head")

    def listed(name: str, expressions: bool) -> bool:
        if not expressions and (experts := re.match(r".*\.experts(?=\.\d+\.)", name)):
            return any(experts[0] in entry for entry in quant.ignore)  # one entry exempts all of a layer's
        return any(
            entry == name or (expressions and entry.startswith("re:") and re.match(entry[3:], name))
            for entry in quant.ignore
        )

    # Only modules that rely on the list: one that no group targets is left alone anyway.
    targets_all = any("Linear" in targets for targets, _ in quant.rules)
    plain = [matrix.name for matrix in inventory.projections if targets_all and not stored[matrix.name].scheme]
    if quirks.vllm_quantizes_routers and targets_all:
        plain += [router.name for router in inventory.routers if router.name not in routers]
    tensors = quant.dialect == COMPRESSED_TENSORS
    small = [name for name in stored if name.endswith(VLLM_QUANTIZES_UNLESS_LISTED) and not stored[name].scheme]
    asked = [inventory.spellings(name) for name in dict.fromkeys(plain + small) if targets_all]
    if quirks.vllm_asks_for:
        asked += [[re.sub(*quirks.vllm_asks_for, name) for name in names] for names in asked]
    missed = [*dict.fromkeys(names[0] for names in asked if not any(listed(name, tensors) for name in names))]
    if missed and quant.dialect != MODELOPT:
        yield Finding("vllm", f"it wants full names in the ignore list, and would run {some(missed, 1)} as FP8")


def _module_findings(checkpoint: Checkpoint, quant: QuantConfig) -> Iterator[Finding]:
    """Modules that it builds otherwise than the config says: never quantized, or two as one."""
    inventory, stored = checkpoint.inventory, checkpoint.stored
    if names := [name for name in stored if name.endswith(VLLM_NEVER_QUANTIZES) and stored[name].scheme]:
        yield Finding("vllm", f"it builds {some(names, 1)} unquantized, and has no place for the scale")
    for engines, first, second in FUSED + quirks_of(inventory.model_type).fused:
        for name in (name for name in stored if name.endswith(first) and "vllm" in engines):
            names = inventory.spellings(name)
            siblings = [spelling.removesuffix(first) + second for spelling in names]
            if bool(quant.scheme_for(names)) != bool(quant.scheme_for(siblings)):
                problem = f"it fuses {name} with {siblings[0]}, and the config quantizes only one"
                yield Finding("vllm", problem, "ignore both or neither")
                break


def _block_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    groups = (group for layer in checkpoint.inventory.layers for group in layer.groups if len(group.members) > 1)
    for group in groups:
        for member in group.members:
            scheme = checkpoint.stored[member.name].scheme
            ragged = scheme and scheme.weights == "block" and member.rows % BLOCK
            if ragged and (member.kind == "expert" or member != group.members[-1]):
                remedy = f"use the dynamic recipe, or {CONVERT}"
                yield Finding("vllm", f"it cannot use the partial blocks of {member.name}", remedy)
                return


def _model_findings(checkpoint: Checkpoint, quant: QuantConfig) -> Iterator[Finding]:
    quirks = quirks_of(checkpoint.inventory.model_type)
    routed = [[gemm for gemm in layer.gemms if gemm.routed] for layer in checkpoint.inventory.layers]
    # One group speaks for its layer's experts.
    experts = {
        member.name: checkpoint.stored[member.name]
        for gemms in routed
        if gemms
        for member in gemms[0].groups[0].members
    }
    schemes = {(stored.scheme.weights, stored.scheme.activations) for stored in experts.values() if stored.scheme}
    if any(stored.scheme and f"{name}.weight" not in checkpoint.whole for name, stored in experts.items()):
        tensor = next(iter(experts.values())).weight.name
        if any(part in tensor and "vllm" in engines for part, engines in quirks.unmapped_stacks.items()):
            yield Finding("vllm", "it cannot map the scales of stacked experts")
        elif not quirks.unmapped_stacks:
            yield Finding("vllm", "the scales of stacked experts are unverified", fatal=False)
    if schemes and quirks.with_fp8_experts and quirks.with_fp8_experts[0] == "vllm":
        yield Finding(*quirks.with_fp8_experts)
    if (endings := quirks.vllm_expert_names) and (odd := [name for name in experts if not name.endswith(endings)]):
        yield Finding("vllm", f"it wants experts' names to end in {', '.join(endings)}, unlike {odd[0]}", "")
    if schemes and quant.dialect == FP8_DIALECT and quirks.vllm_expert_config:
        key, value = quirks.vllm_expert_config
        if checkpoint.source.config.get(key) != value:
            yield Finding("vllm", "it takes the experts for another format", f"set {key} to {value!r} in config.json")
    if checkpoint.kv_scales and quirks.vllm_drops_kv_scales:
        yield Finding("vllm", "it drops the KV scales of latent attention, and uses 1.0", "", False)
    if quant.dialect == COMPRESSED_TENSORS:
        if schemes & {("channel", "static"), ("tensor", "dynamic")}:
            yield Finding("vllm", "its experts take only per-tensor static, per-channel dynamic or block scales")
        if any(activations == "none" for _, activations in schemes):
            yield Finding("vllm", "it refuses weight-only FP8 experts", "use the dynamic recipe")
