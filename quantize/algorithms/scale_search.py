"""Chooses scales for the least rounding error, not merely to fit the largest value.

FP8 keeps the same relative precision over fourteen octaves, so a scale up to twice the smallest
costs no accuracy, while its mantissa decides where the grid falls among the values. A value's
relative error depends only on its own mantissa and the scale's. One histogram of mantissas per
row, times a fixed table, therefore gives the error of all 128 bfloat16 candidates at once.
"""

from functools import cache

import torch
from torch import Tensor

from fp8_format.numerics import cast

MANTISSAS = 128


@cache
def _error_table() -> Tensor:
    """[value's mantissa, scale's mantissa]: the squared relative error."""
    mantissas = 1 + torch.arange(MANTISSAS, dtype=torch.float32) / MANTISSAS
    ratios = mantissas[:, None] / mantissas
    return (cast.to_fp8(ratios).float() / ratios - 1).square()


def mantissa_histogram(values: Tensor, cost: Tensor) -> Tensor:
    """[rows, 128]: the `cost` of each row's values, summed by their bfloat16 mantissa."""
    mantissas = (values.bfloat16().view(torch.int16) & (MANTISSAS - 1)).long()
    return cost.new_zeros(len(values), MANTISSAS).scatter_add_(1, mantissas, cost)


def best_scales(histogram: Tensor, least: Tensor) -> Tensor:
    """[rows, 1]: the bfloat16 scales, from `least` to twice that, under which each row is rounded best."""
    best = torch.from_numpy((histogram @ _error_table()).numpy().argmin(axis=1))[:, None]  # torch's argmin is slow
    # Consecutive bit patterns are consecutive values, so this is the first scale from `least` with that mantissa.
    first = cast.ceil_to(least, torch.bfloat16).bfloat16().view(torch.int16)
    return (first + (best - first) % MANTISSAS).short().view(torch.bfloat16).float()


def channel_scales(weight: Tensor, importance: Tensor, dtype: torch.dtype) -> Tensor:
    """[rows, 1]. `importance` [columns] is the mean square of each input, up to a factor."""
    squares = weight.to(torch.float32, copy=True).square_()
    least = cast.scale_for(squares.amax(dim=1, keepdim=True).sqrt())
    return cast.ceil_to(best_scales(mantissa_histogram(weight, squares.mul_(importance)), least), dtype)
