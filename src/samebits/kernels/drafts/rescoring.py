"""A shortlist of each row's likeliest tokens, and their logits from the model's own head."""

from dataclasses import dataclass

import triton
import triton.language as tl

from samebits import draft_args
from samebits.draft_args import RescoreArgs, ShortlistArgs
from samebits.kernels import pdl

SHORTLIST = tl.constexpr(draft_args.SHORTLIST)
# A block's share of the shortlist, and how many tokens it takes at a time for each place.
PLACES, DEPTH = tl.constexpr(8), tl.constexpr(1024)


@dataclass(frozen=True)
class RescoreConfig:
    width: int  # of a row of logits, or of the head
    pdl: bool
    eps: float = 0.0


@triton.jit
def shortlist_kernel(p: ShortlistArgs, s: tl.tuple, c: tl.constexpr) -> None:
    """Axis 0 counts the rows, and axis 1 the shares of a shortlist."""
    pdl.release(c)
    pdl.wait(c)
    row, place = tl.program_id(0).to(tl.int64), tl.program_id(1) * PLACES + tl.arange(0, PLACES)
    best, winner = tl.full([PLACES], float("-inf"), tl.float32), tl.zeros([PLACES], tl.int32)
    for first in range(0, triton.cdiv(c.width, SHORTLIST), DEPTH):
        token = (first + tl.arange(0, DEPTH))[:, None] * SHORTLIST + place[None, :]
        x = tl.load(p.logits + row * s.logits[0] + token, token < c.width, float("-inf"))
        top = tl.max(x, 0)
        winner = tl.where(top > best, tl.min(tl.where(x == top[None, :], token, c.width - 1), 0), winner)
        best = tl.maximum(best, top)
    tl.store(p.tokens + row * SHORTLIST + place, winner)


@triton.jit
def rescore_kernel(p: RescoreArgs, s: tl.tuple, c: tl.constexpr) -> None:
    """A block to a place of a row's shortlist."""
    pdl.release(c)
    pdl.wait(c)
    index, column = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(c.width))
    row, live = index // SHORTLIST, column < c.width
    x = tl.load(p.hidden + row * s.hidden[0] + column, live, 0.0).to(tl.float32)
    gain = tl.load(p.norm_weight + column, live, 0.0).to(tl.float32)
    weight = tl.load(p.head_rows + index * s.head_rows[0] + column, live, 0.0).to(tl.float32)
    logit = tl.sum(x * gain * weight) * tl.rsqrt(tl.sum(x * x) / c.width + c.eps)
    tl.store(p.logits + row * s.logits[0] + tl.load(p.tokens + index), logit)
