"""out [M, columns] = epilogue(x [M, K] @ weight [N, K].T).

Order of summation, the same for every M: K is cut into `segments` runs of `segment` columns. Each is
one tensor-core chain over ascending K that starts from zero, and their float32 sums are added in
order. An FP8 chain is moved into a float32 accumulator every 128 columns. MXFP4 times BF16 takes
each 128 columns in four turns, of every fourth column.

Who sums which segment is schedule:

- "serial": a block walks the segments one after another, adding each to a second accumulator.
- "stacked": a block stacks the segments of its weight rows, and of its tokens, into one taller dot and
  keeps the diagonal blocks. This gives few weight rows a full-height instruction, and many blocks.
- "spread": each segment has its own blocks, which store their sums for `fold_kernel` to add.
- "resident": stacked, with all the block's weights in shared memory at once, and x's norm or quantising
  done on the way in. Under `pdl="early"` the weights are there before the kernel ahead has finished.

Weights are the dot's row operand, because tokens fit the side that can be 8 wide.

With `routes` this is a projection of `experts`: a block's weights and rows are those of a job that it looks
up, as `experts.py` describes.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.conversions import pick_byte, unpack_e2m1, widen
from samebits.kernels.dots import settled
from samebits.kernels.experts.jobs import NO_EXPERT, Routing, find_job, pair_weight
from samebits.kernels.linear.epilogue import finish, load_terms, weight_rows
from samebits.kernels.linear.tiles import (
    Lanes,
    load_weight,
    load_weight_tile,
    load_x,
    prefetch_scales,
    prefetch_weight,
    step_scale,
    weight_lanes,
)
from samebits.kernels.norm import given_scale, prefetch_norm, row_statistics

# Token tiles that sweep the weight together, so that it comes from L2 for all but the first.
BAND = tl.constexpr(16)
LEAD = tl.constexpr(4)


class LinearArgs(NamedTuple):
    x: Any
    x_scale: Any
    norm_weight: Any
    weight: Any
    weight_scale: Any
    bias: Any
    positions: Any
    residual: Any
    out_scale: Any
    out: Any


@dataclass(frozen=True)
class LinearConfig:
    n: int
    k: int
    columns: int  # of the output: n, or half of it under a gated activation
    segments: int
    segment: int
    packing: int  # weights to a stored element
    weight_scaling: str | None  # "row", "block" or "mx"
    scale_block: tuple[int, int]
    x_scaling: str | None  # "row" or "group"
    eps: float | None  # of a fused norm
    quantize: str | None  # fused: "static" or "token"
    activation: str | None
    temperature_columns: int
    floor_scale: int
    attn_scale: float
    split: str
    block_n: int
    block_m: int
    block_k: int
    unroll: int  # steps of `block_k` columns to a stage of the pipeline
    threads: int
    stages: int
    k_major: bool  # whether a weight row is contiguous
    paired: bool  # FP8 [K, N] weights are read two rows to 16 bits, which the hardware can transpose
    in_words: bool  # MXFP4 weights can be loaded 16 bits at a time
    tokens_as_rows: bool  # transpose the dot and its accumulator
    pdl: bool
    early: bool
    late: bool  # let the next kernel start only LEAD steps before the end
    routing: Routing | None = None


@triton.jit
def _locate(rows: tl.tensor, c: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This block's weight tile and first token."""
    tiles_n: tl.constexpr = triton.cdiv(c.n, c.block_n)
    if c.block_m <= 8 or (c.routing is not None and c.routing.lookup != "table"):
        return tl.program_id(0) % tiles_n, tl.program_id(0) // tiles_n * c.block_m
    else:
        first = tl.program_id(0) // (BAND * tiles_n) * BAND
        within = tl.program_id(0) % (BAND * tiles_n)
        height = tl.minimum(tl.cdiv(rows, c.block_m) - first, BAND)
        return within // height, (first + within % height) * c.block_m


@triton.jit
def _chain(
    w: tl.tensor, x: tl.tensor, acc: tl.tensor, c: tl.constexpr, imprecise: tl.constexpr = None
) -> tl.tensor:
    if c.tokens_as_rows:
        return tl.dot(x, w.T, acc, max_num_imprecise_acc=imprecise)
    else:
        return tl.dot(w, x.T, acc, max_num_imprecise_acc=imprecise)


@triton.jit
def _dot(w: tl.tensor, x: tl.tensor, acc: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """acc + w @ x.T, as one chain.

    Where weights pass through registers, Triton 3.6 cuts the dot into pieces and leaves them running. That
    lets the next step overwrite the registers, so these are settled.
    """
    if x.dtype == tl.uint8:
        return _chain(widen(w, tl.float16), widen(x, tl.float16), acc, c)
    elif w.dtype != x.dtype or c.packing == 2:
        return settled(_chain(widen(w, x.dtype), x, acc, c))
    else:
        return _chain(w, x, acc, c)


@triton.jit
def _add_dot(w: tl.tensor, x: tl.tensor, acc: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """An FP8 chain keeps few bits, so each step has its own, which is then added in float32.

    Triton can do that itself in fewer registers, which the largest tiles need. But ptxas then waits for each
    matrix instruction in turn.
    """
    if x.dtype != tl.float8e4nv:
        return _dot(w, x, acc, c)
    elif acc.numel > 64 * c.threads and not c.paired:
        return _chain(w, x, acc, c, c.block_k)
    else:
        return tl.fma(_dot(w, x, tl.zeros_like(acc), c), 1.0, acc)


@triton.jit
def _add_in_order(total: tl.tensor, parts: tl.tensor) -> tl.tensor:
    """total [R, C] + parts[..., 0] + parts[..., 1] + ..."""
    if parts.shape[2] == 1:
        return total + tl.reshape(parts, total.shape)
    else:
        halves = tl.reshape(parts, [total.shape[0], total.shape[1], 2, parts.shape[2] // 2])
        first, second = tl.split(tl.permute(halves, (0, 1, 3, 2)))
        return _add_in_order(_add_in_order(total, first), second)


@triton.jit
def _unstack(acc: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """Add up the diagonal blocks of a stacked tile."""
    blocks = tl.reshape(acc, [c.segments, c.block_n, c.segments, c.block_m])
    index = tl.arange(0, c.segments)
    diagonal = tl.sum(tl.where(index[:, None, None, None] == index[None, None, :, None], blocks, 0.0), 2)
    return _add_in_order(tl.full([c.block_n, c.block_m], 0.0, tl.float32), tl.permute(diagonal, (1, 2, 0)))


@triton.jit
def _segment_sums(
    sums: tl.tensor, segment: tl.tensor, rows: tl.tensor, tile: tl.tensor, m: tl.tensor, c: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's pointers into `sums` [segments, M, N], and their mask."""
    n, exists = weight_rows(tile, tl.arange(0, c.block_n), c)
    return sums + (segment * rows + m).to(tl.int64)[None, :] * c.n + n[:, None], exists[:, None] & (m < rows)[
        None, :
    ]


@triton.jit
def _accumulate(
    p: tl.tuple,
    s: tl.tuple,
    acc: tl.tensor,
    w: tl.tensor,
    x: tl.tensor,
    weights: tl.tuple,
    tokens: tl.tuple,
    step: tl.tensor,
    c: tl.constexpr,
) -> tl.tensor:
    if c.weight_scaling == "block" or c.x_scaling == "group":
        scale = step_scale(p, s, weights, tokens, step, c)
        return tl.fma(_dot(w, x, tl.zeros_like(acc), c), scale.T if c.tokens_as_rows else scale, acc)
    elif c.weight_scaling == "mx":
        # Putting the unpacked weights in column order would take them through shared memory.
        even, odd = tl.split(tl.reshape(x, [x.shape[0], c.block_k // 4, 2, 2]))
        quarters = tl.split(even) + tl.split(odd)
        for i in tl.static_range(4):
            acc = _dot(unpack_e2m1(w[0], i) * w[1], quarters[i % 2 * 2 + i // 2], acc, c)
        return acc
    elif c.paired:
        even, odd = tl.split(acc)
        even = _add_dot(pick_byte(w, 0, p.weight.dtype.element_ty), x, even, c)
        odd = _add_dot(pick_byte(w, 1, p.weight.dtype.element_ty), x, odd, c)
        return tl.join(even, odd)
    else:
        return _add_dot(w, x, acc, c)


@triton.jit(do_not_specialize=["rows", "prefetch"])
def linear_kernel(
    p: LinearArgs,
    s: tl.tuple,
    rows: tl.int32,
    prefetch: tl.int32,
    c: tl.constexpr,
    weight_tiles: tl.tensor_descriptor | None,
    x_tiles: tl.tensor_descriptor | None,
    sums: tl.tensor | None,
    routes: tl.tuple,
) -> None:
    """`prefetch` columns of each segment go to L2 ahead of the wait. Large tiles come by TMA descriptors.

    `routes` is None for plain `linear`. With it, `rows` counts tokens, and the gated projection runs first.
    """
    stack: tl.constexpr = 1 if c.split == "serial" or c.split == "spread" else c.segments
    steps: tl.constexpr = triton.cdiv(c.segment, c.block_k)
    folds: tl.constexpr = c.split == "serial" and c.segments > 1
    small: tl.constexpr = c.block_n * c.block_m <= 16 * c.threads and sums is None
    routing: tl.constexpr = c.routing
    routed: tl.constexpr = c.routing is not None
    height = tl.num_programs(0) // triton.cdiv(c.n, c.block_n) * c.block_m if routed else rows
    tile, first_row = _locate(height, c)
    first = 0 if sums is None else tl.program_id(1) * c.segment
    weights = weight_lanes(tile, first, stack, c)
    lane = tl.arange(0, stack * c.block_m)
    if not routed:
        own = first_row
        if x_tiles is not None:
            # The copy engine is slow to fill rows that do not exist, so the last two tiles overlap.
            first_row = tl.minimum(first_row, rows - c.block_m)
        x_row = first_row + lane % c.block_m
        tokens = Lanes(x_row, first + lane // c.block_m * c.segment, x_row < rows)
        m = first_row + tl.arange(0, c.block_m)
        live = m < rows if x_tiles is None else m >= own
        source = m
    else:
        if c.activation is None and routing.lookup == "own":
            # What is read ahead of the wait may be stale, so it only chooses what to prefetch.
            guess = find_job(routes, first_row // c.block_m, rows, routing)[0]
            if (guess != NO_EXPERT) & (prefetch > 0):
                matrix = p.weight + guess.to(tl.int64) * routes.matrix_step
                prefetch_weight(matrix, s, tile, first, prefetch, stack, c)
        pdl.wait(c)
        expert, m, live = find_job(routes, first_row // c.block_m, rows, routing)
        if expert == NO_EXPERT:
            return
        # The row of x behind each row of the output.
        source = m if c.activation is None else m // routing.slots
        tokens = Lanes(source, tl.zeros_like(lane), live)
        e = expert.to(tl.int64)
        p = LinearArgs(
            p.x,
            p.x_scale,
            None,
            p.weight + e * routes.matrix_step,
            p.weight_scale + e * routes.scale_step if routes.scale_step is not None else p.weight_scale,
            p.bias + e * routes.bias_step if p.bias is not None else None,
            None,
            None,
            None,
            p.out,
        )

    prefetch_norm(p, s, c)
    prefetch_scales(p, s, weights, c)
    if not routed and not (c.early and c.split == "resident"):
        if prefetch > 0:
            prefetch_weight(p.weight, s, tile, first, prefetch, stack, c)
        pdl.wait(c)
    if c.split == "resident":
        held: tl.tuple = ()
        for step in tl.static_range(steps):
            held += (load_weight(p, s, weights, step, c),)
        if c.early:
            pdl.wait(c)
    walk: tl.constexpr = triton.cdiv(c.k, c.block_k) if folds else steps
    late: tl.constexpr = c.late and walk // c.unroll > LEAD
    # Ahead of the wait, a queue of waiting kernels would crowd some SMs and leave others empty.
    if not late:
        pdl.release(c)
    terms = load_terms(p, s, tile, m, live, c) if small else None
    found: tl.tuple = row_statistics(p, s, m, live, c) if c.eps is not None or c.quantize == "token" else None
    rstd = found[0] if c.eps is not None else None
    x_scale = (
        found[1]
        if c.quantize == "token"
        else given_scale(p, s, source, live)
        if c.x_scaling == "row"
        else None
    )
    if routed and routes.weights is not None:
        share = pair_weight(routes, source, m % routing.slots, live, routing)
        x_scale = share if x_scale is None else x_scale * share

    acc = tl.full([weights.index.shape[0], stack * c.block_m], 0.0, tl.float32)
    if c.paired:
        acc = tl.join(acc, acc)
    if c.tokens_as_rows:
        acc = acc.T
    total = tl.zeros_like(acc)
    if c.split == "resident":
        inputs: tl.tuple = ()
        for step in tl.static_range(steps):
            inputs += (load_x(p, s, tokens, step, rstd, x_scale, c),)
        for step in tl.static_range(steps):
            acc = _accumulate(p, s, acc, held[step], inputs[step], weights, tokens, step, c)
    else:
        for turn in tl.range(walk // c.unroll, num_stages=c.stages):
            tiles: tl.tuple = ()
            for i in tl.static_range(tl.constexpr(c.unroll)):
                step = turn * c.unroll + i
                if x_tiles is None:
                    w = load_weight(p, s, weights, step, c)
                    x = load_x(p, s, tokens, step, rstd, x_scale, c)
                else:
                    w = load_weight_tile(weight_tiles, tile, first + step * c.block_k, c)
                    x = x_tiles.load([first_row, first + step * c.block_k])
                tiles += ((w, x, step),)
            for i in tl.static_range(len(tiles)):
                acc = _accumulate(p, s, acc, tiles[i][0], tiles[i][1], weights, tokens, tiles[i][2], c)
            if late:
                pdl.release_if(turn + 1 + LEAD == walk // c.unroll, c)
            if folds:
                if (turn + 1) % (steps // c.unroll) == 0:
                    # Triton would make a plain sum the start value of a segment of one step.
                    total = tl.fma(acc, 1.0, total)
                    acc = tl.zeros_like(acc)
    y = total + acc if folds else acc
    if c.tokens_as_rows:
        y = y.T
    if c.paired:
        y = tl.reshape(tl.permute(y, (0, 2, 1)), [stack * c.block_n, stack * c.block_m])
    if stack > 1:
        y = _unstack(y, c)
    if sums is None:
        finish(p, s, y, terms if small else load_terms(p, s, tile, m, live, c), x_scale, tile, m, live, c)
    else:
        pointers, mask = _segment_sums(sums, tl.program_id(1), rows, tile, m, c)
        tl.store(pointers, y, mask)


@triton.jit(do_not_specialize=["rows"])
def fold_kernel(p: LinearArgs, s: tl.tuple, rows: tl.int32, c: tl.constexpr, sums: tl.tensor) -> None:
    """Add up the sums that a spread `linear_kernel` stored, and finish them."""
    pdl.release(c)
    pdl.wait(c)
    tile, first_row = _locate(rows, c)
    m = first_row + tl.arange(0, c.block_m)
    terms = load_terms(p, s, tile, m, m < rows, c)
    x_scale = given_scale(p, s, m, m < rows) if c.x_scaling == "row" else None
    y = tl.full([c.block_n, c.block_m], 0.0, tl.float32)
    for segment in tl.static_range(tl.constexpr(c.segments)):
        pointers, mask = _segment_sums(sums, segment, rows, tile, m, c)
        y += tl.load(pointers, mask, 0.0)
    finish(p, s, y, terms, x_scale, tile, m, m < rows, c)
