"""Chooses each channel's scale for the least rounding error, not merely to fit its largest weight.

FP8 keeps the same relative precision over fourteen octaves, so a scale up to twice the smallest
costs no accuracy, while its mantissa decides where the grid falls among the weights. A weight's
relative error depends only on its own mantissa and the scale's. One histogram of mantissas per
row, times a fixed table, therefore gives the error of all 128 bfloat16 candidates at once.
"""

from functools import cache

import torch
from torch import Tensor

from fp8_format import cast

_MANTISSAS = 128


@cache
def _error_table() -> Tensor:
    """[value's mantissa, scale's mantissa]: the squared relative error."""
    mantissas = 1 + torch.arange(_MANTISSAS) / _MANTISSAS
    ratios = mantissas[:, None] / mantissas
    return (cast.to_fp8(ratios).float() / ratios - 1).square()


def channel_scales(weight: Tensor, importance: Tensor | None, dtype: torch.dtype) -> Tensor:
    """[rows, 1]. `importance` [columns] is the mean square of each input, up to a factor."""
    cost = weight.to(torch.float32, copy=True).square_()
    least = cast.scale_for(cost.amax(dim=1, keepdim=True).sqrt(), torch.bfloat16).bfloat16().view(torch.int16)
    mantissas = (weight.bfloat16().view(torch.int16) & (_MANTISSAS - 1)).long()
    histogram = torch.zeros(len(weight), _MANTISSAS).scatter_add_(
        1, mantissas, cost if importance is None else cost.mul_(importance)
    )
    best = torch.from_numpy((histogram @ _error_table()).numpy().argmin(axis=1))[:, None]  # torch's argmin is slow
    # Consecutive bit patterns are consecutive values, so this is the first scale from `least` with that mantissa.
    scale = (least + (best - least) % _MANTISSAS).short().view(torch.bfloat16).float()
    return cast.round_up(scale, dtype) if dtype == torch.float16 else scale
