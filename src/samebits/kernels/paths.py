"""The path of right drafts through a chain or tree, and the move of its keys to where decoding has them."""

from dataclasses import dataclass

import triton
import triton.language as tl

from samebits import draft_args
from samebits.draft_args import AcceptArgs, MoveArgs
from samebits.kernels import pdl
from samebits.kernels.bits import count_bits, find_bit

MAX_NODES, OUTCOME_WORDS = tl.constexpr(draft_args.MAX_NODES), tl.constexpr(draft_args.OUTCOME_WORDS)


@dataclass(frozen=True)
class PathsConfig:
    pdl: bool
    heads: int = 0
    page_size: int = 0
    words: int = 0


@triton.jit
def place_in(pages: tl.tensor, at: tl.tensor, live: tl.tensor, size: tl.constexpr) -> tl.tuple:
    """The page of each position in one sequence's table, and its place in that page."""
    return tl.load(pages + at // size, live, 0).to(tl.int64), at % size


@triton.jit(do_not_specialize=["nodes"])
def accept_kernel(p: AcceptArgs, s: tl.tuple, nodes: tl.tensor, c: tl.constexpr) -> None:
    """A warp to a sequence."""
    pdl.release(c)
    pdl.wait(c)
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, MAX_NODES)
    first, own = row * nodes, 1 << lane.to(tl.uint32)
    length = tl.load(p.lengths + row * s.lengths[0])
    if p.mask is None:
        masks = own | own - 1
    else:
        masks = tl.load(p.mask + first + lane, lane < nodes, 1).to(tl.uint32)
    depths = count_bits(masks) - 1
    drafted = (lane > 0) & (lane < nodes)
    wanted = tl.load(p.picks + (first + find_bit((masks,), depths - 1)) * s.picks[0], drafted)
    wrong = tl.sum(tl.where(drafted & (tl.load(p.tokens + first + lane, drafted) != wanted), own, 0))
    key = tl.max(tl.where((lane < nodes) & (masks & wrong == 0), depths * MAX_NODES + lane, 0))
    depth, kept = key // MAX_NODES, lane <= key // MAX_NODES

    path = find_bit((tl.sum(tl.where(lane == key % MAX_NODES, masks, 0)),), lane)
    picked = p.picks + (first + path) * s.picks[0]
    tokens, out = tl.load(picked, kept, -1), p.outcomes + (first + lane) * OUTCOME_WORDS
    tl.store(out, tokens, lane < nodes)
    tl.store(out + 1, tl.load(picked + s.picks[1], kept, 0), lane < nodes)
    tl.store(out + 2, tl.where(kept, path, -1), lane < nodes)
    tl.store(p.last + row * s.last[0] + lane * 0, tokens, lane == depth)
    tl.store(p.lengths + row * s.lengths[0], length + depth + 1, length > 0)


@triton.jit(do_not_specialize=["nodes"])
def move_kernel(p: MoveArgs, s: tl.tuple, nodes: tl.tensor, c: tl.constexpr) -> None:
    """Axis 0 counts the heads of all planes, and axis 1 the sequences."""
    pdl.release(c)
    pdl.wait(c)
    plane, head = (tl.program_id(0) // c.heads).to(tl.int64), tl.program_id(0) % c.heads
    row, depth = tl.program_id(1).to(tl.int64), tl.arange(0, MAX_NODES)
    cached = tl.load(p.seq_lens + row * s.seq_lens[0]) - nodes
    node = tl.load(p.paths + row * s.paths[0] + depth * s.paths[1], depth < nodes, -1)
    moves, table = (node > depth) & (cached >= 0), p.page_table + row * s.page_table[0]
    word = tl.arange(0, triton.next_power_of_2(c.words))[None, :]
    start = p.cache + plane * s.cache[0] + head * (c.page_size * c.words) + word
    page, offset = place_in(table, cached + node, moves, c.page_size)
    wanted = moves[:, None] & (word < c.words)
    words = tl.load(start + (page * s.cache[1] + offset * c.words)[:, None], wanted)
    page, offset = place_in(table, cached + depth, moves, c.page_size)
    # One key's new place may be another's old one.
    tl.debug_barrier()
    tl.store(start + (page * s.cache[1] + offset * c.words)[:, None], words, wanted)
