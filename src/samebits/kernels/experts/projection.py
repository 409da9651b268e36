"""One of the two projections of `experts`: `linear` on the expert and the pairs of each block's job."""

from dataclasses import dataclass

import triton
import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.experts.jobs import NO_EXPERT, Routes, Routing, find_job, pair_weight
from samebits.kernels.linear.config import LinearArgs, ProductConfig
from samebits.kernels.linear.epilogue import finish, load_terms
from samebits.kernels.linear.product import (
    locate,
    prefetch_weight,
    release_unless_late,
    sum_tile,
    weight_tile_rows,
)
from samebits.kernels.linear.tiles import TileRows
from samebits.kernels.norm import given_scale


@dataclass(frozen=True, kw_only=True)
class ProjectionConfig(ProductConfig):
    routing: Routing


@triton.jit(do_not_specialize=["tokens", "prefetch"])
def experts_kernel(
    p: LinearArgs, s: tl.tuple, tokens: tl.int32, prefetch: tl.int32, c: tl.constexpr, routes: Routes
) -> None:
    """The gated projection reads a row of x for each token, and the down projection one for each pair."""
    routing: tl.constexpr = c.routing
    height = tl.num_programs(0) // triton.cdiv(c.n, c.block_n) * c.block_m
    tile, first_row = locate(height, routing.lookup == "table", c)
    weights, job = weight_tile_rows(tile, 0, c), first_row // c.block_m
    index, slot = tl.arange(0, c.block_m), tl.arange(0, routing.slot_span)
    if c.activation is None and routing.lookup == "own":
        # What is read ahead of the wait may be stale, so it only chooses what to prefetch.
        guess = find_job(routes, job, tokens, index, slot, routing)[0]
        if (guess != NO_EXPERT) & (prefetch > 0):
            prefetch_weight(p.weight + guess.to(tl.int64) * routes.matrix_step, s, tile, 0, prefetch, c)
    pdl.wait(c)
    expert, m, live = find_job(routes, job, tokens, index, slot, routing)
    if expert == NO_EXPERT:
        return

    # Triton cannot return a tuple that holds None, so this is not a function.
    e = expert.to(tl.int64)
    p = LinearArgs(
        p.x,
        p.x_scale,
        None,
        p.weight + e * routes.matrix_step,
        p.weight_scale + e * routes.scale_step if routes.scale_step is not None else p.weight_scale,
        None,
        None,
        p.bias + e * routes.bias_step if p.bias is not None else None,
        None,
        None,
        None,
        p.out,
    )
    release_unless_late(c)

    x_row = m if c.activation is None else m // routing.slots
    terms = load_terms(p, s, tile, m, live, c) if c.small else None
    x_scale = given_scale(p, s, x_row, live) if c.x_scaling == "row" else None
    if routes.weights is not None:
        share = pair_weight(routes, x_row, m % routing.slots, live, routing)
        x_scale = share if x_scale is None else x_scale * share
    y = sum_tile(p, s, weights, TileRows(x_row, tl.zeros_like(m), live), None, c)
    finish(p, s, y, terms if c.small else load_terms(p, s, tile, m, live, c), x_scale, tile, m, live, c)
