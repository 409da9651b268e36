"""Drafts with no weights: a copy of what followed the best earlier match of a sequence's end."""

from dataclasses import dataclass

import triton
import triton.language as tl

from samebits import draft_args
from samebits.draft_args import LearnArgs, ProposeArgs
from samebits.kernels import pdl
from samebits.kernels.drafts.paths import MAX_NODES, place_in

SUFFIX, HISTORY = tl.constexpr(draft_args.SUFFIX), tl.constexpr(draft_args.HISTORY)
SEARCH_BLOCK = tl.constexpr(1024)


@dataclass(frozen=True)
class LookupConfig:
    page_size: int
    pdl: bool
    vocabulary: int = 0


@triton.jit
def _slot(
    p: tl.tuple, s: tl.tuple, row: tl.tensor, at: tl.tensor, live: tl.tensor, c: tl.constexpr
) -> tl.tensor:
    page, offset = place_in(p.page_table + row * s.page_table[0], at, live, c.page_size)
    return p.history + page * c.page_size + offset


@triton.jit
def _recall(
    p: tl.tuple, s: tl.tuple, row: tl.tensor, at: tl.tensor, live: tl.tensor, c: tl.constexpr
) -> tl.tensor:
    """The tokens at those positions, and -1 before the first."""
    return tl.load(_slot(p, s, row, at, live & (at >= 0), c), live & (at >= 0), -1)


@triton.jit
def _best_match(
    p: tl.tuple, s: tl.tuple, row: tl.tensor, last: tl.tensor, length: tl.tensor, c: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The most tokens that the sequence's end shares with an earlier place, and how far back that is."""
    ending: tl.tuple = (last,)
    for age in tl.static_range(1, SUFFIX):
        ending += (_recall(p, s, row, length - age, length > 0, c),)
    best = tl.zeros([SEARCH_BLOCK], tl.int32)
    for start in range(0, tl.minimum(length, HISTORY), SEARCH_BLOCK):
        back = start + tl.arange(0, SEARCH_BLOCK)
        at = length - 1 - back
        found = _recall(p, s, row, at, at >= 0, c) == last
        unbroken, matched = found, found.to(tl.int32)
        for age in tl.static_range(1, SUFFIX):
            unbroken &= _recall(p, s, row, at - age, found, c) == ending[age]
            matched += unbroken.to(tl.int32)
        best = tl.maximum(best, matched * HISTORY + (HISTORY - 1 - back))
    key = tl.max(best)
    return key // HISTORY, HISTORY - key % HISTORY


@triton.jit(do_not_specialize=["nodes"])
def propose_kernel(p: ProposeArgs, s: tl.tuple, nodes: tl.tensor, c: tl.constexpr) -> None:
    """A block to a sequence. With no match the drafts count upwards, which spreads them over any experts."""
    pdl.release(c)
    pdl.wait(c)
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, MAX_NODES)
    token, length = tl.load(p.last + row * s.last[0]), tl.load(p.lengths + row * s.lengths[0])
    matched, period = _best_match(p, s, row, token, length, c)
    # A copy that reaches the present goes round again, as a loop would.
    at = length - period + lane % period
    earlier = _recall(p, s, row, at, (matched > 0) & (lane < nodes), c)
    tokens = tl.where(matched > 0, earlier, (token + lane) % c.vocabulary)
    tl.store(p.tokens + row * nodes + lane, tokens, lane < nodes)


@triton.jit(do_not_specialize=["nodes"])
def learn_kernel(p: LearnArgs, s: tl.tuple, nodes: tl.tensor, c: tl.constexpr) -> None:
    """A warp to a sequence."""
    pdl.release(c)
    pdl.wait(c)
    row, depth = tl.program_id(0).to(tl.int64), tl.arange(0, MAX_NODES)
    length, node = tl.load(p.seq_lens + row * s.seq_lens[0]), depth
    if p.paths is not None:
        node = tl.load(p.paths + row * s.paths[0] + depth * s.paths[1], depth < nodes, -1)
    kept = (length > 0) & (depth < nodes) & (node >= 0)
    written = tl.load(p.tokens + (row * nodes + node) * s.tokens[0], kept)
    tl.store(_slot(p, s, row, length - nodes + depth, kept, c), written, kept)
