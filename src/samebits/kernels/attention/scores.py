"""The arithmetic around attention's two dots, which gives every kernel the same weights."""

import triton
import triton.language as tl

from samebits.kernels.attention.key_lanes import TILE
from samebits.kernels.attention.softmax_state import LOG2_E, LOWEST, in_parts
from samebits.kernels.conversions import read_scale, widen
from samebits.kernels.gluon import in_gluon
from samebits.kernels.layouts import columns_for, filled_like
from samebits.kernels.reductions import larger, largest, unit_sum


@triton.jit
def _power_below(peak: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the power of two that scales `peak` to the top of FP16's range, and its reciprocal."""
    exponent = tl.maximum(peak.to(tl.int32, bitcast=True) >> 23 & 255, 127 - 60) - 13
    return (254 - exponent << 23).to(tl.float32, bitcast=True), (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def query_parts(p: tl.tuple, pieces: tl.tuple, factor: tl.tensor, c: tl.constexpr) -> tl.tuple:
    """Return the queries, split and typed as the keys are, and each row's factor from dots to scores."""
    if c.parts == 2 and pieces[0].dtype == tl.bfloat16:
        peak = tl.max(tl.abs(pieces[0].to(tl.float32)), 1)
        if len(pieces) == 2:
            peak = tl.maximum(peak, tl.max(tl.abs(pieces[1].to(tl.float32)), 1))
        up, down = _power_below(peak)
        pieces, factor = [x.to(tl.float32) * up[:, None] for x in pieces], factor * down
    parts: tl.tuple = ()
    for i in tl.static_range(len(pieces)):
        parts += in_parts(
            widen(pieces[i], tl.float16 if c.parts == 2 else p.k_cache.dtype.element_ty), c.parts
        )
    return parts, factor


@triton.jit
def score_factor(p: tl.tuple, s: tl.tuple, rows: tl.tuple, c: tl.constexpr) -> tl.tensor:
    """Return the factor from a dot to a base-2 score, or under a soft cap to the argument of tanh."""
    factor = filled_like(rows.token, c.scale * LOG2_E if c.softcap is None else c.scale / c.softcap)
    if p.q_scale is not None:
        factor *= read_scale(
            p.q_scale, rows.token.to(tl.int64) * s.q_scale[0] + rows.head * s.q_scale[1], rows.live
        )
    if p.k_scale is not None and not c.k_by_token:
        factor *= read_scale(p.k_scale, rows.head // c.group * s.k_scale[2], rows.live)
    return factor


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero, the form with an exponential would lose its digits to the subtraction."""
    square = x * x
    series = tl.fma(square, tl.fma(square, tl.fma(square, -17.0 / 315.0, 2.0 / 15.0), -1.0 / 3.0), 1.0)
    return tl.where(tl.abs(x) < 0.2, x * series, 1.0 - 2.0 / (tl.exp2(x * (2.0 * LOG2_E)) + 1.0))


@triton.jit
def to_scores(dots: tl.tensor, factor: tl.tensor, k_scale: tl.tensor, c: tl.constexpr) -> tl.tensor:
    scores = dots * factor[:, None]
    if c.k_by_token:
        scores *= k_scale[None, :]
    if c.softcap is not None:
        scores = _tanh(scores) * (c.softcap * LOG2_E)
    return scores


@triton.jit
def needs_mask(reader: tl.tuple, tile: tl.tensor) -> tl.tensor:
    return (tile * TILE < reader.all_low) | (tile * TILE + TILE > reader.all_high)


@triton.jit
def seen_keys(rows: tl.tuple, tile: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """Whether each row sees each key of a tile."""
    key, start = columns_for(rows.high, TILE), tile * TILE
    if in_gluon():
        # These bits are the same in all of a thread's keys. The others are constants, and take no registers.
        key, start = key & ~6, start + (key & 6)
    seen = key < rows.high[:, None] - start
    if c.window is not None or c.chunk is not None:
        seen &= key >= rows.low[:, None] - start
    return seen


@triton.jit
def weigh(row_max: tl.tensor, row_sum: tl.tensor, scores: tl.tensor) -> tl.tuple:
    """Return a lane's new maximum and denominator, the tile's weights, and the factor for the old acc."""
    new_max = larger(larger(row_max, LOWEST), largest(scores, 1))
    weights = tl.exp2(scores - new_max[:, None])
    kept = tl.exp2(row_max - new_max)
    return new_max, tl.fma(row_sum, kept, unit_sum(weights)), weights, kept


@triton.jit
def scale_weights(weights: tl.tensor, kept: tl.tensor, scales: tl.tensor) -> tl.tuple:
    """Put V's `scales`, which are zero for unseen keys, into the weights. They may be one row for all.

    The weights become FP16, so the dot is done in units of the largest scale that a row sees. Returns the
    weights and the old acc's factor in those units, and the unit.
    """
    up, down = _power_below(tl.max(tl.abs(scales), 1))
    return weights * (scales * up[:, None]), kept * up, tl.broadcast(down, kept)[0]
