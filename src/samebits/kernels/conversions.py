"""Conversions between storage formats and float32.

Before sm_89 there are no FP8 instructions: e4m3 tensors arrive as uint8 and are converted by hand.
"""

import triton
import triton.language as tl

E4M3_MAX = tl.constexpr(448.0)
INT8_MAX = tl.constexpr(127.0)
# byte ^ 0x6480, in each half of a register.
LOW_INT8 = tl.constexpr("lop3.b32 $0, $1, 0x00FF00FF, 0x64806480, 0x6A;")
HIGH_INT8 = tl.constexpr("{ .reg .b32 t; shr.u32 t, $1, 8; lop3.b32 $0, t, 0x00FF00FF, 0x64806480, 0x6A; }")
SMALLEST_SCALE = tl.constexpr(2.0**-126)


@triton.jit
def widen(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The stored values as `dtype`, exactly."""
    if stored.dtype == tl.uint8:
        bits = stored.to(tl.uint16)
        half = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True)
        return tl.where(bits & 0x7F == 0x7F, float("nan"), half.to(tl.float32) * 256.0).to(dtype)
    elif stored.dtype == tl.float8e4nv and dtype == tl.bfloat16:
        # The direct conversion runs on the slow special-function units.
        bits = stored.to(tl.float16).to(tl.float32).to(tl.uint32, bitcast=True)
        return (bits >> 16).to(tl.uint16).to(dtype, bitcast=True)
    else:
        return stored.to(dtype)


@triton.jit
def pick_byte(pairs: tl.tensor, byte: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """The low or high e4m3 value of each 16 bits. Where it can, one instruction picks four."""
    if dtype == tl.uint8:
        return (pairs >> 8 * byte).to(dtype)
    else:
        code: tl.constexpr = "prmt.b32 $0, $1, $2, 0x7531;" if byte else "prmt.b32 $0, $1, $2, 0x6420;"
        return tl.inline_asm_elementwise(code, "=r,r,r", [pairs], tl.uint8, True, 4).to(dtype, bitcast=True)


@triton.jit
def widen_byte(pairs: tl.tensor, byte: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """The low or high e4m3 or int8 value of each 16 bits, as FP16."""
    if dtype == tl.int8:
        # FP16 values from 1024 up are 1 apart, so a byte can be put straight into the mantissa.
        code: tl.constexpr = HIGH_INT8 if byte else LOW_INT8
        return tl.inline_asm_elementwise(code, "=r,r", [pairs], tl.float16, True, 2) - 1152.0
    else:
        return widen(pick_byte(pairs, byte, dtype), tl.float16)


@triton.jit
def narrow(real: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to nearest even in `dtype`. e4m3 and int8 saturate, and int8 has 0 for a NaN."""
    if dtype == tl.int8:
        size = tl.where(real != real, 0.0, tl.minimum(tl.maximum(real, -INT8_MAX - 1), INT8_MAX))
        # Floats next to 1.5 * 2^23 are 1 apart.
        return (size + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    elif dtype == tl.uint8:
        size = tl.minimum(tl.abs(real), E4M3_MAX)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
        # Floats next to 2^14 are 2^-9 apart, as e4m3's subnormals are.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
        code = tl.where(real != real, 0x7F, tl.where(size < 0.015625, subnormal, normal))
        return (code | (real.to(tl.int32, bitcast=True) >> 24 & 0x80)).to(tl.uint8)
    else:
        return real.to(dtype)


@triton.jit
def unscale(real: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """real / scale for a value about to be stored in 8 bits.

    One correction step makes the product with the reciprocal round as the quotient does, at a third of
    a division's cost. The clamp keeps that step finite.
    """
    reciprocal = tl.div_rn(1.0, scale)
    guess = tl.minimum(tl.maximum(real * reciprocal, -E4M3_MAX), E4M3_MAX)
    return tl.fma(tl.fma(-guess, scale, real), reciprocal, guess)


@triton.jit
def scale_for(peak: tl.tensor, limit: tl.constexpr = E4M3_MAX) -> tl.tensor:
    """The scale that takes `peak` to a format's largest value. Its reciprocal is always finite."""
    return tl.maximum(tl.div_rn(peak, limit), SMALLEST_SCALE)


@triton.jit
def read_scale(scale: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """float32 scales from a tensor, or one number given by value."""
    if scale.dtype.is_ptr():
        return tl.load(scale + offsets, mask, 1.0).to(tl.float32)
    else:
        return (offsets * 0).to(tl.float32) + scale


@triton.jit
def load_bytes(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Each byte out of the 16 bits that hold it. Triton reorders a dot's sum if it loads 8 at a time."""
    address = pointers.to(tl.int64)
    pairs = tl.load((address & -2).to(tl.pointer_type(tl.uint16)), mask, 0)
    return pairs >> ((address & 1) * 8).to(tl.uint16) & 0xFF
