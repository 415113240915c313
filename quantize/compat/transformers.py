"""What transformers would make of a checkpoint, beyond the dialect rules that it shares with other engines."""

import re
from collections.abc import Iterator

from fp8_format.checkpoint.dialects import COMPRESSED_TENSORS, FP8_DIALECT, QuantConfig
from fp8_format.checkpoint.in_transformers import lacks_form, miscuts_blocks
from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.errors import some
from fp8_format.models.config import shadowed_rope, text_config
from fp8_format.models.inventory import CONV1D, Matrix
from fp8_format.numerics.scheme import BLOCK, Scheme

from .finding import FROM_THE_ORIGINAL, Finding, not_run
from .quirks import KV_CACHE_WORKS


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
    blocked = [(matrix, scheme) for matrix, scheme in _in_fp8(checkpoint) if scheme.weights == "block"]
    if quant.dialect == COMPRESSED_TENSORS and any(matrix.kind == "expert" for matrix, _ in blocked):
        yield Finding("transformers", "it fails on experts with block scales in compressed-tensors")
    if quant.dialect != FP8_DIALECT and not quant.default_scheme.activation_group:
        return
    ragged = []
    for matrix, scheme in blocked:
        sizes = (matrix.rows, matrix.columns) if quant.dialect == FP8_DIALECT else (matrix.columns,)
        if any(size % BLOCK and size > BLOCK for size in sizes):
            ragged.append((matrix, scheme))
    if ragged:
        where = "on a CPU, or a GPU without FP8, " if quant.dialect == FP8_DIALECT else ""
        problem = f"{where}it cannot use the partial blocks of {ragged[0][0].name}"
        silent = all(miscuts_blocks(matrix, scheme, quant.dialect) for matrix, scheme in ragged)
        yield Finding("transformers", problem, FROM_THE_ORIGINAL, silent=silent)


def _layout_findings(checkpoint: Checkpoint, quant: QuantConfig) -> Iterator[Finding]:
    """Kinds of matrix that transformers has no FP8 form for."""
    if known_as := checkpoint.inventory.known_as:
        problem = f"without remote code it knows this model only as {known_as!r}"
        yield Finding("transformers", problem, "set model_type to that in config.json")
    elif not _is_known(checkpoint):
        yield not_run("transformers", checkpoint.source.config["model_type"])
    if quant.dialect == COMPRESSED_TENSORS:
        experts = (gemm.matrices[0] for gemm in checkpoint.inventory.gemms if gemm.routed)
        if any(checkpoint.stored[expert.name].input_scale for expert in experts if not expert.caveat):
            yield Finding("transformers", "it reports experts' input scales as unexpected, and drops them", "", False)
        if quant.kv_cache and checkpoint.inventory.model_type not in KV_CACHE_WORKS:
            text = text_config(checkpoint.source.config)
            varies = bool(text.get("per_layer_config") or text.get("global_head_dim"))
            problem = "its FP8 KV cache fails " + ("where head sizes vary by layer" if varies else "for some models")
            yield Finding("transformers", problem, "quantize without --kv-cache", fatal=varies)
    examples = {
        matrix.caveat: matrix
        for matrix, scheme in _in_fp8(checkpoint)
        if lacks_form(matrix, scheme, quant.dialect, bool(quant.raw.get("dequantize")))
    }
    for caveat, matrix in examples.items():
        remedy = "serve it with fp8kit"
        if matrix.kind == "expert":
            remedy += ", or quantize with --ignore experts"
        elif caveat == CONV1D:
            remedy += ", or quantize with the dynamic recipe"
        yield Finding("transformers", f"it cannot load FP8 for {caveat} ({matrix.name})", remedy, silent=True)


def _is_known(checkpoint: Checkpoint) -> bool:
    """A wrapper may need remote code although its language model does not, as Ultravox does."""
    outer = checkpoint.source.config["model_type"]
    if outer == checkpoint.inventory.model_type:
        return True
    from transformers import CONFIG_MAPPING  # takes seconds

    return outer in CONFIG_MAPPING


def _in_fp8(checkpoint: Checkpoint) -> Iterator[tuple[Matrix, Scheme]]:
    for matrix in checkpoint.inventory.projections:
        if scheme := checkpoint.stored[matrix.name].scheme:
            yield matrix, scheme
