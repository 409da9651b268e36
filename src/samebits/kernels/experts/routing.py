"""`topk` and `route`, with a block to a row.

A row is spread over `positions` places, with each group of experts padded to `group_positions`. Only the
chosen positions come out of the ranking, and their values are read again, from L1.

Order of summation: softmax's denominator adds the two halves of the positions until one is left, and the
chosen scores, best first, are added the same way.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.ranking import LOWEST, WARP, best_positions, float_of, keys_of, order_of
from samebits.kernels.reductions import exponent_base, halving_sum
from samebits.kernels.softplus import softplus

FLOAT_MAX = tl.constexpr(3.4028234663852886e38)


class RoutingArgs(NamedTuple):
    x: Any
    bias: Any
    out: Any  # the values, or the weights
    indices: Any


@dataclass(frozen=True)
class RoutingConfig:
    width: int
    k: int
    score: str | None  # None for topk
    renormalize: bool
    groups: int
    keep_groups: int
    scale: float
    shared_gate: bool  # x has a column after the `width` that are ranked
    group_positions: int
    positions: int
    warps: int
    releases_early: bool  # let the next kernel start ahead of the wait
    pdl: bool


@triton.jit
def _column(position: tl.tensor, c: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the column of x at each position, and whether there is one."""
    size: tl.constexpr = c.width // c.groups
    if size == c.group_positions or c.groups == 1:
        return position, position < c.width
    else:
        group, member = position // c.group_positions, position % c.group_positions
        return group * size + member, (group < c.groups) & (member < size)


@triton.jit
def _load(row: tl.tensor, stride: tl.tensor, column: tl.tensor, exists: tl.tensor) -> tl.tensor:
    # One element to a load keeps the layout that the ranking counts on, whatever the alignment.
    return tl.load(tl.max_contiguous(row + column.to(tl.int64) * stride, 1), exists, 0)


@triton.jit
def _as_logits(x: tl.tensor, exists: tl.tensor) -> tl.tensor:
    x = x.to(tl.float32)
    return tl.where(exists & (x == x), x, float("-inf"))


@triton.jit
def _score(logits: tl.tensor, base: tl.tensor, share: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """`share` is the reciprocal of softmax's denominator. The cap keeps an infinite logit's score finite."""
    x = tl.minimum(logits, FLOAT_MAX)
    if c.score == "softmax":
        return tl.exp(x - base) * share
    elif c.score == "sigmoid":
        return tl.sigmoid(x)
    else:
        return tl.sqrt(softplus(x))


@triton.jit
def _keep_groups(order: tl.tensor, pairs: tl.constexpr, c: tl.constexpr) -> tl.tensor:
    """Give the lowest order to the experts outside the kept groups.

    Groups are ranked by their best expert, or with `pairs` by the sum of their two best.
    """
    members = tl.reshape(order, [c.positions // c.group_positions, c.group_positions])
    group = tl.arange(0, members.shape[0])
    rank_by = tl.max(members, 1)
    if pairs:
        leads = members == rank_by[:, None]
        second = tl.where(
            tl.sum(leads.to(tl.int32), 1) > 1, rank_by, tl.max(tl.where(leads, LOWEST, members), 1)
        )
        rank_by = tl.where(group < c.groups, order_of(float_of(rank_by) + float_of(second)), LOWEST)
    keys = keys_of(rank_by, group, False)
    if group.shape[0] <= WARP:
        kept = tl.sum((keys[:, None] > keys[None, :]).to(tl.int32), 0) < c.keep_groups
    else:
        last = tl.max(keys)
        for _ in range(c.keep_groups - 1):
            last = tl.max(tl.where(keys < last, keys, keys.dtype.get_int_min_value()))
        kept = keys >= last
    return tl.reshape(tl.where(kept[:, None], members, LOWEST), [c.positions])


@triton.jit
def routing_kernel(p: RoutingArgs, s: tl.tuple, c: tl.constexpr) -> None:
    """`out` and `indices` are contiguous [rows, k], with one more column for a shared gate."""
    biased: tl.constexpr = p.bias is not None
    row = tl.program_id(0).to(tl.int64)
    if c.releases_early:
        pdl.release(c)
    if biased:
        if row == 0:
            pdl.prefetch(p.bias, c.width * s.bias[0], c)
    pdl.wait(c)
    if not c.releases_early:
        pdl.release(c)
    position = tl.arange(0, c.positions)
    column, exists = _column(position, c)
    rank_by = _load(p.x + row * s.x[0], s.x[1], column, exists)
    base, share = 0.0, 1.0
    if c.score is not None:
        rank_by = _as_logits(rank_by, exists)
    if biased:
        bias = _load(p.bias, s.bias[0], column, exists).to(tl.float32)
    if c.score == "softmax":
        base = exponent_base(tl.minimum(float_of(tl.max(order_of(rank_by))), FLOAT_MAX))
        # Otherwise the largest is among the chosen, and renormalising cancels the denominator.
        if biased or not c.renormalize:
            share = 1.0 / tl.maximum(halving_sum(_score(rank_by, base, 1.0, c)), 1.0)
    # With no bias the logits are ranked, since every score rises with its logit.
    if biased:
        rank_by = _score(rank_by, base, share, c) + bias

    order = tl.where(exists, order_of(rank_by), LOWEST)
    if c.groups > 1:
        order = _keep_groups(order, biased, c)
    narrow: tl.constexpr = p.x.dtype.element_ty.primitive_bitwidth == 16 and not biased
    chosen = _column(best_positions(keys_of(order, position, narrow), c.k, c.warps), c)[0]
    slot = tl.arange(0, chosen.shape[0])
    values = _load(p.x + row * s.x[0], s.x[1], chosen, slot < c.k)
    if c.score is not None:
        values = _score(_as_logits(values, slot < c.k), base, share, c)
        if c.renormalize:
            values = tl.div_rn(values, halving_sum(values) + 1e-20)
        values *= c.scale
    first = row * (c.k + 1 if c.shared_gate else c.k)
    tl.store(p.out + first + slot, values, slot < c.k)
    tl.store(p.indices + first + slot, chosen, slot < c.k)
    if c.shared_gate:
        gate = tl.load(p.x + row * s.x[0] + tl.full([], c.width, tl.int64) * s.x[1]).to(tl.float32)
        tl.store(p.out + first + c.k, tl.where(gate == gate, tl.sigmoid(gate), 0.0))
        tl.store(p.indices + first + c.k, c.width)
