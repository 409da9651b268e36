"""Drafts with no weights, from a sequence's own tokens and from what the model lately ranked after a token.

Drafts grow from the last token, the cheapest first. A cost is -log2 of a rough chance, in quarters of a bit,
and adds up along a path. The children of a node are its token's candidates and, if the path so far copies the
best earlier match of the sequence's end, the next token of that copy.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from samebits import draft_args
from samebits.draft_args import LearnArgs, ProposeArgs
from samebits.kernels import pdl
from samebits.kernels.drafts.paths import MAX_NODES, place_in
from samebits.kernels.ranking import LOWEST, float_of, order_of
from samebits.kernels.reductions import pick

SUFFIX, HISTORY = tl.constexpr(draft_args.SUFFIX), tl.constexpr(draft_args.HISTORY)
CANDIDATES, CHILDREN = tl.constexpr(draft_args.CANDIDATES), tl.constexpr(draft_args.CANDIDATES + 1)
NEVER = tl.constexpr(1 << 20)
SEARCH_BLOCK = tl.constexpr(1024)
# A row of logits is read as up to 512 lines, a few at a time.
COLUMNS, LINES, LINE_BITS = tl.constexpr(2048), tl.constexpr(4), tl.constexpr(511)


@dataclass(frozen=True)
class LookupConfig:
    page_size: int
    vocabulary: int
    pdl: bool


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


@triton.jit
def _child_costs(children: tl.tensor, copy: tl.tensor, matched: tl.tensor) -> tl.tensor:
    """For the candidates and then the copy, which counts only after some `matched` tokens."""
    rank = tl.arange(0, CHILDREN)
    guessed = tl.where((matched > 0) & (children == copy), NEVER, 24 - 34 // (rank + 2) + matched * 3 // 2)
    return tl.where(rank < CANDIDATES, guessed, tl.where(matched > 0, 10 // tl.maximum(matched, 1), NEVER))


@triton.jit(do_not_specialize=["nodes"])
def propose_kernel(p: ProposeArgs, s: tl.tuple, nodes: tl.tensor, c: tl.constexpr) -> None:
    """A block to a sequence. Of equal costs, the earlier node's and then the earlier child's goes first."""
    pdl.release(c)
    pdl.wait(c)
    row = tl.program_id(0).to(tl.int64)
    token, length = tl.load(p.last + row * s.last[0]), tl.load(p.lengths + row * s.lengths[0])
    matched, period = _best_match(p, s, row, token, length, c)
    lane, rank = tl.arange(0, MAX_NODES), tl.arange(0, CHILDREN)
    # A copy that reaches the present goes round again, as a loop would.
    at = length - period + 1 + lane % period
    copies = tl.where(at == length, token, _recall(p, s, row, at, (at < length) & (matched > 0), c))

    edge = lane[:, None] * CHILDREN + rank[None, :]
    costs, offered = tl.full(edge.shape, NEVER, tl.int32), tl.zeros(edge.shape, tl.int32)
    tokens, depths, masks = token + lane * 0, lane * 0, lane * 0 + 1
    cost, depth, copying = length * 0, length * 0, matched > 0
    for node in range(1, nodes):
        copy = pick(copies, lane == depth)
        children = tl.load(p.candidates + token * CANDIDATES + rank, rank < CANDIDATES, copy)
        added = cost + _child_costs(children, copy, tl.where(copying, matched + depth, 0))
        newest = (lane == node - 1)[:, None]
        costs = tl.where(newest, added[None, :], NEVER if p.mask is None else costs)
        offered = tl.where(newest, children[None, :], offered)

        key = tl.min(costs * (MAX_NODES * CHILDREN) + edge)
        cost, taken = key // (MAX_NODES * CHILDREN), key % (MAX_NODES * CHILDREN)
        costs, token = tl.where(edge == taken, NEVER, costs), pick(offered, edge == taken)
        parent, copying = lane == taken // CHILDREN, taken % CHILDREN == CANDIDATES
        depth = pick(depths, parent) + 1
        tokens, depths = tl.where(lane == node, token, tokens), tl.where(lane == node, depth, depths)
        if p.mask is not None:
            masks = tl.where(lane == node, pick(masks, parent) | 1 << lane, masks)
    tl.store(p.tokens + row * nodes + lane, tokens, lane < nodes)
    if p.mask is not None:
        tl.store(p.mask + row * nodes + lane, masks, lane < nodes)


@triton.jit
def _likeliest(logits: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """Nearly the best tokens of a row: close logits may swap, and ids COLUMNS apart hide each other.

    The low bits of a logit give way to its line, so that a plain maximum also says where it was.
    """
    line, column, rank = tl.arange(0, LINES)[:, None], tl.arange(0, COLUMNS), tl.arange(0, CHILDREN)
    tops = tl.full([COLUMNS], float("-inf"), tl.float32)
    for first in tl.range(0, triton.cdiv(c.vocabulary, COLUMNS), LINES, num_stages=4):
        token = (first + line) * COLUMNS + column[None, :]
        bits = tl.load(logits + token, token < c.vocabulary, -1e38).to(tl.int32, bitcast=True)
        tops = tl.maximum(tops, tl.max((bits & ~LINE_BITS | first + line).to(tl.float32, bitcast=True), 0))
    keys, best = order_of(tops), rank * 0
    for place in range(CANDIDATES):
        key = tl.max(keys)
        found = tl.min(tl.where(keys == key, column, COLUMNS))
        best = tl.where(
            rank == place, (float_of(key).to(tl.int32, bitcast=True) & LINE_BITS) * COLUMNS + found, best
        )
        keys = tl.where(column == found, LOWEST, keys)
    return tl.minimum(best, c.vocabulary - 1)


@triton.jit(do_not_specialize=["nodes"])
def learn_kernel(p: LearnArgs, s: tl.tuple, nodes: tl.tensor, c: tl.constexpr) -> None:
    """A block to a token. Where blocks have the same token, any mix of their candidates will do."""
    pdl.release(c)
    pdl.wait(c)
    index = tl.program_id(0).to(tl.int64)
    row, depth = index // nodes, (index % nodes).to(tl.int32)
    length, token = tl.load(p.seq_lens + row * s.seq_lens[0]), tl.load(p.tokens + index * s.tokens[0])
    node = 0 if p.paths is None else tl.load(p.paths + row * s.paths[0] + depth * s.paths[1])
    kept = (length > 0) & (node >= 0)
    written = tl.load(p.tokens + (row * nodes + node) * s.tokens[0], kept)
    tl.store(_slot(p, s, row, length - nodes + depth, kept, c), written, kept)
    if p.logits is not None:
        rank = tl.arange(0, CHILDREN)
        best = _likeliest(p.logits + index * s.logits[0], c)
        tl.store(p.candidates + token * CANDIDATES + rank, best, (rank < CANDIDATES) & (length > 0))
