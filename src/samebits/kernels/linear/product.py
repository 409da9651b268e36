"""A tile's sums along K, which every kernel of `linear` and `experts` takes from here.

Order of summation, the same for every M: K is cut into `segments` runs of `segment` columns. Each is one
tensor-core chain over ascending K that starts from zero, and their float32 sums are added in order. An FP8
chain is moved into a float32 accumulator every 128 columns. Which block sums which segment is schedule.

Weights are the dot's row operand, because tokens fit the side that can be 8 wide.
"""

import triton
import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.linear.epilogue import weight_rows
from samebits.kernels.linear.tiles import TileRows, dot, step_columns
from samebits.kernels.norm import GROUP, load_rows

# Token tiles that sweep the weight together, so that it comes from L2 for all but the first.
BAND = tl.constexpr(16)


@triton.jit
def locate(rows: tl.tensor, banded: tl.constexpr, c: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns this block's tile of the weight, and its first token."""
    tiles_n: tl.constexpr = triton.cdiv(c.n, c.block_n)
    if c.block_m <= 8 or not banded:
        return tl.program_id(0) % tiles_n, tl.program_id(0) // tiles_n * c.block_m
    else:
        first = tl.program_id(0) // (BAND * tiles_n) * BAND
        within = tl.program_id(0) % (BAND * tiles_n)
        height = tl.minimum(tl.cdiv(rows, c.block_m) - first, BAND)
        return within // height, (first + within % height) * c.block_m


@triton.jit
def weight_tile_rows(tile: tl.tensor, first: tl.tensor, c: tl.constexpr) -> tl.tuple:
    """The rows of a tile whose first segment starts at column `first`. A paired loader's count pairs."""
    unit: tl.constexpr = 2 if c.loader.paired else 1
    height: tl.constexpr = c.block_n // unit
    row = tl.arange(0, c.stack * height)
    index, exists = weight_rows(tile, row % height, c, unit)
    return TileRows(index, first + row // height * c.segment, exists)


@triton.jit
def token_tile_rows(first_row: tl.tensor, rows: tl.tensor, first: tl.tensor, c: tl.constexpr) -> tl.tuple:
    row = tl.arange(0, c.stack * c.block_m)
    index = first_row + row % c.block_m
    return TileRows(index, first + row // c.block_m * c.segment, index < rows)


@triton.jit
def prefetch_weight(
    weight: tl.tensor, s: tl.tuple, tile: tl.tensor, first: tl.tensor, columns: tl.tensor, c: tl.constexpr
) -> None:
    """Ask L2 for the first `columns` of each segment that this block starts on."""
    # A warp issues its threads' requests one by one, so they are dealt out evenly, and never twice.
    spacing: tl.constexpr = max(c.threads // (c.stack * c.block_n), 1)
    thread = tl.arange(0, c.stack * c.block_n * spacing)
    row, chosen = thread // spacing, thread % spacing == 0
    start = first + row // c.block_n * c.segment
    if c.loader.k_major:
        n, exists = weight_rows(tile, row % c.block_n, c)
        count = tl.where(exists & chosen, tl.minimum(columns, c.k - start), 0)
        pdl.prefetch(weight + n.to(tl.int64) * s.weight[0] + start, count, c)
    else:
        # A tile's share of a row of [K, N] is short, so the blocks take whole rows in turn.
        k = tile + row % c.block_n * triton.cdiv(c.n, c.block_n)
        wanted = (k < columns) & (start + k < c.k) & chosen
        pdl.prefetch(weight + (start + k).to(tl.int64) * s.weight[1], tl.where(wanted, c.n, 0), c)


@triton.jit
def _copy_weight_tile(
    tiles: tl.tensor_descriptor, tile: tl.tensor, k: tl.tensor, c: tl.constexpr
) -> tl.tensor:
    """By TMA. A gated weight is described as [N / 16, gate or up, 8, K], the order of `weight_rows`."""
    if c.activation is not None:
        return tl.reshape(tiles.load([tile * (c.block_n // 16), 0, 0, k]), [c.block_n, c.block_k])
    elif c.loader.k_major:
        return tiles.load([tile * c.block_n, k])
    else:
        return tiles.load([k, tile * c.block_n]).T


@triton.jit
def _block_scale(p: tl.tuple, s: tl.tuple, n: tl.tensor, k: tl.tensor, c: tl.constexpr) -> tl.tensor:
    down = (tl.minimum(n, c.n - 1) // c.loader.scale_block[0]).to(tl.int64) * s.weight_scale[0]
    across = tl.minimum(k, c.k - 1) // c.loader.scale_block[1] * s.weight_scale[1]
    return tl.load(p.weight_scale + down + across).to(tl.float32)


@triton.jit
def _step_scale(
    p: tl.tuple, s: tl.tuple, weights: tl.tuple, tokens: tl.tuple, step: tl.tensor, c: tl.constexpr
) -> tl.tensor:
    """The product of the scales that change along K, at this step. Rows past the end read a real one."""
    scale = 1.0
    if c.x_scaling == "group":
        group = tl.minimum(tokens.start + step * c.block_k, c.k - 1) // GROUP
        row = tl.where(tokens.live, tokens.index, 0).to(tl.int64)
        scale = tl.load(p.x_scale + row * s.x_scale[0] + group * s.x_scale[1]).to(tl.float32)[None, :]
    if c.loader.scale_block is not None:
        if c.tokens_as_rows:
            # The whole tile lies in one block of scales, or its gate rows in one and its up rows in another.
            n, k = tl.min(weights.index), tl.min(weights.start) + step * c.block_k
            block = _block_scale(p, s, n, k, c)
            if c.activation is not None:
                up = _block_scale(p, s, n + c.columns, k, c)
                scale = tl.where((tl.arange(0, c.block_n) // 8 % 2 == 0)[:, None], scale * block, scale * up)
            else:
                scale *= block
        else:
            scale *= _block_scale(p, s, weights.index, weights.start + step * c.block_k, c)[:, None]
    return scale


@triton.jit
def accumulate(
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
    """The sums after one more step, whose tiles are `w` and `x`."""
    if c.loader.scale_block is not None or c.x_scaling == "group":
        scale = _step_scale(p, s, weights, tokens, step, c)
        return tl.fma(dot(w, x, tl.zeros_like(acc), c), scale.T if c.tokens_as_rows else scale, acc)
    else:
        return c.loader.multiply(p, w, x, acc, c)


@triton.jit
def zero_sums(weights: tl.tuple, c: tl.constexpr) -> tl.tensor:
    acc = tl.full([weights.index.shape[0], c.stack * c.block_m], 0.0, tl.float32)
    if c.loader.paired:
        acc = tl.join(acc, acc)
    return acc.T if c.tokens_as_rows else acc


@triton.jit
def by_weight_row(acc: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """An accumulator as [weight rows, tokens]."""
    if c.tokens_as_rows:
        acc = acc.T
    if c.loader.paired:
        acc = tl.reshape(tl.permute(acc, (0, 2, 1)), [c.stack * c.block_n, c.stack * c.block_m])
    return acc


@triton.jit
def sum_tile(
    p: tl.tuple, s: tl.tuple, weights: tl.tuple, tokens: tl.tuple, tma: tl.tuple, c: tl.constexpr
) -> tl.tensor:
    """The pipelined loop along K. Returns float32 sums [weight rows, tokens].

    `tma` is None, or the descriptors of the weight and of x, then the tile, its first token and first column.
    """
    acc = zero_sums(weights, c)
    total = tl.zeros_like(acc)
    for turn in tl.range(c.steps // c.unroll, num_stages=c.stages):
        loaded: tl.tuple = ()
        for i in tl.static_range(tl.constexpr(c.unroll)):
            step = turn * c.unroll + i
            if tma is None:
                w = c.loader.load(p, s, weights, step, c)
                k, mask = step_columns(tokens, step, c)
                x = load_rows(p, s, tokens.index, k, mask, None, c)
            else:
                weight_tiles, x_tiles, tile, first_row, first = tma
                w = _copy_weight_tile(weight_tiles, tile, first + step * c.block_k, c)
                x = x_tiles.load([first_row, first + step * c.block_k])
            loaded += ((w, x, step),)
        for i in tl.static_range(len(loaded)):
            acc = accumulate(p, s, acc, loaded[i][0], loaded[i][1], weights, tokens, loaded[i][2], c)
        if c.release_at:
            pdl.release_if(turn + 1 == c.release_at, c)
        if c.folds:
            if (turn + 1) % (triton.cdiv(c.segment, c.block_k) // c.unroll) == 0:
                # Triton would make a plain sum the start value of a segment of one step.
                total = tl.fma(acc, 1.0, total)
                acc = tl.zeros_like(acc)
    return by_weight_row(total + acc if c.folds else acc, c)


@triton.jit
def release_unless_late(c: tl.constexpr) -> None:
    """Call this after the wait. Ahead of it, a queue of waiting kernels would crowd some SMs."""
    if not c.release_at:
        pdl.release(c)
