"""Penalties, biases and bans on tokens, and the counts that they need: see `penalty_args`.

Each logit is worked out alone, in float32 operations that round as the CPU's do.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from samebits import draft_args, penalty_args
from samebits.kernels import pdl
from samebits.penalty_args import CountArgs, ProcessArgs

BLOCK = tl.constexpr(1024)
MAX_NODES = tl.constexpr(draft_args.MAX_NODES)
MAX_COUNT = tl.constexpr(penalty_args.MAX_COUNT)
IN_PROMPT, IS_STOP = tl.constexpr(penalty_args.IN_PROMPT), tl.constexpr(penalty_args.IS_STOP)
BIAS_SHIFT, BIAS_MASK = tl.constexpr(penalty_args.BIAS_SHIFT), tl.constexpr(penalty_args.BIAS_MASK)


@dataclass(frozen=True)
class PenaltyConfig:
    vocabulary: int
    pdl: bool


@triton.jit
def _add_path(p: tl.tuple, row: tl.tensor, nodes: tl.tensor, token: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Add to each token's count the drafts that equal it, on the path to this row's node."""
    node = (row % nodes).to(tl.int32)
    if p.mask is None:
        path = tl.full([], -1, tl.int32)
    else:
        path = tl.load(p.mask + row)
    for other in range(1, node + 1):
        draft = tl.load(p.tokens + (row - node + other))
        count += tl.where(token == draft, path >> other & 1, 0)
    return tl.minimum(count, MAX_COUNT)


@triton.jit(do_not_specialize=["nodes"])
def process_kernel(p: ProcessArgs, s: tl.tuple, nodes: tl.tensor, c: tl.constexpr) -> None:
    """Axis 0 counts the rows, and axis 1 the blocks of the vocabulary."""
    pdl.release(c)
    pdl.wait(c)
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = token < c.vocabulary
    x = tl.load(p.logits + row * s.logits[0] + token, live, 0.0)
    if tl.load(p.processed + row * s.processed[0]) != 0:
        slot = tl.load(p.slot + row * s.slot[0]).to(tl.int64)
        word = tl.load(p.words + slot * c.vocabulary + token, live, 0)
        count = word & MAX_COUNT
        if p.tokens is not None:
            count = _add_path(p, row, nodes, token, count)
        bias = word >> BIAS_SHIFT & BIAS_MASK
        x += tl.load(p.biases + slot * s.biases[0] + bias, bias > 0, 0.0)

        repetition = tl.load(p.repetition_penalty + row * s.repetition_penalty[0])
        repetition = tl.where((count > 0) | (word & IN_PROMPT != 0), repetition, 1.0)
        x = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition)
        x -= tl.load(p.frequency_penalty + row * s.frequency_penalty[0]) * count.to(tl.float32)
        x -= tl.where(count > 0, tl.load(p.presence_penalty + row * s.presence_penalty[0]), 0.0)

        too_short = tl.load(p.length + row * s.length[0]) < tl.load(p.min_length + row * s.min_length[0])
        x = tl.where(too_short & (word & IS_STOP != 0), float("-inf"), x)
    if p.allowed is not None:
        index = tl.load(p.allowed_row + row * s.allowed_row[0]).to(tl.int64)
        bits = tl.load(p.allowed + index * s.allowed[0] + (token >> 5), live & (index >= 0), -1)
        x = tl.where((bits >> (token & 31) & 1) != 0, x, float("-inf"))
    tl.store(p.out + row * s.out[0] + token, x, live)


@triton.jit(do_not_specialize=["nodes"])
def count_kernel(p: CountArgs, s: tl.tuple, nodes: tl.tensor, c: tl.constexpr) -> None:
    """A warp to a sequence. Lanes that hold the same token all store the same word."""
    pdl.release(c)
    pdl.wait(c)
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, MAX_NODES)
    processed = tl.load(p.processed + row * s.processed[0]) != 0
    token = tl.load(p.tokens + row * s.tokens[0] + lane * s.tokens[1], lane < nodes, -1)
    live = processed & (token >= 0) & (token < c.vocabulary)
    at = p.words + tl.load(p.slot + row * s.slot[0]).to(tl.int64) * c.vocabulary + token
    word = tl.load(at, live, 0)
    times = tl.sum((token[:, None] == token[None, :]).to(tl.int32), 1)
    # Every lane must have read its word before any other stores it.
    tl.debug_barrier()
    tl.store(at, word + tl.minimum(times, MAX_COUNT - (word & MAX_COUNT)), live)
