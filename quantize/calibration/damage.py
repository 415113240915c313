"""A GEMM as FP8 would compute it, to find how much rounding that GEMM alone disturbs its layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_format.numerics import cast
from fp8_format.numerics.scheme import Scheme

from ..algorithms.equalisation import shrinkage
from .statistics import InputStatistics

_ROWS = 1024  # of weights at a time; a multiple of the block height


def static_scales(inputs: dict[str, InputStatistics], equalised: bool) -> dict[str, Tensor]:
    """By group: [columns], the one scale of a GEMM as each of the original inputs will feel it."""
    factors = {name: shrinkage(seen) if equalised else torch.ones_like(seen.amax) for name, seen in inputs.items()}
    scale = cast.scale_for(torch.stack([seen.amax / factors[name] for name, seen in inputs.items()]).max())
    return {name: scale * factor for name, factor in factors.items()}


def rounded_linear(x: Tensor, weight: Tensor, bias: Tensor | None, scheme: Scheme, static_scale: Tensor) -> Tensor:
    """`weight` is [out, in]."""
    flat = x.reshape(-1, x.shape[-1])
    if scheme.activations == "static":
        flat = _rounded(flat, static_scale)
    elif scheme.activations == "dynamic":
        flat = fitted(flat, (1, scheme.activation_group or flat.shape[1]))
    y = torch.cat([F.linear(flat, fitted(part, scheme.tile(*part.shape))) for part in weight.split(_ROWS)], dim=1)
    return (y if bias is None else y + bias).view(*x.shape[:-1], -1)


def relative_change(changed: Tensor, exact: Tensor) -> float:
    """Per token, so that the few tokens with huge states do not hide the rest."""
    exact = exact.float()
    return float(((changed - exact).square().sum(dim=-1) / exact.square().sum(dim=-1).clamp(min=1e-30)).mean().sqrt())


def fitted(x: Tensor, tile: cast.Tile) -> Tensor:
    return _rounded(x, cast.spread(cast.scale_for(cast.absmax(x, tile)), tile, x.shape))


def _rounded(x: Tensor, scale: Tensor) -> Tensor:
    return cast.snap(x.float() / scale).mul_(scale).to(x.dtype)
