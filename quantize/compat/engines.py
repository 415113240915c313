"""What other engines would make of a checkpoint: the rules of each dialect, which hold for any model.

Rules for particular models exist only for the engines that were run, vLLM and transformers, in files of their own.
"""

from collections.abc import Iterator
from typing import Any

from fp8_format.checkpoint.dialects import COMPRESSED_TENSORS, FBGEMM, FP8_DIALECT, MODELOPT, QuantConfig
from fp8_format.checkpoint.in_transformers import STOP_KEYS, is_stopped
from fp8_format.checkpoint.validation import NO_KV_SCALES, Checkpoint
from fp8_format.errors import some
from fp8_format.numerics.scheme import BLOCK, Scheme

from . import transformers, vllm
from .finding import ALL, CONVERT, FROM_THE_ORIGINAL, Finding, not_run


def findings(checkpoint: Checkpoint, tensor_parallel_size: int = 1) -> list[Finding]:
    quant = checkpoint.quant
    if quant is None:
        return []
    held = [checkpoint.stored[matrix.name] for matrix in checkpoint.inventory.projections]
    schemes = {stored.scheme for stored in held if stored.scheme}
    scales = [stored.scale for stored in held if stored.scale]
    scale_names = {"weight_scale_inv" if scale.name.endswith("_inv") else "weight_scale" for scale in scales}
    found = [
        *dialect_findings(quant, schemes, scale_names, checkpoint.source.config["model_type"]),
        *_config_findings(checkpoint, quant),
        *_scale_findings(checkpoint, quant),
        *_expert_findings(checkpoint, quant),
        *vllm.findings(checkpoint, quant, tensor_parallel_size),
        *transformers.findings(checkpoint, quant),
    ]
    if is_stopped(quant.raw):
        found = _with_stop(found, quant)
    if any(scheme.weights == "block" for scheme in schemes) and not blocks_are_portable(checkpoint):
        found = [_without_converting(finding) for finding in found]
    return found


def blocks_are_portable(checkpoint: Checkpoint) -> bool:
    """Whether every FP8 projection is in whole blocks of the usual size. Converting rounds any others again."""
    schemes = ((matrix, checkpoint.stored[matrix.name].scheme) for matrix in checkpoint.inventory.projections)
    return all(
        (scheme.weights, scheme.block) == ("block", (BLOCK, BLOCK))
        and matrix.rows % BLOCK == matrix.columns % BLOCK == 0
        for matrix, scheme in schemes
        if scheme
    )


def _without_converting(finding: Finding) -> Finding:
    """A maker's own FP8 weights may be the only ones there are, and a second rounding doubles their error."""
    if CONVERT not in finding.remedy:
        return finding
    return finding._replace(remedy=FROM_THE_ORIGINAL if finding.fatal else "")


def _with_stop(found: list[Finding], quant: QuantConfig) -> list[Finding]:
    """The config holds the value that we write to keep transformers from loading it."""
    found = [finding._replace(silent=False) if finding.engines == "transformers" else finding for finding in found]
    engines = "tgi transformers" if quant.dialect == COMPRESSED_TENSORS else "transformers"  # they share a parser
    problem = f"{STOP_KEYS.get(quant.dialect)} in config.json makes it stop, since transformers would give wrong values"
    return [*found, Finding(engines, problem, "")]


def dialect_findings(
    quant: QuantConfig, schemes: set[Scheme], scale_names: set[str], model_type: str
) -> Iterator[Finding]:
    """What follows from the config and the tensors' suffixes alone, for a model of any family."""
    yield from vllm.type_findings(quant, schemes, scale_names, model_type)
    yield not_run("sglang tgi", model_type)
    weights = {scheme.weights for scheme in schemes}
    if quant.where.endswith("compression_config"):
        yield Finding(
            "transformers",
            "it does not read compression_config, so it drops the scales and outputs garbage",
            silent=True,
        )
    if quant.dialect == FP8_DIALECT:
        if "channel" in weights:
            yield Finding("vllm transformers", "the fp8 dialect has no per-channel form there")
            yield Finding("sglang", "per-channel scales in the fp8 dialect are unverified", fatal=False)
        if "tensor" in weights and "weight_scale_inv" in scale_names:
            yield Finding("tgi", "it does not know per-tensor weight_scale_inv")
            yield Finding("sglang", "per-tensor weight_scale_inv is unverified", fatal=False)
            if "weight_block_size" not in quant.raw:
                yield Finding("transformers", "with no weight_block_size key it assumes 128 x 128 blocks")
        elif "tensor" in weights:
            yield Finding("transformers", "it drops weight_scale and outputs garbage", silent=True)
        if "block" in weights and "weight_scale" in scale_names:
            yield Finding(ALL, "it expects block scales to be named weight_scale_inv")
        elif "block" in weights:
            yield Finding("tgi", "block scales need a Hopper GPU, and layers that are not fused on disk", "", False)
    elif quant.dialect == COMPRESSED_TENSORS:
        yield from _compressed_findings(quant.raw)
        if scale_names - {"weight_scale"}:
            yield Finding(ALL, "in this dialect it expects scales to be named weight_scale")
        if "block" in weights:
            yield Finding("tgi", "it reads no block scales in compressed-tensors")
    elif quant.dialect == FBGEMM:
        yield Finding("vllm", "fbgemm_fp8 is refused without --allow-deprecated-quantization")
        yield Finding("sglang tgi", "it cannot load fbgemm_fp8")
        yield Finding("transformers", "it needs fbgemm-gpu and an sm_90 GPU", fatal=False)
    elif quant.dialect == MODELOPT:
        yield Finding("transformers", "it ignores ModelOpt's scales and outputs garbage", silent=True)
        yield Finding("tgi", "ModelOpt checkpoints are unverified", fatal=False)
        if weights != {"tensor"}:
            yield Finding("sglang", "it reads only per-tensor ModelOpt checkpoints")
    if any((scheme.weights, scheme.activations) == ("block", "static") for scheme in schemes):
        yield Finding("vllm sglang", "it refuses block weights with static activations")


def _compressed_findings(raw: dict[str, Any]) -> Iterator[Finding]:
    """Labels that our reader has no need of, but from which transformers decides whether to apply the scales."""
    if (status := raw.get("quantization_status")) != "compressed":
        engines = "transformers" if status == "frozen" else "tgi transformers"
        yield Finding(
            engines, f"quantization_status is {status!r}, not 'compressed', so it refuses or outputs NaN", silent=True
        )
    if raw["quant_method"] != COMPRESSED_TENSORS:
        yield Finding(
            "transformers", f"it does not know quant_method {raw['quant_method']!r}, and outputs garbage", silent=True
        )
    if raw.get("format", "") is None:
        yield Finding("transformers", "it refuses a null format")
    for name, group in raw["config_groups"].items():
        if group.get("weights") and group.get("format") not in (None, "float-quantized", "naive-quantized"):
            yield Finding(
                "transformers",
                f"it takes the format {group['format']!r} of {name} at its word, and misreads the weights",
                silent=True,
            )


def _config_findings(checkpoint: Checkpoint, quant: QuantConfig) -> Iterator[Finding]:
    for disagreement, names in checkpoint.disagreements.items():
        if disagreement != NO_KV_SCALES:  # a missing KV scale means 1.0 everywhere
            yield Finding(
                "vllm sglang transformers",
                f"it trusts the config, which the tensors contradict at {some(names, 1)}",
                silent=True,
            )
    if quant.where.startswith("text_config"):
        unaware = ALL if len(checkpoint.source.parts) > 1 else "sglang tgi transformers"
        yield Finding(
            unaware,
            "it looks for the quantization config at the top level, so the scales raise a KeyError or are dropped",
            silent=True,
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
            engines = ALL
        elif kind != "tensor":
            wanted_rank = {"channel": 1, "block": 4}[kind] if quant.dialect == MODELOPT else 2
            engines = "" if rank == wanted_rank else "vllm transformers"
        elif quant.dialect == COMPRESSED_TENSORS and rank != 1:
            engines = "transformers"
        if engines and engines not in seen:
            seen.add(engines)
            yield Finding(engines, f"it refuses the shape {list(stored.scale.shape)} of {stored.scale.name}")


def _expert_findings(checkpoint: Checkpoint, quant: QuantConfig) -> Iterator[Finding]:
    if quant.dialect != COMPRESSED_TENSORS:
        return
    held = (checkpoint.stored[gemm.matrices[0].name] for gemm in checkpoint.inventory.gemms if gemm.routed)
    schemes = {(stored.scheme.weights, stored.scheme.activations) for stored in held if stored.scheme}
    if schemes & {("channel", "static"), ("tensor", "dynamic")}:
        yield Finding("sglang", "its experts take only per-tensor static, per-channel dynamic or block scales")
    if any(activations == "none" for _, activations in schemes):
        yield Finding("sglang", "weight-only experts are unverified", "use the dynamic recipe", False)
