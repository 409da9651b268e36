"""A row of dots, turned into attention's weights. The maths library is not used, as its bits vary."""

from typing import Any

import numpy as np

from samebits.cpu.jit.threads import helper
from samebits.cpu.jit.vectors import LANES, floats, largest, total

F32 = np.float32
ONE, TWO, LOG2_E = F32(1), F32(2), F32(1 / np.log(2))
# The first part has so few bits that its product with an exponent is exact.
LN2_HIGH, LN2_LOW = F32(355 / 512), F32(np.log(2) - 355 / 512)
# Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
ROUNDER = F32(3 * 2**22 + 127)
# Here the biased exponent is 0, which makes the power 0.
UNDERFLOW = F32(-88)
C2, C3, C4, C5, C6, C7 = (1 / np.cumprod(np.arange(2, 8))).astype(F32)


@helper
def _exp_parts(x: Any) -> tuple[Any, Any]:
    """(power, rest) with e^x = power * (1 + rest), for x up to 0."""
    x = UNDERFLOW if x < UNDERFLOW else x
    rounded = F32(x * LOG2_E + ROUNDER)
    n = rounded - ROUNDER
    r = x - n * LN2_HIGH - n * LN2_LOW
    rest = r + r * r * (C2 + r * (C3 + r * (C4 + r * (C5 + r * (C6 + r * C7)))))
    return np.int32(rounded.view(np.int32) << 23).view(F32), rest


@helper
def _tanh(x: Any) -> Any:
    power, rest = _exp_parts(-TWO * abs(x))
    below_one = power * rest + (power - ONE)
    return np.copysign(below_one / (below_one + TWO), x)


@helper
def weigh(address: int, count: int, scale: Any, softcap: Any) -> tuple[Any, Any]:
    """In place, in a row with room for whole vectors. Returns the top score and the sum of the weights."""
    row, steps = floats(address), -(-count // LANES)
    for i in range(steps * LANES):
        row[i] = row[i] * scale if i < count else F32(-np.inf)
    if softcap:
        for i in range(count):
            row[i] = _tanh(row[i] / softcap) * softcap
    top = largest(address, steps)
    for i in range(steps * LANES):
        power, rest = _exp_parts(row[i] - top)
        row[i] = power * (ONE + rest)
    return top, total(address, steps)
