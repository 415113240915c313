"""The public ops: they check their arguments, and return tensors that the caller owns."""

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from .backends import create_backend
from .interface import Backend
from .operands import FP8, Activations, Quantizer, Weight, ceil_div

_GROUP = 128
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class PackedWeight:
    """What `pack_weight` returns. Opaque."""

    _backend: Backend
    _weight: Weight


def quantize_activations(
    x: Tensor, scale: Tensor | None = None, *, per_group: bool = False, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Quantize `x` [M, K] to E4M3 codes and float32 scales, so that x ~ codes * scales.

    The scales are [M, 1], or [M, ceil(K / 128)] with `per_group`. A one-element `scale` is used
    for every row instead of a measured one.
    """
    _require(x.dim() == 2 and x.shape[1] > 0 and x.dtype in _FLOATS, f"x must be a float matrix, not {_describe(x)}")
    if scale is not None:
        _require(scale.numel() == 1 and not per_group, "a static scale has one element and excludes per_group")
        scale = scale.to(x.device, torch.float32).reshape(1)
    ops = _backend(backend, x.device)
    x = x.float().contiguous() if ops.name == "cpu" else _unit_stride(x)
    result = ops.quantize(x, Quantizer(_GROUP if per_group else 0, scale))
    assert result.scale is not None
    return result.values, result.scale


def pack_weight(
    weight: Tensor, weight_scale: Tensor, bias: Tensor | None = None, *, backend: str = "auto"
) -> PackedWeight:
    """Lay out an E4M3 `weight` [N, K] once, for many calls of `scaled_mm`.

    `weight_scale` has one element, one per row ([N] or [N, 1]) or one per 128 x 128 block.
    """
    _require(
        weight.dim() == 2 and weight.numel() > 0 and weight.dtype == FP8,
        f"weight must be a float8_e4m3fn matrix, not {_describe(weight)}",
    )
    rows, columns = weight.shape
    grid, group = (ceil_div(rows, _GROUP), ceil_div(columns, _GROUP)), 0
    if weight_scale.numel() == 1 or weight_scale.shape in ((rows,), (rows, 1)):
        scale = weight_scale.reshape(-1, 1).expand(rows, 1)
    else:
        _require(
            weight_scale.shape == grid,
            f"weight_scale is {_describe(weight_scale)}; expected one element, {[rows, 1]} or {list(grid)}",
        )
        scale, group = weight_scale.repeat_interleave(_GROUP, 0)[:rows], _GROUP
    _require(bias is None or bias.shape == (rows,), f"bias must have shape {[rows]}")
    ops = _backend(backend, weight.device)
    packed = ops.pack(weight[None], scale[None], bias, group, in_blocks=bool(group))
    return PackedWeight(ops, replace(packed, counters=None))  # a caller may use several streams at once


def scaled_mm(
    x: Tensor,
    weight: Tensor | PackedWeight,
    x_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.float32,
    backend: str = "auto",
) -> Tensor:
    """(x . weight^T) * x_scale * weight_scale + bias, accumulated in float32: [M, N].

    `x` [M, K] is E4M3 with an `x_scale` of one element, [M, 1] or [M, ceil(K / 128)]; or a float
    tensor with none, for a weight-only product. A packed weight brings its scale, bias and backend.
    """
    if isinstance(weight, Tensor):
        if weight_scale is None:
            raise ValueError("weight_scale is missing")
        weight = pack_weight(weight, weight_scale, bias, backend=backend)
    else:
        _require(weight_scale is None and bias is None, "a packed weight already holds its scale and bias")
    ops, packed = weight._backend, weight._weight
    _require(x.dim() == 2 and x.shape[1] == packed.columns, f"x is {_describe(x)}; expected [M, {packed.columns}]")
    _require(x.device == packed.data.device, f"x is on {x.device} and the weight on {packed.data.device}")
    _require(out_dtype in _FLOATS, f"out_dtype must be float32, bfloat16 or float16, not {out_dtype}")
    if x_scale is None:
        _require(x.dtype in _FLOATS, f"x is {_describe(x)} and has no x_scale")
        activations = Activations(_unit_stride(x.float() if ops.name == "cpu" else x))
    else:
        _require(x.dtype == ops.fp8, f"with an x_scale, x must be {ops.fp8}, not {x.dtype}")
        _require(ops.fp8_arithmetic, "this GPU has no FP8 arithmetic: pass x unquantized, with no x_scale")
        rows, groups = len(x), ceil_div(packed.columns, _GROUP)
        if x_scale.numel() == 1:
            x_scale = x_scale.reshape(1, 1).expand(rows, 1)
        _require(
            x_scale.shape in ((rows, 1), (rows, groups)),
            f"x_scale is {_describe(x_scale)}; expected one element, {[rows, 1]} or {[rows, groups]}",
        )
        x_scale = x_scale.to(x.device, torch.float32).contiguous()
        activations = Activations(_unit_stride(x), x_scale, _GROUP if x_scale.shape[1] > 1 else 0)
    out = ops.scaled_mm(activations, packed, dtype=out_dtype)
    return out.clone() if ops.name == "cpu" else out  # that backend reuses its buffer


_shared_backend = cache(create_backend)


def _backend(name: str, device: torch.device) -> Backend:
    """A CPU backend owns buffers that its results point into, so each caller gets its own."""
    return (create_backend if device.type == "cpu" else _shared_backend)(name, device)


def _unit_stride(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else x.contiguous()


def _describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
