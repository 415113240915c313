"""Rewrite any FP8 checkpoint in a portable form, keeping its FP8 bytes wherever it can."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from fp8_format.checkpoint.dialects import COMPRESSED_TENSORS, FP8_DIALECT, choose_dialect
from fp8_format.checkpoint.plan import Plan
from fp8_format.checkpoint.reader import read_finite, read_kv_scales, read_matrix, row_scales
from fp8_format.checkpoint.validation import Checkpoint, open_checkpoint
from fp8_format.errors import Fp8KitError, some
from fp8_format.files.source import CARD
from fp8_format.models.inventory import CONV1D, UNLOADED, Matrix
from fp8_format.numerics import cast
from fp8_format.numerics.scheme import BLOCK, Scheme
from fp8_format.process.command import Parser

from ..algorithms.scale_search import channel_scales
from ..compat.engines import blocks_are_portable, findings
from ..compat.finding import ENGINES
from ..compat.quirks import respellings
from ..compat.vllm_blocks import dialect_for_blocks
from ..output.staging import resolve_destination
from ..output.writer import Writer, write_checkpoint
from ..report.card import converted_card
from ..report.summary import describe_verdicts, size, table


def portable_plan(checkpoint: Checkpoint) -> tuple[Plan, list[str]]:
    """One scheme for the whole model that engines accept, and notes on whatever that changes."""
    inventory, stored = checkpoint.inventory, checkpoint.stored
    fp8: list[Matrix] = []
    ignored: set[str] = set()
    for unit in inventory.units.values():
        if all(stored[matrix.name].scheme for matrix in unit):
            fp8 += unit
        else:
            ignored |= {matrix.name for matrix in unit}
    schemes = {scheme for matrix in fp8 if (scheme := stored[matrix.name].scheme)}
    if not schemes:
        raise Fp8KitError(f"{checkpoint.source.name} is not an FP8 checkpoint: python -m quantize makes one")
    rounding = {scheme for scheme in schemes if scheme.activations != "none"}
    spared = {matrix.name for matrix in fp8 if rounding and stored[matrix.name].scheme not in rounding}
    schemes = {
        replace(scheme, activations=min(other.activations for other in rounding))
        if rounding and scheme not in rounding
        else scheme
        for scheme in schemes
    }
    scheme = _portable_scheme(checkpoint, fp8, schemes)
    dialect = choose_dialect(scheme, COMPRESSED_TENSORS if spared else None)
    if dialect == FP8_DIALECT:
        dialect = dialect_for_blocks(checkpoint, lambda matrix: matrix.name not in ignored)
    kv_cache = 0 < len(checkpoint.kv_scales) == len(inventory.attentions)
    plan = Plan(
        checkpoint,
        scheme,
        dialect,
        frozenset(ignored),
        kv_cache,
        respellings(inventory.model_type),
        frozenset(spared),
        carried=_carried(checkpoint, {stored[matrix.name].scheme for matrix in fp8}),
    )
    return plan, list(_changes(plan))


def _carried(checkpoint: Checkpoint, schemes: set[Scheme | None]) -> tuple[Matrix, ...]:
    """The FP8 matrices of extra layers, such as multi-token prediction, that are quantized as the projections are."""
    layers = tuple(f"{layer.name}." for layer in checkpoint.inventory.layers)
    extra = (matrix for matrix in checkpoint.inventory.others if matrix.reason == UNLOADED)
    held = ((matrix, checkpoint.stored[matrix.name]) for matrix in extra if not matrix.name.startswith(layers))
    return tuple(
        matrix
        for matrix, stored in held
        if stored.scheme and stored.scheme in schemes
        if stored.input_scale or stored.scheme.activations != "static"
    )


def _portable_scheme(checkpoint: Checkpoint, fp8: list[Matrix], schemes: set[Scheme]) -> Scheme:
    modes = {scheme.activations for scheme in schemes}
    activations = modes.pop() if len(modes) == 1 else "dynamic"
    if blocks_are_portable(checkpoint):
        return Scheme("block", "none") if activations == "none" else Scheme("block", "dynamic", activation_group=BLOCK)
    per_tensor = all(scheme.weights == "tensor" for scheme in schemes)
    one_scale_each = per_tensor and not any(checkpoint.stored[matrix.name].sections for matrix in fp8)
    if one_scale_each and any(matrix.caveat == CONV1D for matrix in fp8):  # the one form that transformers loads
        return Scheme("tensor", activations)
    # Per-channel scales hold per-tensor ones exactly, with no second rounding when engines fuse.
    if activations != "static":
        return Scheme("channel", activations)
    if any(matrix.kind == "expert" for matrix in fp8):  # static experts have no per-channel form
        return Scheme("tensor", "static") if one_scale_each else Scheme("channel", "dynamic")
    return Scheme("tensor" if one_scale_each and _groups_share_scales(checkpoint) else "channel", "static")


def _groups_share_scales(checkpoint: Checkpoint) -> bool:
    for layer in checkpoint.inventory.layers:
        for group in layer.groups:
            scales = [checkpoint.stored[member.name].scale for member in group.members]
            if len({float(scale.scales()[0]) for scale in scales if scale}) > 1:
                return False
    return True


def _changes(plan: Plan) -> Iterator[str]:
    """Each gives other values than the source does."""
    checkpoint, after = plan.checkpoint, plan.scheme
    before = {matrix.name: scheme for matrix in plan.quantized if (scheme := checkpoint.stored[matrix.name].scheme)}
    if any(scheme.activations != after.activations for name, scheme in before.items() if name not in plan.spared):
        yield "activations are now dynamic: engines do not take them as they were"
    if after.weights != "block" and any(scheme.weights == "block" for scheme in before.values()):
        yield "these blocks are not portable, so the weights were rounded again per channel"
    if any(scheme.activation_limit != after.activation_limit for scheme in before.values()):
        yield "fbgemm's bound on activations has no portable form, and is gone"
    if plan.kv_cache and not (checkpoint.quant and checkpoint.quant.kv_cache):
        yield "the KV scales now turn the FP8 cache on"
    if checkpoint.kv_scales and not plan.kv_cache:
        yield "only some layers had KV scales, so they are gone"
    if plan.dequantized:
        yield f"dequantized {some([matrix.name for matrix in plan.dequantized])}"


def convert(plan: Plan, out: Path, overwrite: bool) -> None:
    checkpoint = plan.checkpoint
    key = hashlib.sha256(checkpoint.source.name.encode()).hexdigest()[:16]
    with write_checkpoint(plan, out, overwrite, key) as writer:
        writer.manifest["converted_from"] = checkpoint.quant and checkpoint.quant.dialect
        for projection in plan.quantized:
            _convert_projection(writer, projection)
        sharing_an_input = [gemm.matrices for gemm in plan.inventory.gemms if plan.quantizes(gemm)]
        for matrices in sharing_an_input + [(matrix,) for matrix in plan.carried]:
            if plan.has_input_scale(matrices[0]):
                scales = [checkpoint.stored[matrix.name].input_scale for matrix in matrices]
                writer.write_input_scale(matrices, torch.tensor(max(scale.scales()[0] for scale in scales if scale)))
        if plan.kv_cache:
            for attention in checkpoint.kv_scales:
                writer.write_kv_scales(attention, *torch.tensor(read_kv_scales(checkpoint, attention)))
        if card := checkpoint.source.find(CARD):
            writer.card = converted_card(card.read_bytes(), plan, writer.finish(), same_values=not any(_changes(plan)))


def _convert_projection(writer: Writer, projection: Matrix) -> None:
    checkpoint, scheme = writer.plan.checkpoint, writer.plan.scheme
    stored = checkpoint.stored[projection.name]
    scale, width = row_scales(stored, projection)
    if scheme.weights == "channel" and width < projection.columns:
        weight = read_matrix(checkpoint, projection)
        scale = channel_scales(weight, torch.ones(projection.columns), torch.float32)
        writer.write_projection(projection, cast.to_fp8(weight / scale), scale)
    else:
        codes, height = read_finite(stored.weight), scheme.tile(projection.rows, projection.columns)[0]
        writer.write_projection(projection, codes.T if projection.transposed else codes, scale[::height])


def main() -> None:
    parser = Parser("quantize.convert", __doc__)
    parser.add_argument("model", metavar="ID_OR_DIR")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR")
    parser.add_argument("--revision", help="of a hub model")
    parser.add_argument("--overwrite", action="store_true", help="replace fp8kit's output for another model")
    args = parser.parse_args()
    out = resolve_destination(args.out)
    plan, notes = portable_plan(open_checkpoint(args.model, args.revision))
    convert(plan, out, args.overwrite)
    rows = [("Scheme", str(plan.scheme)), ("Format", plan.dialect), ("Size", size(plan.nbytes)), ("Output", str(out))]
    print(table(rows + [("Note", note) for note in notes]))
    print(describe_verdicts(findings(open_checkpoint(out)), [*ENGINES]))
