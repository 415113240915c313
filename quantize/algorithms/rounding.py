"""Chooses a fused group's scales and rounds its weights."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fp8_format.numerics import cast
from fp8_format.numerics.scheme import Scheme

from .compensation import factorise, round_compensated
from .scale_search import channel_scales
from .statistics import InputStatistics

_CHUNK = 1 << 19  # weights rounded at a time: the temporaries stay in the cache, whatever the matrix
_SAMPLED_ROWS = 32


class Rounded(NamedTuple):
    codes: Tensor
    scale: Tensor  # the scheme's grid


class Energies(NamedTuple):
    """In a projection's output."""

    error: float
    plain_error: float  # had the scales merely fitted, and each weight gone to the nearest code
    output: float


def round_nearest(
    weights: list[Tensor], scheme: Scheme, dtype: torch.dtype, importance: Tensor | None
) -> Iterator[Rounded]:
    for weight, scale in zip(weights, choose_scales(weights, scheme, dtype, importance), strict=True):
        codes, tile = torch.empty(weight.shape, dtype=cast.FP8), scheme.tile(*weight.shape)
        for rows, grid_rows in _chunks(weight, scheme):
            codes[rows] = cast.quantize(weight[rows], scale[grid_rows], tile)
        yield Rounded(codes, scale)


def round_groups_compensated(
    groups: list[list[Tensor]], scheme: Scheme, dtype: torch.dtype, inputs: list[InputStatistics]
) -> list[list[Rounded]]:
    """Groups of one shape, such as experts, are rounded side by side: a column's step is mostly overhead."""
    gram = torch.stack([gram for seen in inputs if (gram := seen.gram) is not None])
    feedback = factorise(gram, gram.new_tensor([seen.tokens for seen in inputs]))
    scales = [
        choose_scales(weights, scheme, dtype, cost.cpu()) for weights, cost in zip(groups, feedback.cost, strict=True)
    ]

    def spread(weight: Tensor, scale: Tensor) -> Tensor:
        return cast.spread(scale, scheme.tile(*weight.shape), weight.shape).expand(len(weight), -1)

    fused = torch.stack([torch.cat(weights) for weights in groups]).to(gram)
    fused_scales = torch.stack([torch.cat(list(map(spread, *pair))) for pair in zip(groups, scales, strict=True)])
    codes, heights = round_compensated(fused, fused_scales.to(gram), feedback).cpu(), list(map(len, groups[0]))
    return [list(map(Rounded, fused.split(heights), grids)) for fused, grids in zip(codes, scales, strict=True)]


def choose_scales(weights: list[Tensor], scheme: Scheme, dtype: torch.dtype, importance: Tensor | None) -> list[Tensor]:
    """`importance` [columns] is each input's mean square. Without it, scales just fit the largest weight."""

    def measure(part: Tensor) -> Tensor:
        if scheme.weights == "channel" and importance is not None:
            return channel_scales(part, importance, dtype)
        return cast.scale_for(cast.absmax(part, scheme.tile(*part.shape)), dtype)

    scales = [torch.cat([measure(weight[rows]) for rows, _ in _chunks(weight, scheme)]) for weight in weights]
    if scheme.weights == "tensor":  # one for the group: engines that fuse it would otherwise round it again
        return [torch.cat(scales).amax(dim=0, keepdim=True)] * len(weights)
    return scales


def output_error(
    weight: Tensor, rounded: Rounded, scheme: Scheme, importance: Tensor | None, gram: Tensor | None
) -> Energies:
    """On evenly spaced rows."""
    rows = torch.arange(0, len(weight), max(len(weight) // _SAMPLED_ROWS, 1))
    height, width = scheme.tile(*weight.shape)
    codes = rounded.codes.view(torch.uint8)[rows].view(cast.FP8)
    exact = weight[rows].float()
    fitting = cast.scale_for(cast.absmax(exact, (1, width)))
    plain = cast.dequantize(cast.quantize(exact, fitting, (1, width)), fitting, (1, width))
    written = cast.dequantize(codes, rounded.scale[rows // height], (1, width))
    parts = torch.stack([written - exact, plain - exact, exact])
    if gram is not None:
        weighted = (parts.to(gram) @ gram).cpu()
    else:
        weighted = parts if importance is None else parts * importance
    return Energies(*(weighted * parts).sum(dim=(1, 2)).tolist())


def _chunks(weight: Tensor, scheme: Scheme) -> Iterator[tuple[slice, slice]]:
    """Runs of rows that cut no block, with their rows of the scale grid."""
    unit = scheme.block[0] if scheme.weights == "block" else 1
    step = max(_CHUNK // (unit * weight.shape[1]), 1)
    for start in range(0, -(-len(weight) // unit), step):
        yield (
            slice(start * unit, (start + step) * unit),
            slice(None) if scheme.weights == "tensor" else slice(start, start + step),
        )
