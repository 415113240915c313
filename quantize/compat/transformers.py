"""What transformers would make of a checkpoint, beyond the dialect rules that it shares with other engines."""

import re
from collections.abc import Iterator

from fp8_format.checkpoint.dialects import COMPRESSED_TENSORS, FP8_DIALECT, QuantConfig
from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.errors import some
from fp8_format.models.architecture import text_config
from fp8_format.models.choice import why_not_native
from fp8_format.models.inventory import COMPRESSED_ONLY, ROW_SCALES_ONLY
from fp8_format.models.rope import shadowed_rope
from fp8_format.numerics.scheme import BLOCK

from .finding import CONVERT, Finding


def findings(checkpoint: Checkpoint, quant: QuantConfig) -> Iterator[Finding]:
    yield from _config_findings(checkpoint, quant)
    yield from _block_findings(checkpoint, quant)
    yield from _layout_findings(checkpoint, quant)


def _config_findings(checkpoint: Checkpoint, quant: QuantConfig) -> Iterator[Finding]:
    inventory, stored = checkpoint.inventory, checkpoint.stored
    if lost := shadowed_rope(text_config(checkpoint.source.config)):
        problem = f"beside rope_scaling it drops {' and '.join(lost)} from rope_parameters"
        yield Finding("transformers", problem, silent=True)

    def listed(name: str) -> bool:
        return any(entry == name or (entry.startswith("re:") and re.match(entry[3:], name)) for entry in quant.ignore)

    # Only modules that rely on the list: one that no group targets is left alone anyway.
    if quant.dialect == COMPRESSED_TENSORS and any("Linear" in targets for targets, _ in quant.rules):
        plain = [matrix.name for matrix in (*inventory.projections, inventory.head) if not stored[matrix.name].scheme]
        if missed := [name for name in plain if not listed(inventory.module(name))]:
            problem = f"its name for {some(missed, 1)} is not in the ignore list, so it outputs NaN"
            yield Finding("transformers", problem, silent=True)


def _block_findings(checkpoint: Checkpoint, quant: QuantConfig) -> Iterator[Finding]:
    schemes = ((matrix, checkpoint.stored[matrix.name].scheme) for matrix in checkpoint.inventory.projections)
    blocked = [matrix for matrix, scheme in schemes if scheme and scheme.weights == "block"]
    if quant.dialect == COMPRESSED_TENSORS and any(matrix.kind == "expert" for matrix in blocked):
        yield Finding("transformers", "it fails on experts with block scales in compressed-tensors")
    if quant.dialect != FP8_DIALECT and not quant.default_scheme.activation_group:
        return
    for matrix in blocked:
        sizes = (matrix.rows, matrix.columns) if quant.dialect == FP8_DIALECT else (matrix.columns,)
        if any(size % BLOCK and size > BLOCK for size in sizes):
            remedy = f"use the dynamic recipe, or {CONVERT}"
            yield Finding("transformers", f"it cannot use the partial blocks of {matrix.name}", remedy)
            return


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
