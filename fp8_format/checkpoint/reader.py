"""Loads a validated checkpoint's tensors, whole or in slices, into one in-memory form."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import Fp8KitError
from ..files.storage import Entry, torch_dtype
from ..models.inventory import Group, Matrix, Stack, members
from ..numerics import cast
from ..numerics.scheme import Scheme
from .validation import Checkpoint, Stored


@dataclass(frozen=True)
class GemmWeights:
    """One GEMM's weights, whatever the dialect. Scales are per row, so fusing never rounds again."""

    weight: Tensor  # [experts, N, K], FP8 or float
    scale: Tensor  # [experts, N, groups] float32; ones when the weight is not FP8
    group: int  # columns per scale; 0 is the whole row
    bias: Tensor | None  # [N] float32
    activations: str  # "dynamic", "static" or "none"
    activation_group: int
    activation_limit: float
    input_scale: float | None


def read_finite(entry: Entry) -> Tensor:
    tensor = entry.tensor()
    if entry.shape or not tensor.float().isinf():  # a lone infinity is a bound that is switched off
        _require_finite(tensor, entry)
    return tensor


def read_matrix(checkpoint: Checkpoint, matrix: Matrix, rows: range | None = None) -> Tensor:
    """[rows, columns] as floats: as stored, or dequantized to float32."""
    stored, rows = checkpoint.stored[matrix.name], rows or range(matrix.rows)
    weight = _slice(stored, matrix, rows, range(matrix.columns))
    if stored.scheme is None:
        return weight
    scale, width = row_scales(stored, matrix)
    return cast.dequantize(weight, scale[rows.start : rows.stop], (1, width))


def read_linear(
    checkpoint: Checkpoint,
    stack: Stack,
    rows: Sequence[range] | None = None,
    columns: range | None = None,
    scales_only: bool = False,
) -> GemmWeights:
    """Fuse each group and stack the experts. `rows` index the fused matrix; only the slices are read.

    With `scales_only`, the weight is left on the meta device, and there is no bias.
    """
    rows, columns = rows or [range(stack[0].rows)], columns or range(stack[0].columns)
    stored = [checkpoint.stored[member.name] for member in members(stack)]
    schemes = [held.scheme for held in stored if held.scheme]
    quantized = len(schemes) == len(stored)
    scheme = schemes[0] if quantized else Scheme("tensor", "none")
    # A slice that starts inside a block gets narrower groups, which repeat that block's scale.
    widths = [other.block[1] for other in schemes if other.weights == "block" and quantized]
    group = math.gcd(*widths, scheme.activation_group, columns.start) if widths else 0
    group_starts = torch.arange(columns.start, columns.stop, group or len(columns))
    dtypes = {held.weight.dtype for held in stored}
    dtype = torch_dtype(dtypes.pop()) if len(dtypes) == 1 else torch.float32

    height = sum(map(len, rows))
    weight = torch.empty(len(stack), height, len(columns), dtype=dtype, device="meta" if scales_only else None)
    scale = torch.ones(len(stack), height, len(group_starts), dtype=torch.float32)
    bias = scale.new_empty(height) if stack[0].members[0].bias and not scales_only else None
    for expert, fused in enumerate(stack):
        for member, taken, into in _pieces(fused, rows):
            held = checkpoint.stored[member.name]
            if quantized:
                scales, width = row_scales(held, member)
                scale[expert, into] = scales[taken.start : taken.stop, group_starts // width]
            if scales_only:
                continue
            if held.scheme and not quantized:
                weight[expert, into] = read_matrix(checkpoint, member, taken)[:, columns.start : columns.stop]
            else:
                weight[expert, into] = _slice(held, member, taken, columns)
            if bias is not None and held.bias:
                bias[into] = read_finite(held.bias)[taken.start : taken.stop]
    # Members and experts see the same input, so the largest of their scales covers it.
    input_scales = [float(held.input_scale.scales()[0]) for held in stored if held.input_scale and quantized]
    activation_group = scheme.activation_group and (group or scheme.activation_group)
    limit = scheme.activation_limit
    return GemmWeights(
        weight, scale, group, bias, scheme.activations, activation_group, limit, max(input_scales, default=None)
    )


def read_kv_scales(checkpoint: Checkpoint, attention: str) -> tuple[float, float] | None:
    """Of per-head scales the largest, which covers every head's range."""
    entries = checkpoint.kv_scales.get(attention)
    return None if entries is None else (float(entries[0].scales().max()), float(entries[1].scales().max()))


def row_scales(stored: Stored, matrix: Matrix) -> tuple[Tensor, int]:
    """[rows, groups], and the columns in a group."""
    assert stored.scheme is not None and stored.scale is not None
    values = torch.from_numpy(stored.scale.scales())
    if stored.sections:
        return values.repeat_interleave(torch.tensor(stored.sections))[:, None], matrix.columns
    height, width = stored.scheme.tile(matrix.rows, matrix.columns)
    grid = values.view(stored.scheme.grid(matrix.rows, matrix.columns))
    return grid.repeat_interleave(height, 0)[: matrix.rows], width


def _pieces(group: Group, rows: Sequence[range]) -> Iterator[tuple[Matrix, range, slice]]:
    """Each member's share of the fused `rows`, and where it goes in the result."""
    filled = 0
    for wanted in rows:
        offset = 0
        for member in group.members:
            if taken := range(max(wanted.start - offset, 0), min(wanted.stop - offset, member.rows)):
                yield member, taken, slice(filled, filled + len(taken))
                filled += len(taken)
            offset += member.rows


def _slice(stored: Stored, matrix: Matrix, rows: range, columns: range) -> Tensor:
    outer, inner = (columns, rows) if matrix.transposed else (rows, columns)
    part = stored.weight.rows(outer.start, outer.stop).tensor()[:, inner.start : inner.stop]
    _require_finite(part, stored.weight)
    return part.T if matrix.transposed else part


def _require_finite(tensor: Tensor, entry: Entry) -> None:
    if not cast.all_finite(tensor):
        raise Fp8KitError(f"{entry.name} holds NaN or infinite values: the model is damaged")
