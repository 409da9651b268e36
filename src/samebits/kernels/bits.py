"""Counting and finding the set bits of unsigned 32-bit words."""

import triton
import triton.language as tl


@triton.jit
def count_bits(word: tl.tensor) -> tl.tensor:
    pairs = word - (word >> 1 & 0x55555555)
    nibbles = (pairs & 0x33333333) + (pairs >> 2 & 0x33333333)
    return ((nibbles + (nibbles >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def find_bit(words: tl.tuple, rank: tl.tensor) -> tl.tensor:
    """The index, across all the words, of the set bit that has `rank` others below it."""
    word, index = tl.broadcast_to(words[0], rank.shape), rank * 0
    for i in tl.static_range(1, len(words)):
        passed = (index == 32 * (i - 1)) & (rank >= count_bits(words[i - 1]))
        rank = tl.where(passed, rank - count_bits(words[i - 1]), rank)
        word, index = tl.where(passed, words[i], word), tl.where(passed, 32 * i, index)
    for level in tl.static_range(5):
        below = count_bits(word & (1 << (16 >> level)) - 1)
        passed = rank >= below
        rank = tl.where(passed, rank - below, rank)
        word, index = tl.where(passed, word >> (16 >> level), word), index + tl.where(passed, 16 >> level, 0)
    return index
