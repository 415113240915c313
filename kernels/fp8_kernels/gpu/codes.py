"""Device functions between float32 and FP8. A uint8 tensor holds e4m3fn codes."""

import triton
import triton.language as tl


@triton.jit
def encode(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Clamp to +-448 and round to nearest even. e4m3fnuz gets the same codes: half the value."""
    x = tl.where(x > 448.0, 448.0, tl.where(x < -448.0, -448.0, x))  # keeps NaN
    if dtype == tl.uint8:
        size = tl.abs(x)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True)  # the sum rounds to a multiple of 2^-9
        code = tl.where(size < 0.015625, subnormal, tl.where(size <= 448.0, normal, 0x7F)) & 0x7F
        result = (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
    elif dtype == tl.float8e4b8:
        result = (x * 0.5).to(dtype)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def widen(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Codes or floats as `dtype`; exact for codes."""
    if x.dtype == tl.uint8:
        bits = x.to(tl.uint16)
        half = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
        result = (half * 256.0).to(tl.float32).to(dtype)
    elif x.dtype == dtype:
        result = x
    elif dtype == tl.float16:
        result = x.to(dtype)
    else:
        result = x.to(tl.float32).to(dtype)
    return result


@triton.jit
def pin(x: tl.tensor) -> tl.tensor:
    """The same float32 values, which LLVM must have computed by this point. NVIDIA only."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [x], tl.float32, is_pure=False, pack=1)
