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
from fp8_format.models.rope import shadowed_rope
from fp8_format.numerics.scheme import BLOCK, Scheme

from .quirks import quirks_of

ENGINES = {
    "vllm": "vLLM 0.33.0",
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
    fatal: bool = True  # otherwise a condition, or something not known


def dialect_findings(
    quant: QuantConfig, schemes: set[Scheme], scale_names: set[str], model_type: str
) -> Iterator[Finding]:
    """What follows from the config and the tensors' suffixes alone, for a model of any family."""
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
    found = [*dialect_findings(quant, schemes, scale_names, checkpoint.source.config["model_type"])]
    for rules in (_config_findings, _scale_findings, _block_findings, _model_findings):
        found += rules(checkpoint, quant)
    return found


def _config_findings(checkpoint: Checkpoint, quant: QuantConfig) -> Iterator[Finding]:
    inventory, stored = checkpoint.inventory, checkpoint.stored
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
        yield Finding("vllm sglang", f"it builds routers unquantized: KeyError at {routers[0]}.weight_scale")
    if stored[inventory.embedding.name].scheme or (
        stored[inventory.head.name].scheme and quant.dialect != COMPRESSED_TENSORS
    ):
        yield Finding("vllm", "it cannot load an FP8 embedding or output head")

    def listed(name: str, expressions: bool) -> bool:
        return any(
            entry == name or (expressions and entry.startswith("re:") and re.match(entry[3:], name))
            for entry in quant.ignore
        )

    # Only modules that rely on the list: one that no group targets is left alone anyway.
    targets_all = any("Linear" in targets for targets, _ in quant.rules)
    plain = [matrix.name for matrix in inventory.projections if targets_all and not stored[matrix.name].scheme]
    if quirks_of(inventory.model_type).vllm_quantizes_routers and targets_all:
        plain += [router.name for router in inventory.routers if router.name not in routers]
    tensors = quant.dialect == COMPRESSED_TENSORS
    missed = [name for name in plain if not any(listed(spelling, tensors) for spelling in inventory.spellings(name))]
    if missed and quant.dialect != MODELOPT:
        yield Finding("vllm", f"it wants full names in the ignore list, and would run {some(missed, 1)} as FP8")
    if tensors and targets_all:
        if not stored[inventory.head.name].scheme:
            plain.append(inventory.head.name)
        if missed := [name for name in plain if not listed(inventory.module(name), True)]:
            yield Finding(
                "transformers", f"its name for {some(missed, 1)} is not in the ignore list, so it outputs NaN"
            )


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
    if schemes and quirks.with_fp8_experts:
        yield Finding(*quirks.with_fp8_experts)
    if quant.dialect == COMPRESSED_TENSORS:
        if schemes & {("channel", "static"), ("tensor", "dynamic")}:
            yield Finding("vllm sglang", "its experts take only per-tensor static, per-channel dynamic or block scales")
        if any(activations == "none" for _, activations in schemes):
            yield Finding("vllm sglang", "weight-only experts are unverified", "use the dynamic recipe", False)
