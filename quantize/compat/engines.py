"""What other engines would make of a checkpoint.

The rules come from reading the versions below. Only transformers was also run.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from fp8_format.checkpoint.dialects import COMPRESSED_TENSORS, FBGEMM, FP8_DIALECT, MODELOPT, QuantConfig
from fp8_format.checkpoint.validation import NO_KV_SCALES, Checkpoint
from fp8_format.errors import some
from fp8_format.models.architecture import text_config
from fp8_format.models.choice import why_not_native
from fp8_format.models.inventory import COMPRESSED_ONLY, ROW_SCALES_ONLY
from fp8_format.models.rope import shadowed_rope
from fp8_format.numerics.scheme import BLOCK, Scheme

from .quirks import FUSED, VLLM_NEVER_QUANTIZES, VLLM_QUANTIZES_UNLESS_LISTED, quirks_of, unread

ENGINES = {
    "vllm": "vLLM 0.35.0",
    "sglang": "SGLang 1.0.1",
    "tgi": "TGI db931fcf",
    "transformers": "transformers 5.27.1",
}
_ALL = " ".join(ENGINES)
_CONVERT = "run python -m quantize.convert"


class Finding(NamedTuple):
    engines: str  # keys of ENGINES, separated by spaces
    problem: str
    remedy: str = _CONVERT
    fatal: bool = True  # otherwise a condition, or a doubt
    covered: bool = True  # False: there are no rules for this model type, so finding nothing else means nothing


def _uncovered(model_type: str, engines: list[str]) -> Iterator[Finding]:
    if engines:
        problem = f"its loader for {model_type}, if it has one, was not read, so only general rules were applied"
        yield Finding(" ".join(engines), problem, "", fatal=False, covered=False)


def dialect_findings(
    quant: QuantConfig, schemes: set[Scheme], scale_names: set[str], model_type: str
) -> Iterator[Finding]:
    """What follows from the config and the tensors' suffixes alone, for a model of any family."""
    yield from _uncovered(model_type, unread(model_type))
    weights = {scheme.weights for scheme in schemes}
    if quant.where.endswith("compression_config"):
        yield Finding("transformers", "it does not read compression_config, so it drops the scales and outputs garbage")
    if quant.dialect == FP8_DIALECT:
        if "channel" in weights:
            yield Finding("vllm transformers", "the fp8 dialect has no per-channel form there")
            yield Finding("sglang", "per-channel scales in the fp8 dialect are unverified", fatal=False)
        if "tensor" in weights and "weight_scale_inv" in scale_names:
            engines = "tgi" if quirks_of(model_type).vllm_reads_scale_inv else "tgi vllm"
            yield Finding(engines, "it does not know per-tensor weight_scale_inv")
            yield Finding("sglang", "per-tensor weight_scale_inv is unverified", fatal=False)
            if "weight_block_size" not in quant.raw:
                yield Finding("transformers", "with no weight_block_size key it assumes 128 x 128 blocks")
        elif "tensor" in weights:
            yield Finding("transformers", "it drops weight_scale and outputs garbage, with no error")
        if "block" in weights and "weight_scale" in scale_names:
            yield Finding(_ALL, "it expects block scales to be named weight_scale_inv")
        elif "block" in weights:
            yield Finding("tgi", "block scales need a Hopper GPU, and layers that are not fused on disk", "", False)
    elif quant.dialect == COMPRESSED_TENSORS:
        yield from _compressed_findings(quant.raw)
        if scale_names - {"weight_scale"}:
            yield Finding(_ALL, "in this dialect it expects scales to be named weight_scale")
        if "block" in weights:
            yield Finding("tgi", "it reads no block scales in compressed-tensors")
            if quirk := quirks_of(model_type).with_compressed_blocks:
                yield Finding(*quirk)
    elif quant.dialect == FBGEMM:
        yield Finding("vllm", "fbgemm_fp8 is refused without --allow-deprecated-quantization")
        yield Finding("sglang tgi", "it cannot load fbgemm_fp8")
        yield Finding("transformers", "it needs fbgemm-gpu and an sm_90 GPU", fatal=False)
    elif quant.dialect == MODELOPT:
        yield Finding("transformers", "it ignores ModelOpt's scales and outputs garbage")
        yield Finding("tgi", "ModelOpt checkpoints are unverified", fatal=False)
        if weights != {"tensor"}:
            yield Finding("sglang", "it reads only per-tensor ModelOpt checkpoints")
    if any((scheme.weights, scheme.activations) == ("block", "static") for scheme in schemes):
        yield Finding("vllm sglang", "it refuses block weights with static activations")


def _compressed_findings(raw: dict[str, Any]) -> Iterator[Finding]:
    """Labels that our reader has no need of, but from which transformers decides whether to apply the scales."""
    if (status := raw.get("quantization_status")) != "compressed":
        engines = "transformers" if status == "frozen" else "tgi transformers"
        yield Finding(engines, f"quantization_status is {status!r}, not 'compressed', so it refuses or outputs NaN")
    if raw["quant_method"] != COMPRESSED_TENSORS:
        yield Finding("transformers", f"it does not know quant_method {raw['quant_method']!r}, and outputs garbage")
    if raw.get("format", "") is None:
        yield Finding("transformers", "it refuses a null format")
    for name, group in raw["config_groups"].items():
        if group.get("weights") and group.get("format") not in (None, "float-quantized", "naive-quantized"):
            yield Finding(
                "transformers",
                f"it takes the format {group['format']!r} of {name} at its word, and misreads the weights",
            )


def findings(checkpoint: Checkpoint) -> list[Finding]:
    quant = checkpoint.quant
    if quant is None:
        return []
    held = [checkpoint.stored[matrix.name] for matrix in checkpoint.inventory.projections]
    schemes = {stored.scheme for stored in held if stored.scheme}
    scales = [stored.scale for stored in held if stored.scale]
    scale_names = {"weight_scale_inv" if scale.name.endswith("_inv") else "weight_scale" for scale in scales}
    outer, inner = checkpoint.source.config["model_type"], checkpoint.inventory.model_type
    found = [*dialect_findings(quant, schemes, scale_names, outer)]
    found += _uncovered(inner, [engine for engine in unread(inner) if engine not in unread(outer)])
    rules = (_config_findings, _module_findings, _scale_findings, _block_findings, _model_findings, _layout_findings)
    return found + [finding for rule in rules for finding in rule(checkpoint, quant)]


def _layout_findings(checkpoint: Checkpoint, quant: QuantConfig) -> Iterator[Finding]:
    """Kinds of matrix that transformers has no FP8 form for."""
    schemes = ((matrix, checkpoint.stored[matrix.name].scheme) for matrix in checkpoint.inventory.projections)
    examples = {
        matrix.caveat: matrix
        for matrix, scheme in schemes
        if scheme and matrix.caveat
        if matrix.caveat != ROW_SCALES_ONLY or scheme.weights != "channel" or scheme.activations == "static"
    }
    if known_as := checkpoint.inventory.known_as:
        problem = f"without remote code it knows this model only as {known_as!r}"
        yield Finding("transformers", problem, "set model_type to that in config.json")
    if quant.dialect == COMPRESSED_TENSORS:
        examples.pop(COMPRESSED_ONLY, None)
        experts = (gemm.matrices[0] for gemm in checkpoint.inventory.gemms if gemm.routed)
        if any(checkpoint.stored[each.name].input_scale for each in experts if not each.caveat):
            yield Finding("transformers", "it reports experts' input scales as unexpected, and drops them", "", False)
        if quant.kv_cache and why_not_native(checkpoint.source.config):
            text = text_config(checkpoint.source.config)
            varies = bool(text.get("per_layer_config") or text.get("global_head_dim"))
            problem = "its FP8 KV cache fails " + ("where head sizes vary by layer" if varies else "for some models")
            yield Finding("transformers", problem, "quantize without --kv-cache", fatal=varies)
    for caveat, matrix in examples.items():
        remedy = "serve it with fp8kit" + ", or quantize with --ignore experts" * (matrix.kind == "expert")
        yield Finding("transformers", f"it cannot load FP8 for {caveat} ({matrix.name})", remedy)


def _config_findings(checkpoint: Checkpoint, quant: QuantConfig) -> Iterator[Finding]:
    inventory, stored = checkpoint.inventory, checkpoint.stored
    quirks = quirks_of(inventory.model_type)
    for disagreement, names in checkpoint.disagreements.items():
        if disagreement != NO_KV_SCALES:  # a missing KV scale means 1.0 everywhere
            yield Finding(
                "vllm sglang transformers", f"it trusts the config, which the tensors contradict at {some(names, 1)}"
            )
    if lost := shadowed_rope(text_config(checkpoint.source.config)):
        yield Finding("transformers", f"beside rope_scaling it drops {' and '.join(lost)} from rope_parameters")
    if quant.where.startswith("text_config"):
        unaware = _ALL if checkpoint.source.text_model else "sglang tgi transformers"
        yield Finding(
            unaware,
            "it looks for the quantization config at the top level, so the scales raise a KeyError or are dropped",
        )
    if routers := [router.name for router in inventory.routers if stored[router.name].scheme]:
        builders = ["sglang"] if quirks.vllm_quantizes_routers else ["vllm", "sglang"]
        if engines := " ".join(engine for engine in builders if engine not in unread(inventory.model_type)):
            yield Finding(engines, f"it builds routers unquantized: KeyError at {routers[0]}.weight_scale")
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
    if tensors and targets_all:
        if not stored[inventory.head.name].scheme:
            plain.append(inventory.head.name)
        if missed := [name for name in plain if not listed(inventory.module(name), True)]:
            yield Finding(
                "transformers", f"its name for {some(missed, 1)} is not in the ignore list, so it outputs NaN"
            )


def _module_findings(checkpoint: Checkpoint, quant: QuantConfig) -> Iterator[Finding]:
    """Modules that an engine builds otherwise than the config says: never quantized, or two as one."""
    inventory, stored = checkpoint.inventory, checkpoint.stored
    if names := [name for name in stored if name.endswith(VLLM_NEVER_QUANTIZES) and stored[name].scheme]:
        yield Finding("vllm", f"it builds {some(names, 1)} unquantized, and has no place for the scale")
    for engines, first, second in FUSED + quirks_of(inventory.model_type).fused:
        for name in (name for name in stored if name.endswith(first)):
            names = inventory.spellings(name)
            siblings = [spelling.removesuffix(first) + second for spelling in names]
            if bool(quant.scheme_for(names)) != bool(quant.scheme_for(siblings)):
                problem = f"it fuses {name} with {siblings[0]}, and the config quantizes only one"
                yield Finding(engines, problem, "ignore both or neither")
                break


def _scale_findings(checkpoint: Checkpoint, quant: QuantConfig) -> Iterator[Finding]:
    seen = set()
    for projection in checkpoint.inventory.projections:
        stored = checkpoint.stored[projection.name]
        if not (stored.scheme and stored.scale):
            continue
        kind, rank = stored.scheme.weights, len(stored.scale.shape)
        engines = ""
        if stored.sections:
            engines = _ALL
        elif kind != "tensor":
            wanted_rank = {"channel": 1, "block": 4}[kind] if quant.dialect == MODELOPT else 2
            engines = "" if rank == wanted_rank else "vllm transformers"
        elif quant.dialect == COMPRESSED_TENSORS and rank != 1:
            engines = "transformers"
        if engines and engines not in seen:
            seen.add(engines)
            yield Finding(engines, f"it refuses the shape {list(stored.scale.shape)} of {stored.scale.name}")


def _block_findings(checkpoint: Checkpoint, quant: QuantConfig) -> Iterator[Finding]:
    def blocked(name: str) -> bool:
        scheme = checkpoint.stored[name].scheme
        return scheme is not None and scheme.weights == "block"

    ragged: dict[str, str] = {}  # each engine's first obstacle
    for layer in checkpoint.inventory.layers:
        for group in layer.groups:
            for member in (member for member in group.members if blocked(member.name)):
                expert = member.kind == "expert"
                if member.rows % BLOCK and len(group.members) > 1:
                    ragged.setdefault("sglang", member.name)
                    if expert or member != group.members[-1]:
                        ragged.setdefault("vllm", member.name)
                sizes = (member.rows, member.columns) if quant.dialect == FP8_DIALECT else (member.columns,)
                grouped = quant.dialect == FP8_DIALECT or quant.default_scheme.activation_group
                if grouped and any(size % BLOCK and size > BLOCK for size in sizes):
                    ragged.setdefault("transformers", member.name)
                if expert and quant.dialect == COMPRESSED_TENSORS:
                    ragged.setdefault("experts", member.name)
    if ragged.pop("experts", None):
        yield Finding("transformers", "it fails on experts with block scales in compressed-tensors")
    for engine, name in ragged.items():
        yield Finding(engine, f"it cannot use the partial blocks of {name}", f"use the dynamic recipe, or {_CONVERT}")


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
    if quirks.always:
        yield Finding(*quirks.always)
    if any(stored.scheme and f"{name}.weight" not in checkpoint.whole for name, stored in experts.items()):
        tensor = next(iter(experts.values())).weight.name
        if unable := [engines for part, engines in quirks.unmapped_stacks.items() if part in tensor]:
            yield Finding(unable[0], "it cannot map the scales of stacked experts")
        else:
            yield Finding("vllm sglang", "the scales of stacked experts are unverified", fatal=False)
    if schemes and quirks.with_fp8_experts:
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
            yield Finding("vllm sglang", "its experts take only per-tensor static, per-channel dynamic or block scales")
        if any(activations == "none" for _, activations in schemes):
            yield Finding("vllm", "it refuses weight-only FP8 experts", "use the dynamic recipe")
            yield Finding("sglang", "weight-only experts are unverified", "use the dynamic recipe", False)
