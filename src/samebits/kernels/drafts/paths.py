"""The path of right drafts through a chain or tree, and the move of its keys to where decoding has them."""

from dataclasses import dataclass

import triton
import triton.language as tl

from samebits import draft_args
from samebits.draft_args import AcceptArgs, BranchArgs, MoveArgs
from samebits.kernels import pdl
from samebits.kernels.bits import count_bits, find_bit
from samebits.kernels.reductions import pick

MAX_NODES, OUTCOME_WORDS = tl.constexpr(draft_args.MAX_NODES), tl.constexpr(draft_args.OUTCOME_WORDS)
KEY_FACTOR = tl.constexpr(draft_args.KEY_FACTOR)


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


@triton.jit
def _ancestors(p: tl.tuple, first: tl.tensor, nodes: tl.tensor) -> tl.tensor:
    """For each of a sequence's nodes, a bit for itself and for each node above it."""
    node = tl.arange(0, MAX_NODES)
    if p.mask is None:
        own = 1 << node.to(tl.uint32)
        return own | own - 1
    else:
        return tl.load(p.mask + first + node, node < nodes, 1).to(tl.uint32)


@triton.jit(do_not_specialize=["nodes"])
def branch_kernel(p: BranchArgs, s: tl.tuple, nodes: tl.tensor, c: tl.constexpr) -> None:
    """A warp to a sequence. A parent comes before its children, so a path is hashed in the nodes' order."""
    pdl.release(c)
    pdl.wait(c)
    first, node = tl.program_id(0).to(tl.int64) * nodes, tl.arange(0, MAX_NODES)
    masks, live = _ancestors(p, first, nodes), node < nodes
    lengths, keys = p.lengths + (first + node) * s.lengths[0], p.keys + (first + node) * s.keys[0]
    key, tokens = tl.load(keys, live), tl.load(p.tokens + first + node, live, 0)
    for other in range(nodes):
        on_path = masks >> tl.cast(other, tl.uint32) & 1 == 1
        key = tl.where(on_path, key * KEY_FACTOR + pick(tokens, node == other), key)
    tl.store(keys, key, live)
    tl.store(lengths, tl.load(lengths, live) + count_bits(masks), live)


@triton.jit(do_not_specialize=["nodes"])
def accept_kernel(p: AcceptArgs, s: tl.tuple, nodes: tl.tensor, c: tl.constexpr) -> None:
    """A warp to a sequence."""
    pdl.release(c)
    pdl.wait(c)
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, MAX_NODES)
    first, own = row * nodes, 1 << lane.to(tl.uint32)
    length = tl.load(p.lengths + row * s.lengths[0])
    masks = _ancestors(p, first, nodes)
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
    tl.store(p.keys + row * s.keys[0], tl.load(p.node_keys + (first + key % MAX_NODES) * s.node_keys[0]))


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
