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


def mantissa_errors(x: Tensor, cost: Tensor) -> Tensor:
    """[rows, 128]: each row's squared relative errors, weighted by `cost`, under each mantissa of its scale."""
    bins = (x.bfloat16().view(torch.int16) & (_MANTISSAS - 1)).long()
    return cost.new_zeros(len(x), _MANTISSAS).scatter_add_(1, bins, cost) @ _error_table().to(x.device)


def channel_scales(weight: Tensor, importance: Tensor | None, dtype: torch.dtype) -> Tensor:
    """[rows, 1]. `importance` [columns] is the mean square of each input, up to a factor."""
    least = cast.scale_for(cast.absmax(weight, (1, weight.shape[1])), torch.bfloat16)
    cost = weight.float().square()
    errors = mantissa_errors(weight, cost if importance is None else cost.mul_(importance))
    bits = least.bfloat16().view(torch.int16)
    steps = (errors.min(dim=1, keepdim=True).indices - bits) % _MANTISSAS
    return cast.round_up((bits + steps).short().view(torch.bfloat16).float(), dtype)
