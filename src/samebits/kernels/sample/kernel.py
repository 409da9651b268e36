"""Gumbel-max sampling and log-probabilities over rows of logits.

`survey_kernel` spreads over the GPU and sums up each block of 128 logits. `pick_kernel` then has a row to
a block, and reads again only the blocks whose largest logit can matter. Probability masses are added as
integers, so no order of summation exists.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.reductions import exponent_base, largest, unit_sum
from samebits.kernels.sample.noise import gumbel

BLOCK = tl.constexpr(128)
SURVEY_BLOCKS = tl.constexpr(8)
GATHER_BLOCKS = tl.constexpr(32)
# The planes of `blocks` [rows, PLANES, blocks]: the largest logit, the raw and tempered masses under it,
# the largest noisy logit and its token, and the list of blocks in play.
TOP = tl.constexpr(0)
RAW_MASS = tl.constexpr(1)
MASS = tl.constexpr(2)
BEST = tl.constexpr(3)
BEST_TOKEN = tl.constexpr(4)
LISTED = tl.constexpr(5)
PLANES = 6
# A mass of 1 as an integer. The most tokens allowed, 2^20, still sum within 63 bits.
UNIT = tl.constexpr(float(1 << 40))


class SampleArgs(NamedTuple):
    """The tensors of one call. The fields from `temperature` to `tempered` are those of `SETTINGS`."""

    logits: Any
    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any
    seed: Any
    sample_index: Any
    position: Any
    tempered: Any
    given: Any  # tokens to score, in place of picking
    tokens: Any
    logprobs: Any
    blocks: Any  # scratch for the planes above


@dataclass(frozen=True)
class SampleConfig:
    vocabulary: int
    blocks: int
    pdl: bool


class LogitsRow(NamedTuple):
    """One row's logits, its part of the scratch, and its settings."""

    logits: Any
    stride: Any
    blocks: Any
    temperature: Any  # 0 when greedy
    inverse_temperature: Any  # 1 when greedy
    seed: Any
    sample_index: Any
    position: Any


@triton.jit
def _setting(values: tl.tensor | None, strides: tl.tuple, row: tl.tensor, default: tl.constexpr) -> tl.tensor:
    if values is None:
        return tl.full([], default, tl.float32 if isinstance(default, float) else tl.int32)
    else:
        return tl.load(values + row * strides[0])


@triton.jit
def _open_row(p: tl.tuple, s: tl.tuple, row: tl.tensor, c: tl.constexpr) -> tl.tuple:
    temperature = _setting(p.temperature, s.temperature, row, 0.0)
    return LogitsRow(
        p.logits + row * s.logits[0],
        tl.cast(s.logits[1], tl.int64),
        p.blocks + row * ((LISTED + 1) * c.blocks),
        temperature,
        tl.div_rn(1.0, tl.where(temperature == 0, 1.0, tl.maximum(temperature, 1e-30))),
        _setting(p.seed, s.seed, row, 0),
        _setting(p.sample_index, s.sample_index, row, 0),
        _setting(p.position, s.position, row, 0),
    )


@triton.jit
def _load_blocks(r: tl.tuple, block: tl.tensor, c: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    token = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    return token, tl.load(r.logits + token * r.stride, token < c.vocabulary, float("-inf")).to(tl.float32)


@triton.jit
def _noisy(r: tl.tuple, token: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.fma(gumbel(r.seed, r.sample_index, r.position, token), r.temperature, x)


@triton.jit
def _winner(
    key: tl.tensor, token: tl.tensor, axis: tl.constexpr, c: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the largest key along an axis, and the lowest token that has it."""
    best = tl.max(key, axis, keep_dims=True)
    return tl.max(best, axis), tl.min(tl.where(key == best, token, c.vocabulary - 1), axis)


@triton.jit
def survey_kernel(p: SampleArgs, s: tl.tuple, c: tl.constexpr) -> None:
    pdl.release(c)
    pdl.wait(c)
    runs: tl.constexpr = triton.cdiv(c.blocks, SURVEY_BLOCKS)
    r = _open_row(p, s, (tl.program_id(0) // runs).to(tl.int64), c)
    block = tl.program_id(0) % runs * SURVEY_BLOCKS + tl.arange(0, SURVEY_BLOCKS)
    token, x = _load_blocks(r, block, c)
    at, live = r.blocks + block, block < c.blocks
    top = largest(x, 1)
    below = x - exponent_base(top)[:, None]
    tl.store(at + TOP * c.blocks, top, live)
    tl.store(at + RAW_MASS * c.blocks, unit_sum(tl.exp(below)), live)
    tl.store(at + MASS * c.blocks, unit_sum(tl.exp(below * r.inverse_temperature)), live)
    if p.given is None:
        if r.temperature > 0:
            x = _noisy(r, token, x)
        best, winner = _winner(x, token, 1, c)
        tl.store(at + BEST * c.blocks, best, live)
        tl.store(at + BEST_TOKEN * c.blocks, winner.to(tl.float32), live)


@triton.jit
def _plane(r: tl.tuple, plane: tl.constexpr, padding: tl.constexpr, c: tl.constexpr) -> tl.tensor:
    block = tl.arange(0, triton.next_power_of_2(c.blocks))
    return tl.load(r.blocks + plane * c.blocks + block, block < c.blocks, padding)


@triton.jit
def _fixed_point(mass: tl.tensor) -> tl.tensor:
    return (mass * UNIT).to(tl.int64)


@triton.jit
def _list_blocks(r: tl.tuple, tops: tl.tensor, floor: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """List the blocks that have a finite logit of at least `floor`, and count them."""
    block = tl.arange(0, tops.shape[0])
    wanted = ((tops >= floor) & (tops > float("-inf"))).to(tl.int32)
    tl.debug_barrier()
    tl.store(r.blocks + LISTED * c.blocks + tl.cumsum(wanted, 0) - 1, block.to(tl.float32), wanted > 0)
    tl.debug_barrier()
    return tl.sum(wanted)


@triton.jit
def _load_listed(
    r: tl.tuple, start: tl.tensor, count: tl.tensor, c: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    index = start + tl.arange(0, GATHER_BLOCKS)
    block = tl.load(r.blocks + LISTED * c.blocks + index, index < count, float(c.blocks))
    return _load_blocks(r, block.to(tl.int32), c)


@triton.jit
def _unrank(rank: tl.tensor) -> tl.tensor:
    """Return the float32 with this rank among all floats, from -inf up. Ranks past +inf give NaN."""
    rank = tl.maximum(rank, tl.full([], 0x007FFFFF, tl.uint32))
    flip = tl.where(rank >> 31 == 1, tl.full([], 0x80000000, tl.uint32), tl.full([], 0xFFFFFFFF, tl.uint32))
    return (rank ^ flip).to(tl.float32, bitcast=True)


@triton.jit
def _kth_largest(r: tl.tuple, tops: tl.tensor, k: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """Return the kth largest logit, by bisecting on its bits.

    A rough search among the blocks' maxima bounds it from below, and an exact one follows in those blocks.
    """
    one = tl.full([], 1, tl.uint32)
    rank = one * 0
    for bit in range(16):
        trial = rank | one << (31 - bit)
        rank = tl.where(tl.sum((tops >= _unrank(trial)).to(tl.int32)) >= k, trial, rank)
    count = _list_blocks(r, tops, _unrank(rank), c)
    rank = one * 0
    for bit in range(32):
        trial = rank | one << (31 - bit)
        reached = tl.zeros([GATHER_BLOCKS, BLOCK], tl.int32)
        for start in range(0, count, GATHER_BLOCKS):
            reached += (_load_listed(r, start, count, c)[1] >= _unrank(trial)).to(tl.int32)
        rank = tl.where(tl.sum(reached) >= k, trial, rank)
    return _unrank(rank)


@triton.jit
def _over(x: tl.tensor, floor: tl.tensor, strictly: tl.constexpr) -> tl.tensor:
    return x > floor if strictly else x >= floor


@triton.jit
def _mass_over(
    r: tl.tuple, tops: tl.tensor, top: tl.tensor, floor: tl.tensor, strictly: tl.constexpr, c: tl.constexpr
) -> tl.tensor:
    count = _list_blocks(r, tops, floor, c)
    mass = tl.zeros([GATHER_BLOCKS, BLOCK], tl.int64)
    for start in range(0, count, GATHER_BLOCKS):
        _, x = _load_listed(r, start, count, c)
        mass += _fixed_point(
            tl.where(_over(x, floor, strictly), tl.exp((x - top) * r.inverse_temperature), 0.0)
        )
    return tl.sum(mass)


@triton.jit
def _winner_over(
    r: tl.tuple, tops: tl.tensor, floor: tl.tensor, strictly: tl.constexpr, c: tl.constexpr
) -> tl.tensor:
    count = _list_blocks(r, tops, floor, c)
    best = tl.full([GATHER_BLOCKS, BLOCK], float("-inf"), tl.float32)
    winner = tl.zeros([GATHER_BLOCKS, BLOCK], tl.int32)
    for start in range(0, count, GATHER_BLOCKS):
        token, x = _load_listed(r, start, count, c)
        key = tl.where(_over(x, floor, strictly), _noisy(r, token, x), float("-inf"))
        winner = tl.where(key > best, token, winner)
        best = tl.maximum(key, best)
    return _winner(tl.ravel(best), tl.ravel(winner), 0, c)[1]


@triton.jit
def _logit(r: tl.tuple, token: tl.tensor, c: tl.constexpr) -> tl.tensor:
    return tl.load(r.logits + token * r.stride, (token >= 0) & (token < c.vocabulary), float("nan")).to(
        tl.float32
    )


@triton.jit
def _filter(
    p: tl.tuple,
    s: tl.tuple,
    r: tl.tuple,
    row: tl.tensor,
    token: tl.tensor,
    tops: tl.tensor,
    top: tl.tensor,
    mass: tl.tensor,
    c: tl.constexpr,
) -> tl.tensor:
    """Return the winner among the tokens that pass the filters, given the winner among all.

    Every filter keeps the logits from some value up. So a winner that fails rules out all below it,
    and one that passes is the answer, whether or not that value is known.
    """
    top_k = _setting(p.top_k, s.top_k, row, 0)
    top_p = _setting(p.top_p, s.top_p, row, 1.0)
    floor = tl.fma(tl.log(_setting(p.min_p, s.min_p, row, 0.0)), r.temperature, top)
    if (top_k > 0) & (top_k < c.vocabulary):
        kth = _kth_largest(r, tops, top_k, c)
        floor = tl.maximum(floor, kth)
        if top_p < 1:
            mass = _mass_over(r, tops, top, kth, False, c)
    if _logit(r, token, c) < floor:
        token = _winner_over(r, tops, floor, False, c)
    if p.top_p is not None:
        limit = (mass.to(tl.float64) * top_p.to(tl.float64)).to(tl.int64)
        searching = top_p < 1
        while searching:
            x = _logit(r, token, c)
            searching = _mass_over(r, tops, top, x, True, c) >= tl.maximum(limit, 1)
            if searching:
                token = _winner_over(r, tops, x, True, c)
    return token


@triton.jit
def pick_kernel(p: SampleArgs, s: tl.tuple, c: tl.constexpr) -> None:
    pdl.release(c)
    pdl.wait(c)
    row = tl.program_id(0).to(tl.int64)
    r = _open_row(p, s, row, c)
    tops = _plane(r, TOP, float("-inf"), c)
    raw_masses, masses = _plane(r, RAW_MASS, 0.0, c), _plane(r, MASS, 0.0, c)
    if p.given is None:
        best, winners = _plane(r, BEST, float("-inf"), c), _plane(r, BEST_TOKEN, 0.0, c).to(tl.int32)
        _, token = _winner(best, winners, 0, c)
        token = tl.minimum(token, c.vocabulary - 1)
    else:
        token = tl.load(p.given + row * s.given[0])
    top = largest(tops, 0)
    mass = tl.sum(_fixed_point(masses * tl.exp((tops - top) * r.inverse_temperature)))

    valid = (tl.abs(top) < float("inf")) & (r.temperature >= 0) & (r.temperature < float("inf"))
    if p.given is None:
        top_p, min_p = _setting(p.top_p, s.top_p, row, 1.0), _setting(p.min_p, s.min_p, row, 0.0)
        valid &= (top_p > 0) & (top_p <= 1) & (min_p >= 0) & (min_p <= 1)
        valid &= _setting(p.top_k, s.top_k, row, 0) >= 0
        if p.top_k is not None or p.top_p is not None or p.min_p is not None:
            if valid & (r.temperature > 0) & (_logit(r, token, c) < top):
                token = _filter(p, s, r, row, token, tops, top, mass, c)
        tl.store(p.tokens + row * s.tokens[0], token)

    below = _logit(r, token, c) - top
    if _setting(p.tempered, s.tempered, row, 0 if p.given is None else 1) != 0:
        below *= r.inverse_temperature
    else:
        mass = tl.sum(_fixed_point(raw_masses * tl.exp(tops - top)))
    logprob = below - tl.log(mass.to(tl.float32) * (1.0 / UNIT))
    tl.store(p.logprobs + row * s.logprobs[0], tl.where(valid, logprob, float("nan")))
