"""What `experts` adds to `linear`: finding the tokens of each expert, and adding up their outputs.

A *pair* is a token and one of its slots, numbered token * slots + slot. The shared experts fill the last
slots. Both projections have a row of output for each pair, and a block multiplies one tile of one expert's
weights by up to `block_m` of its pairs, its *job*. How a block finds its job is schedule:

- "own": there is a job for each pair, and it holds that pair alone.
- "scan": there is a job for each pair. The first pair to name an expert among `block_m` tokens takes the
  others that do, whose blocks leave at once.
- "table": `group_kernel` has listed the jobs.

Order of summation: a token's outputs are weighed and added in slot order, and then the residual.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels import pdl

NO_EXPERT = tl.constexpr(-1)
# A row of the table is a job's expert, its number of pairs, and then those pairs.
HEADER = tl.constexpr(2)


class Routes(NamedTuple):
    """The routing, as every kernel here takes it."""

    ids: Any
    weights: Any  # None in the kernels that do not apply them
    table: Any
    ids_row: int
    ids_slot: int
    weights_row: int
    weights_slot: int
    # From one expert to the next, in a projection's tensors.
    matrix_step: int | None = None
    scale_step: int | None = None  # None where the experts share one scale
    bias_step: int | None = None


@dataclass(frozen=True)
class Routing:
    experts: int  # that an id may name
    top_k: int
    slots: int  # top_k, and the shared experts
    lookup: str
    block_m: int

    @property
    def slot_span(self) -> int:
        return triton.next_power_of_2(self.slots)


@dataclass(frozen=True)
class PairsConfig:
    routing: Routing
    block: int  # pairs that `group_kernel` takes at a time, or columns of a block of `combine_kernel`
    width: int
    pdl: bool


class GroupArgs(NamedTuple):
    table: Any


class CombineArgs(NamedTuple):
    parts: Any
    residual: Any
    out: Any


@triton.jit
def _expert_of(
    r: tl.tuple, token: tl.tensor, slot: tl.tensor, tokens: tl.tensor, c: tl.constexpr
) -> tl.tensor:
    """NO_EXPERT for an id out of range, and past the last token or slot."""
    at = r.ids + token.to(tl.int64) * r.ids_row + slot.to(tl.int64) * r.ids_slot
    # Not through L1, which only a wait brings up to date.
    named = tl.load(at, (token < tokens) & (slot < c.top_k), NO_EXPERT, cache_modifier=".cg")
    expert = tl.where((named >= 0) & (named < c.experts), named, NO_EXPERT).to(tl.int32)
    if c.slots > c.top_k:
        shared = (token < tokens) & (slot >= c.top_k) & (slot < c.slots)
        expert = tl.where(shared, c.experts + slot - c.top_k, expert)
    return expert


@triton.jit
def pair_weight(
    r: tl.tuple, token: tl.tensor, slot: tl.tensor, live: tl.tensor, c: tl.constexpr
) -> tl.tensor:
    at = r.weights + token.to(tl.int64) * r.weights_row + slot.to(tl.int64) * r.weights_slot
    return tl.load(at, live & (slot < c.top_k), 1.0).to(tl.float32)


@triton.jit
def _scan(
    r: tl.tuple, job: tl.tensor, tokens: tl.tensor, index: tl.tensor, slot: tl.tensor, c: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A row is a token, so a pair that repeats an expert of its own token has to run alone."""
    own_token = job // c.slots
    expert = _expert_of(r, own_token, job % c.slots, tokens, c)
    token = (own_token // c.block_m * c.block_m + index)[:, None]
    slot = slot[None, :]
    same = _expert_of(r, token, slot, tokens, c) == expert
    pair = token * c.slots + slot
    before = tl.max(tl.max(tl.where(same & (pair < job), pair, -1), 1), 0)
    alone = before >= own_token * c.slots
    first = tl.min(tl.where(same & ((pair == job) | ~alone), pair, tokens * c.slots), 1)
    live = first < tokens * c.slots
    return tl.where((before < 0) | alone, expert, NO_EXPERT), tl.where(live, first, 0), live


@triton.jit
def find_job(
    r: tl.tuple, job: tl.tensor, tokens: tl.tensor, index: tl.tensor, slot: tl.tensor, c: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A job's expert, or NO_EXPERT if it is empty; its pairs [block_m]; and which of them exist.

    `index` counts up to `block_m` and `slot` up to `slot_span`, in the layouts of the calling kernel.
    """
    if c.lookup == "own":
        return (
            _expert_of(r, job // c.slots, job % c.slots, tokens, c),
            index * 0 + job,
            index == 0,
        )
    elif c.lookup == "scan":
        return _scan(r, job, tokens, index, slot, c)
    else:
        row = r.table + job * (HEADER + c.block_m)
        live = index < tl.load(row + 1, cache_modifier=".cg")
        pairs = tl.load(row + HEADER + index, cache_modifier=".cg")
        return tl.load(row, cache_modifier=".cg"), tl.where(live, pairs, 0), live


@triton.jit(do_not_specialize=["tokens", "jobs"])
def group_kernel(
    p: GroupArgs, s: tl.tuple, tokens: tl.int32, jobs: tl.int32, c: tl.constexpr, r: Routes
) -> None:
    """A block lists one expert's pairs, in ascending order.

    With n pairs of lower experts, expert e starts at job n // block_m + e. That leaves room for every
    partly filled job, so no block needs anything from another, at the price of at most one empty job each.
    """
    pdl.release(c)
    pdl.wait(c)
    routing: tl.constexpr = c.routing
    block_m: tl.constexpr = routing.block_m
    slots: tl.constexpr = routing.slots
    own, index = tl.program_id(0), tl.arange(0, c.block)
    lower = tl.zeros_like(index)
    for start in range(0, tokens * slots, c.block):
        expert = _expert_of(r, (start + index) // slots, (start + index) % slots, tokens, routing)
        lower += ((expert >= 0) & (expert < own)).to(tl.int32)
    ahead = tl.sum(lower)
    first_job = ahead // block_m + own

    count = 0
    for start in range(0, tokens * slots, c.block):
        mine = _expert_of(r, (start + index) // slots, (start + index) % slots, tokens, routing) == own
        place = count + tl.cumsum(mine.to(tl.int32)) - 1
        row = p.table + (first_job + place // block_m) * (HEADER + block_m)
        tl.store(row + HEADER + place % block_m, start + index, mine)
        count += tl.sum(mine.to(tl.int32))

    end = tl.where(own == tl.num_programs(0) - 1, jobs, (ahead + count) // block_m + own + 1)
    for start in range(first_job, end, c.block):
        job = start + index
        left = count - (job - first_job) * block_m
        row = p.table + job * (HEADER + block_m)
        tl.store(row, tl.where(left > 0, own, NO_EXPERT), job < end)
        tl.store(row + 1, left, job < end)


@triton.jit(do_not_specialize=["tokens"])
def combine_kernel(p: CombineArgs, s: tl.tuple, tokens: tl.int32, c: tl.constexpr, r: Routes) -> None:
    """out [tokens, width] from float32 parts [pairs, width]. An id out of range makes its row NaN."""
    pdl.release(c)
    pdl.wait(c)
    routing: tl.constexpr = c.routing
    runs: tl.constexpr = triton.cdiv(c.width, c.block)
    token = (tl.program_id(0) // runs).to(tl.int64)
    column = (tl.program_id(0) % runs * c.block + tl.arange(0, c.block)).to(tl.int64)
    live = column < c.width
    if p.residual is not None:
        residual = tl.load(p.residual + token * s.residual[0] + column * s.residual[1], live, 0.0)
    total = tl.full([c.block], 0.0, tl.float32)
    for i in tl.static_range(tl.constexpr(routing.slots)):
        slot = tl.full([], i, tl.int32)
        part = tl.load(p.parts + (token * routing.slots + i) * c.width + column, live, 0.0)
        weight = 1.0 if r.weights is None else pair_weight(r, token, slot, True, routing)
        known = _expert_of(r, token, slot, tokens, routing) != NO_EXPERT
        total = tl.fma(part, tl.where(known, weight, float("nan")), total)
    if p.residual is not None:
        total += residual.to(tl.float32)
    tl.store(p.out + token * s.out[0] + column * s.out[1], total.to(p.out.dtype.element_ty), live)
