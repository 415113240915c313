"""The E4M3 cast and its scales: real = code * scale.

A `tile` is the (rows, columns) that share a scale. That covers every granularity, for weights and
for activations: the whole matrix, (1, K) per channel or token, (1, 128) per group, (128, 128).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .scheme import FP8_MAX

FP8 = torch.float8_e4m3fn
_MIN_AMAX = 1e-20  # keeps the scale of an all-zero tile positive and normal

Tile = tuple[int, int]


def tiled(x: Tensor, tile: Tile) -> Tensor:
    """[grid rows, tile rows, grid columns, tile columns], with edge tiles zero-padded."""
    below, right = -x.shape[0] % tile[0], -x.shape[1] % tile[1]
    if below or right:
        x = F.pad(x, (0, right, 0, below))
    return x.unflatten(1, (-1, tile[1])).unflatten(0, (-1, tile[0]))


def absmax(x: Tensor, tile: Tile) -> Tensor:
    return tiled(x, tile).to(torch.float32, copy=True).abs_().amax(dim=3).amax(dim=1)


def scale_for(amax: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The least scale that `dtype` holds and that fits `amax` within 448, as float32."""
    return ceil_to(amax.float().clamp(min=_MIN_AMAX) / FP8_MAX, dtype)


def ceil_to(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Some readers round scales to the model's dtype; doing it first gives them all the same number."""
    stored = exact.to(dtype)
    return torch.where(stored.float() < exact, stored.nextafter(stored.new_tensor(torch.inf)), stored).float()


def spread(scale: Tensor, tile: Tile, shape: torch.Size) -> Tensor:
    """The scales, in a form that broadcasts against a matrix of `shape`."""
    for axis in (0, 1):
        if scale.shape[axis] > 1 and tile[axis] > 1:
            scale = scale.repeat_interleave(tile[axis], axis).narrow(axis, 0, shape[axis])
    return scale


def to_fp8(x: Tensor) -> Tensor:
    """Clamp, then round to nearest even. Before torch 2.13 an overflow would become NaN."""
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def snap(x: Tensor) -> Tensor:
    """`to_fp8(x).float()` for float32, several times faster: adding a large number rounds the low bits away."""
    x = x.clamp(-FP8_MAX, FP8_MAX)
    exponent = (x.view(torch.int32) & 0x7F800000).clamp_(min=121 << 23)  # 2^-6, below which the step is fixed
    large = exponent.add_((20 << 23) + (1 << 22)).view(torch.float32)  # 1.5 * 2^20 times the value's power of two
    return x.add_(large).sub_(large)


def quantize(x: Tensor, scale: Tensor, tile: Tile) -> Tensor:
    return x.to(torch.float32, copy=True).div_(spread(scale, tile, x.shape)).clamp_(-FP8_MAX, FP8_MAX).to(FP8)


def dequantize(codes: Tensor, scale: Tensor, tile: Tile) -> Tensor:
    return codes.float() * spread(scale, tile, codes.shape)


def all_finite(x: Tensor) -> bool:
    """Allocates nothing of the tensor's size."""
    if x.dtype == FP8:  # the NaN codes are the largest int8 and the largest uint8
        return not x.numel() or bool(x.view(torch.int8).max() < 0x7F and x.view(torch.uint8).max() < 0xFF)
    if not x.is_floating_point() or x.sum().isfinite():  # one fast pass; only an overflow needs a second look
        return True
    return bool(x.amax().isfinite() and x.amin().isfinite())
