"""Arithmetic on int32 words that each hold two 16-bit floats, one instruction to a word."""

import triton
import triton.language as tl

SHUFFLE = tl.constexpr("prmt.b32 $0, $1, 0, $2;")


@triton.constexpr_function
def select_code(mask: int) -> str:
    return f"lop3.b32 $0, $1, $2, {mask * 0x10001:#x}, 0xE4;"


@triton.constexpr_function
def fma_code(bf16: bool) -> str:
    return f"fma.rn.{'bf16x2' if bf16 else 'f16x2'} $0, $1, $2, $3;"


@triton.jit
def select(kept: tl.tensor, others: tl.tensor, mask: tl.constexpr) -> tl.tensor:
    """In each half, the bits of `kept` that the 16-bit `mask` has, and the rest from `others`."""
    return tl.inline_asm_elementwise(select_code(mask), "=r,r,r", [kept, others], tl.int32, True, 1)


@triton.jit
def shuffle(word: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Each nibble of the selector picks a byte of the word, or with 4 a zero."""
    return tl.inline_asm_elementwise(SHUFFLE, "=r,r,r", [word, selector], tl.int32, True, 1)


@triton.jit
def low_twice(word: tl.tensor) -> tl.tensor:
    return shuffle(word, word * 0 + 0x1010)


@triton.jit
def high_twice(word: tl.tensor) -> tl.tensor:
    return shuffle(word, word * 0 + 0x3232)


@triton.jit
def constant(like: tl.tensor, half: tl.constexpr) -> tl.tensor:
    """Words in the shape and layout of `like`, with these 16 bits in both halves."""
    return like * 0 + ((half * 0x10001 ^ 0x80000000) - 0x80000000)


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(fma_code(dtype == tl.bfloat16), "=r,r,r,r", [a, b, c], tl.int32, True, 1)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Before sm_90 BF16 has only the fused instruction, in which adding -0 changes no product."""
    return fma(a, b, constant(b, 0x8000), dtype)
