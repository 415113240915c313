"""Kernels with one program per row, each ending in FP8 quantization when there is a `scale`."""

import triton
import triton.language as tl

from .codes import encode


@triton.jit
def _columns(start: tl.tensor, BLOCK: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """BLOCK columns, one scale group to a line."""
    LINE: tl.constexpr = GROUP if GROUP else BLOCK
    return start + tl.arange(0, BLOCK // LINE)[:, None] * LINE + tl.arange(0, LINE)[None, :]


@triton.jit
def _emit(
    y: tl.tensor,  # float32, zero past `width`
    amax: tl.tensor,  # of the whole row
    columns: tl.tensor,
    out: tl.tensor,  # [rows, out_stride]: the padding is filled with zeros
    scale: tl.tensor,
    fixed: tl.tensor,
    limit: float,
    width: int,
    out_stride: int,
    GROUP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if scale is None:
        result = y.to(out.dtype.element_ty)
    else:
        if fixed is None:
            largest = tl.max(tl.abs(y), 1, keep_dims=True) if GROUP else amax
            divisor = tl.div_rn(tl.minimum(tl.maximum(largest, 1e-20), limit), 448.0)
        else:
            divisor = tl.load(fixed)
        stored = divisor * (2.0 if out.dtype.element_ty == tl.float8e4b8 else 1.0)
        if GROUP:
            first = tl.min(columns, 1, keep_dims=True)
            tl.store(scale + row * tl.cdiv(width, GROUP) + first // GROUP, stored, mask=first < width)
        else:
            tl.store(scale + row, stored)
        result = encode(tl.div_rn(y, divisor), out.dtype.element_ty)
    tl.store(out + row * out_stride + columns, result, mask=columns < out_stride)


@triton.jit
def _activated(x: tl.tensor, columns: tl.tensor, width: int, FUNCTION: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    y = tl.load(x + columns, mask=columns < width, other=0.0).to(tl.float32)
    if FUNCTION == "silu":
        y = y / (1.0 + tl.exp(-y))
    elif FUNCTION == "gelu_tanh":
        y = y / (1.0 + tl.exp(-1.5957691216 * (y + 0.044715 * y * y * y)))
    elif FUNCTION == "gelu":
        y = 0.5 * y * (1.0 + tl.erf(y * 0.70710678))
    elif FUNCTION == "relu":
        y = tl.maximum(y, 0.0)
    if GATED:
        y *= tl.load(x + width + columns, mask=columns < width, other=0.0).to(tl.float32)
    return y


@triton.jit
def activate_kernel(
    x: tl.tensor,
    x_stride: int,
    out: tl.tensor,
    scale: tl.tensor,
    fixed: tl.tensor,
    limit: float,
    width: int,
    out_stride: int,
    FUNCTION: tl.constexpr,  # "identity" quantizes alone
    GATED: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    x += tl.program_id(0).to(tl.int64) * x_stride
    amax = tl.full((), 0.0, tl.float32)
    if scale is not None and fixed is None and not GROUP:
        for start in range(0, width, BLOCK):  # an MLP's row may not fit in registers: read it twice
            y = _activated(x, _columns(start, BLOCK, GROUP), width, FUNCTION, GATED)
            amax = tl.maximum(amax, tl.max(tl.abs(y)))
    for start in range(0, width, BLOCK):
        columns = _columns(start, BLOCK, GROUP)
        y = _activated(x, columns, width, FUNCTION, GATED)
        _emit(y, amax, columns, out, scale, fixed, limit, width, out_stride, GROUP)


@triton.jit
def add_norm_kernel(
    residual: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: float,
    out: tl.tensor,
    scale: tl.tensor,
    fixed: tl.tensor,
    limit: float,
    width: int,
    out_stride: int,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,  # holds the whole row
) -> None:
    columns = _columns(0, BLOCK, GROUP)
    real = columns < width
    at = tl.program_id(0).to(tl.int64) * width + columns
    x = tl.load(residual + at, mask=real, other=0.0)
    if delta is not None:
        x = (x.to(tl.float32) + tl.load(delta + at, mask=real, other=0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual + at, x, mask=real)
    y = x.to(tl.float32)
    if bias is not None:
        y = tl.where(real, y - tl.sum(y) / width, 0.0)
    y = y * tl.rsqrt(tl.sum(y * y) / width + eps) * tl.load(weight + columns, mask=real, other=0.0)
    if bias is not None:
        y += tl.load(bias + columns, mask=real, other=0.0)
    _emit(y, tl.max(tl.abs(y)), columns, out, scale, fixed, limit, width, out_stride, GROUP)
