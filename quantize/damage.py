"""A GEMM as FP8 would compute it, to find how much rounding that GEMM alone disturbs its layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_format import cast
from fp8_format.scheme import Scheme

_ROWS = 1024  # of weights at a time; a multiple of the block height


def rounded_linear(x: Tensor, weight: Tensor, bias: Tensor | None, scheme: Scheme, amax: Tensor) -> Tensor:
    """`weight` is [out, in], and `amax` is what a static scale would cover."""
    flat = x.flatten(0, -2)
    if scheme.activations != "none":
        tile = (1, scheme.activation_group or flat.shape[1])
        flat = _rounded(
            flat, tile, amax.max().view(1, 1) if scheme.activations == "static" else cast.absmax(flat, tile)
        )
    tiles = ((part, scheme.tile(*part.shape)) for part in weight.split(_ROWS))
    y = torch.cat([F.linear(flat, _rounded(part, tile, cast.absmax(part, tile))) for part, tile in tiles], dim=1)
    return (y if bias is None else y + bias).unflatten(0, x.shape[:-1])


def relative_change(changed: Tensor, exact: Tensor) -> float:
    """Per token, so that the few tokens with huge states do not hide the rest."""
    exact = exact.float()
    return float(((changed - exact).square().sum(dim=-1) / exact.square().sum(dim=-1).clamp(min=1e-30)).mean().sqrt())


def _rounded(x: Tensor, tile: cast.Tile, amax: Tensor) -> Tensor:
    scale = cast.spread(cast.scale_for(amax), tile, x.shape)
    return cast.snap(x.float() / scale).mul_(scale).to(x.dtype)
