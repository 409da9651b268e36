"""out [M, columns] = epilogue(x [M, K] @ weight [N, K].T).

Order of summation, the same for every M: K is cut into `segments` runs of `segment` columns. Each is
one tensor-core chain over ascending K that starts from zero, and their float32 sums are added in
order. An FP8 chain is moved into a float32 accumulator every 128 columns.

Who sums which segment is schedule:

- "serial": a block walks the segments one after another, adding each to a second accumulator.
- "stacked": a block stacks the segments of its weight rows, and of its tokens, into one taller dot and
  keeps the diagonal blocks. This gives few weight rows a full-height instruction, and many blocks.
- "resident": stacked, with all the block's weights in shared memory at once. Under `pdl="early"` they
  are there before the kernel ahead has finished.

Weights are the dot's row operand throughout, because tokens fit the side that can be 8 wide.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.epilogue import finish, load_terms, weight_rows
from samebits.kernels.formats import read_scale, unpack_e2m1, unpack_e8m0, widen
from samebits.kernels.rows import GROUP, encode, load_rows, prefetch_norm, row_rstd, row_scale

MX_BLOCK = tl.constexpr(32)
# Token tiles that sweep the weight together, so that it comes from L2 for all but the first.
BAND = tl.constexpr(16)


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
    warm_columns: int
    floor_scale: int
    attn_scale: float
    split: str
    block_n: int
    block_m: int
    block_k: int
    threads: int
    stages: int
    k_major: bool  # whether a weight row is contiguous
    pdl: bool
    early: bool


@triton.jit
def _locate(rows: tl.tensor, c: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This block's weight tile and first token."""
    tiles_n: tl.constexpr = triton.cdiv(c.n, c.block_n)
    if c.block_m <= 8:
        return tl.program_id(0) % tiles_n, tl.program_id(0) // tiles_n * c.block_m
    else:
        first = tl.program_id(0) // (BAND * tiles_n) * BAND
        within = tl.program_id(0) % (BAND * tiles_n)
        height = tl.minimum(tl.cdiv(rows, c.block_m) - first, BAND)
        return within // height, (first + within % height) * c.block_m


@triton.jit
def _prefetch_weight(
    p: tl.tuple, s: tl.tuple, tile: tl.tensor, columns: tl.tensor, stack: tl.constexpr, c: tl.constexpr
) -> None:
    """Ask L2 for the first `columns` of each segment that this block starts on."""
    # A warp issues its lanes' requests one by one, so they are dealt out evenly, and never twice.
    spacing: tl.constexpr = max(c.threads // (stack * c.block_n), 1)
    thread = tl.arange(0, stack * c.block_n * spacing)
    lane, chosen = thread // spacing, thread % spacing == 0
    start = lane // c.block_n * c.segment
    if c.k_major:
        n, exists = weight_rows(tile, lane % c.block_n, c)
        count = tl.where(exists & chosen, tl.minimum(columns, c.k - start), 0)
        pdl.prefetch(p.weight + n.to(tl.int64) * s.weight[0] + start // c.packing, count // c.packing, c)
    else:
        # A tile's share of a row of [K, N] is short, so the blocks take whole rows in turn.
        k = tile + lane % c.block_n * triton.cdiv(c.n, c.block_n)
        wanted = (k < columns) & (start + k < c.k) & chosen
        pdl.prefetch(p.weight + (start + k).to(tl.int64) * s.weight[1], tl.where(wanted, c.n, 0), c)


class Lanes(NamedTuple):
    """One operand's rows in a tile: their index, their segment's first column, and whether they exist."""

    index: Any
    start: Any
    live: Any


@triton.jit
def _columns(
    lanes: tl.tuple, step: tl.tensor, unit: tl.constexpr, c: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The columns that each lane reads at this step, counted in `unit`s, and their mask."""
    offset = step * (c.block_k // unit) + tl.arange(0, c.block_k // unit)[None, :]
    k = tl.multiple_of(lanes.start[:, None] // unit, [1, 128 // unit]) + offset
    mask = lanes.live[:, None]
    if c.segments > 1 and c.segment % c.block_k != 0:
        mask &= offset < c.segment // unit
    if c.k % c.block_k != 0 or c.k != c.segments * c.segment:
        mask &= k < c.k // unit
    return k, mask


@triton.jit
def _load_weight(p: tl.tuple, s: tl.tuple, lanes: tl.tuple, step: tl.tensor, c: tl.constexpr) -> tl.tensor:
    n = lanes.index.to(tl.int64)[:, None]
    k, mask = _columns(lanes, step, c.packing, c)
    w = tl.load(p.weight + n * s.weight[0] + k.to(tl.int64) * s.weight[1], mask, 0.0)
    if c.packing == 2:
        w = unpack_e2m1(w)
    if c.weight_scaling == "mx":
        k, mask = _columns(lanes, step, MX_BLOCK, c)
        scale = unpack_e8m0(tl.load(p.weight_scale + n * s.weight_scale[0] + k * s.weight_scale[1], mask, 0))
        blocks = tl.reshape(w, [n.shape[0], c.block_k // MX_BLOCK, MX_BLOCK])
        w = tl.reshape(blocks * scale[:, :, None], [n.shape[0], c.block_k])
    return w


@triton.jit
def _load_weight_tile(
    tiles: tl.tensor_descriptor, tile: tl.tensor, k: tl.tensor, c: tl.constexpr
) -> tl.tensor:
    """By TMA. A gated weight is described as [N / 16, gate or up, 8, K], the order of `weight_rows`."""
    if c.activation is not None:
        return tl.reshape(tiles.load([tile * (c.block_n // 16), 0, 0, k]), [c.block_n, c.block_k])
    elif c.k_major:
        return tiles.load([tile * c.block_n, k])
    else:
        return tiles.load([k, tile * c.block_n]).T


@triton.jit
def _load_x(
    p: tl.tuple,
    s: tl.tuple,
    lanes: tl.tuple,
    step: tl.tensor,
    rstd: tl.tensor | None,
    x_scale: tl.tensor | None,
    c: tl.constexpr,
) -> tl.tensor:
    """A tile of x, through the fused prologue."""
    stack: tl.constexpr = lanes.index.shape[0] // c.block_m
    k, mask = _columns(lanes, step, 1, c)
    x = load_rows(p, s, lanes.index, k, mask, _repeat(rstd, stack) if rstd is not None else None, c)
    if c.quantize is not None:
        x = encode(x, _repeat(x_scale, stack), p.weight.dtype.element_ty)
    return x


@triton.jit
def _step_scale(
    p: tl.tuple, s: tl.tuple, weights: tl.tuple, tokens: tl.tuple, step: tl.tensor, c: tl.constexpr
) -> tl.tensor:
    """The product of the scales that change along K, at this step."""
    scale = 1.0
    if c.x_scaling == "group":
        k = tokens.start + step * c.block_k
        at = tokens.index.to(tl.int64) * s.x_scale[0] + k // GROUP * s.x_scale[1]
        scale = read_scale(p.x_scale, at, tokens.live & (k < c.k))[None, :]
    if c.weight_scaling == "block":
        k = weights.start + step * c.block_k
        at = (weights.index // c.scale_block[0]).to(tl.int64) * s.weight_scale[0]
        block = tl.load(
            p.weight_scale + at + k // c.scale_block[1] * s.weight_scale[1], weights.live & (k < c.k), 0
        )
        if c.packing == 2:
            block = unpack_e8m0(block)
        scale *= block.to(tl.float32)[:, None]
    return scale


@triton.jit
def _dot(w: tl.tensor, x: tl.tensor, acc: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float8e4nv:
        return tl.dot(w, x.T, acc, max_num_imprecise_acc=min(128, w.shape[1]))
    elif x.dtype == tl.uint8:
        return tl.dot(widen(w, tl.float16), widen(x, tl.float16).T, acc)
    else:
        return tl.dot(widen(w, x.dtype), x.T, acc)


@triton.jit
def _repeat(values: tl.tensor, times: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(values[None, :], [times, values.shape[0]]), [times * values.shape[0]])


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
        return tl.fma(_dot(w, x, tl.zeros_like(acc)), _step_scale(p, s, weights, tokens, step, c), acc)
    else:
        return _dot(w, x, acc)


@triton.jit(do_not_specialize=["rows", "prefetch"])
def linear_kernel(
    p: LinearArgs,
    s: tl.tuple,
    rows: tl.int32,
    prefetch: tl.int32,
    c: tl.constexpr,
    weight_tiles: tl.tensor_descriptor | None,
    x_tiles: tl.tensor_descriptor | None,
) -> None:
    """`prefetch` columns of each segment go to L2 ahead of the wait. Large tiles come by TMA descriptors."""
    stack: tl.constexpr = 1 if c.split == "serial" else c.segments
    steps: tl.constexpr = triton.cdiv(c.segment, c.block_k)
    folds: tl.constexpr = stack < c.segments
    small: tl.constexpr = c.block_n * c.block_m <= 16 * c.threads
    tile, first_row = _locate(rows, c)
    lane = tl.arange(0, stack * c.block_n)
    n, exists = weight_rows(tile, lane % c.block_n, c)
    weights = Lanes(n, lane // c.block_n * c.segment, exists)
    lane = tl.arange(0, stack * c.block_m)
    x_row = first_row + lane % c.block_m
    tokens = Lanes(x_row, lane // c.block_m * c.segment, x_row < rows)
    m = first_row + tl.arange(0, c.block_m)
    live = m < rows

    prefetch_norm(p, s, c)
    if not (c.early and c.split == "resident"):
        if prefetch > 0:
            _prefetch_weight(p, s, tile, prefetch, stack, c)
        pdl.wait(c)
    if c.split == "resident":
        held: tl.tuple = ()
        for step in tl.static_range(steps):
            held += (_load_weight(p, s, weights, step, c),)
        if c.early:
            pdl.wait(c)
    # Any sooner, and a queue of waiting kernels would crowd some SMs and leave others empty.
    pdl.release(c)
    terms = load_terms(p, s, tile, m, live, c) if small else None
    rstd = row_rstd(p, s, m, live, c) if c.eps is not None else None
    x_scale = row_scale(p, s, m, live, rstd, c) if c.x_scaling == "row" else None

    acc = tl.full([stack * c.block_n, stack * c.block_m], 0.0, tl.float32)
    total = tl.zeros_like(acc)
    if c.split == "resident":
        inputs: tl.tuple = ()
        for step in tl.static_range(steps):
            inputs += (_load_x(p, s, tokens, step, rstd, x_scale, c),)
        for step in tl.static_range(steps):
            acc = _accumulate(p, s, acc, held[step], inputs[step], weights, tokens, step, c)
    else:
        for step in tl.range(triton.cdiv(c.k, c.block_k) if folds else steps, num_stages=c.stages):
            if x_tiles is None:
                w = _load_weight(p, s, weights, step, c)
                x = _load_x(p, s, tokens, step, rstd, x_scale, c)
            else:
                w = _load_weight_tile(weight_tiles, tile, step * c.block_k, c)
                x = x_tiles.load([first_row, step * c.block_k])
            acc = _accumulate(p, s, acc, w, x, weights, tokens, step, c)
            if folds:
                if (step + 1) % steps == 0:
                    total += acc
                    acc = tl.zeros_like(acc)
    if stack > 1:
        y = _unstack(acc, c)
    elif folds:
        y = total + acc
    else:
        y = acc
    finish(p, s, y, terms if small else load_terms(p, s, tile, m, live, c), x_scale, tile, m, live, c)
