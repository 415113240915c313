"""Rewrite any FP8 checkpoint in a portable form, keeping its FP8 bytes wherever it can."""

import hashlib
from pathlib import Path

import torch

from fp8_format.checkpoint.dialects import choose_dialect
from fp8_format.checkpoint.plan import Plan
from fp8_format.checkpoint.reader import read_finite, read_kv_scales, read_matrix, row_scales
from fp8_format.checkpoint.validation import Checkpoint, open_checkpoint
from fp8_format.checkpoint.writer import Writer, write_checkpoint
from fp8_format.errors import Fp8KitError, some
from fp8_format.files.staging import resolve_destination
from fp8_format.models.layout import Projection, members
from fp8_format.numerics import cast
from fp8_format.numerics.scheme import BLOCK, Scheme
from fp8_format.process.command import Parser

from ..algorithms.scale_search import channel_scales
from ..report.summary import describe_verdicts, size, table
from .engines import ENGINES, findings


def portable_plan(checkpoint: Checkpoint) -> tuple[Plan, list[str]]:
    """One scheme for the whole model that engines accept, and notes on whatever that changes."""
    layout, stored = checkpoint.layout, checkpoint.stored
    whole = [unit for unit in layout.units.values() if all(stored[each.name].scheme for each in unit)]
    kept = {each: stored[each.name] for unit in whole for each in unit}
    schemes = {each.scheme for each in kept.values() if each.scheme}
    if not schemes:
        raise Fp8KitError(f"{checkpoint.source.name} is not an FP8 checkpoint: python -m quantize makes one")
    granularities, modes = {scheme.weights for scheme in schemes}, {scheme.activations for scheme in schemes}
    activations = next(iter(modes)) if len(modes) == 1 else "dynamic"
    aligned = all(each.rows % BLOCK == 0 == each.columns % BLOCK for each in kept)
    has_experts = any(".experts." in each.name for each in kept)
    groups = (group for layer in layout.layers for group in (layer.qkv, *layer.up))
    scales = ([stored[each.name].scale for each in group.members] for group in groups)
    shared = all(len({float(each.scales()[0]) for each in group if each}) <= 1 for group in scales)
    weights = "channel"  # holds per-tensor scales exactly, with no second rounding when engines fuse
    if granularities == {"block"} and aligned and all(scheme.block == (BLOCK, BLOCK) for scheme in schemes):
        weights = "block"
    elif granularities == {"tensor"} and activations == "static" and not any(each.sections for each in kept.values()):
        weights = "tensor" if shared or has_experts else "channel"  # static experts have no per-channel form
    if activations == "static" and (weights == "block" or (weights == "channel" and has_experts)):
        activations = "dynamic"
    scheme = Scheme(weights, activations, activation_group=BLOCK * ((weights, activations) == ("block", "dynamic")))
    ignored = frozenset(each.name for each in layout.projections if each not in kept)
    plan = Plan(
        checkpoint, scheme, choose_dialect(scheme, None), ignored, len(checkpoint.kv_scales) == len(layout.layers)
    )

    changes = {
        "activations are now dynamic: engines do not take them as they were": modes != {activations},
        "these blocks are not portable, so the weights were rounded again per channel": "block"
        in granularities - {weights},
        "fbgemm's bound on activations has no portable form, and is gone": any(
            each.activation_limit != scheme.activation_limit for each in schemes
        ),
        "the KV scales now turn the FP8 cache on": plan.kv_cache
        and not (checkpoint.quant and checkpoint.quant.kv_cache),
        "only some layers had KV scales, so they are gone": bool(checkpoint.kv_scales) and not plan.kv_cache,
        f"dequantized {some([each.name for each in plan.dequantized])}": bool(plan.dequantized),
    }
    return plan, [note for note, applies in changes.items() if applies]


def convert(plan: Plan, out: Path, overwrite: bool) -> None:
    checkpoint = plan.checkpoint
    with write_checkpoint(
        plan, out, overwrite, hashlib.sha256(checkpoint.source.name.encode()).hexdigest()[:16]
    ) as writer:
        writer.manifest["converted_from"] = checkpoint.quant and checkpoint.quant.dialect
        for projection in plan.quantized:
            _convert_projection(writer, projection)
        for layer in checkpoint.layout.layers:
            for stack in layer.stacks.values() if plan.scheme.activations == "static" else ():
                held = [
                    checkpoint.stored[each.name].input_scale for each in members(stack) if each.name not in plan.ignored
                ]
                if held:
                    writer.write_input_scale(
                        members(stack), torch.tensor(max(each.scales()[0] for each in held if each))
                    )
            if plan.kv_cache:
                writer.write_kv_scales(layer.attention, *torch.tensor(read_kv_scales(checkpoint, layer.attention)))


def _convert_projection(writer: Writer, projection: Projection) -> None:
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
