"""out [M, columns] = epilogue(x [M, K] @ weight [N, K].T).

Order of summation, the same for every M: K is cut into `segments` runs of `segment` columns. Each is
one tensor-core chain over ascending K that starts from zero, and their float32 sums are added in
order. An FP8 chain is moved into a float32 accumulator every 128 columns.

Who sums which segment is schedule:

- "serial": a block walks all of K, adding each finished segment to a second accumulator.
- "stacked": a block stacks the segments of its weight rows, and of its tokens, into one taller dot and
  keeps the diagonal blocks. This gives few weight rows a full-height instruction and K-fold more
  bytes in flight.
- "spread": a block takes one segment, and `gather_kernel` adds the sums up.

Weights are the dot's row operand throughout, because tokens fit the side that can be 8 wide.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.epilogue import finish, load_terms, weight_rows
from samebits.kernels.formats import read_scale, unpack_e2m1, unpack_e8m0, widen
from samebits.kernels.rows import GROUP, encode, group_scale, load_rows, prefetch_norm, row_rstd, row_scale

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
    partials: Any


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
    quantize: str | None  # fused, as in RowsConfig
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
    p: tl.tuple, s: tl.tuple, tile: tl.tensor, begin: tl.tensor, end: tl.tensor, stack: tl.constexpr, c: tl.constexpr
) -> None:
    """Ask L2 for columns `begin` to `end` of each segment that this block starts on."""
    # A warp issues its lanes' requests one by one, so they are dealt out evenly, and never twice.
    spacing: tl.constexpr = max(c.threads // (stack * c.block_n), 1)
    thread = tl.arange(0, stack * c.block_n * spacing)
    lane, chosen = thread // spacing, thread % spacing == 0
    start = (tl.program_id(1) + lane // c.block_n) * c.segment
    if c.k_major:
        n, exists = weight_rows(tile, lane % c.block_n, c)
        count = tl.where(exists & chosen, tl.minimum(end, c.k - start) - begin, 0)
        at = n.to(tl.int64) * s.weight[0] + (start + begin) // c.packing
        pdl.prefetch(p.weight + at, count // c.packing, c)
    else:
        # A tile's share of a row of [K, N] is short, so the blocks take whole rows in turn.
        tiles_n: tl.constexpr = triton.cdiv(c.n, c.block_n)
        k = begin + tile + lane % c.block_n * tiles_n
        wanted = (k < end) & (start + k < c.k) & chosen
        pdl.prefetch(p.weight + (start + k).to(tl.int64) * s.weight[1], tl.where(wanted, c.n, 0), c)


@triton.jit
def _columns(
    start: tl.tensor, step: tl.tensor, live: tl.tensor, unit: tl.constexpr, c: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This step's columns for rows whose segment begins at `start`, counted in `unit`s, and their mask."""
    offset = step * (c.block_k // unit) + tl.arange(0, c.block_k // unit)[None, :]
    k = tl.multiple_of(start[:, None] // unit, [1, 128 // unit]) + offset
    mask = live[:, None]
    if c.segments > 1 and c.segment % c.block_k != 0:
        mask &= offset < c.segment // unit
    if c.k % c.block_k != 0 or (c.segments > 1 and c.k != c.segments * c.segment):
        mask &= k < c.k // unit
    return k, mask


@triton.jit
def _load_weight(
    p: tl.tuple, s: tl.tuple, n: tl.tensor, start: tl.tensor, step: tl.tensor, exists: tl.tensor, c: tl.constexpr
) -> tl.tensor:
    k, mask = _columns(start, step, exists, c.packing, c)
    pointers = p.weight + n.to(tl.int64)[:, None] * s.weight[0] + k.to(tl.int64) * s.weight[1]
    w = tl.load(pointers, mask, 0.0)
    if c.packing == 2:
        w = unpack_e2m1(w)
    if c.weight_scaling == "mx":
        k, mask = _columns(start, step, exists, MX_BLOCK, c)
        at = n.to(tl.int64)[:, None] * s.weight_scale[0] + k * s.weight_scale[1]
        scale = unpack_e8m0(tl.load(p.weight_scale + at, mask, 0))
        blocks = tl.reshape(w, [n.shape[0], c.block_k // MX_BLOCK, MX_BLOCK])
        w = tl.reshape(blocks * scale[:, :, None], [n.shape[0], c.block_k])
    return w


@triton.jit
def _block_scale(p: tl.tuple, s: tl.tuple, n: tl.tensor, k: tl.tensor, exists: tl.tensor, c: tl.constexpr) -> tl.tensor:
    at = (n // c.scale_block[0]).to(tl.int64) * s.weight_scale[0] + k // c.scale_block[1] * s.weight_scale[1]
    scale = tl.load(p.weight_scale + at, exists & (k < c.k), 0)
    if c.packing == 2:
        scale = unpack_e8m0(scale)
    return scale.to(tl.float32)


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
def _partial_tile(
    p: tl.tuple, segment: tl.tensor, tile: tl.tensor, m: tl.tensor, rows: tl.tensor, c: tl.constexpr
) -> tl.tensor:
    """Pointers into partials [segments, rows, N in tile order, padded to 256]."""
    lane = tile * c.block_n + tl.arange(0, c.block_n)
    return p.partials + (segment * rows + m.to(tl.int64))[None, :] * (triton.cdiv(c.n, 256) * 256) + lane[:, None]


@triton.jit(do_not_specialize=["rows", "before", "after", "release_at"])
def linear_kernel(
    p: LinearArgs,
    s: tl.tuple,
    rows: tl.int32,
    before: tl.int32,
    after: tl.int32,
    release_at: tl.int32,
    c: tl.constexpr,
) -> None:
    """Each segment's first `before` columns are prefetched ahead of the wait, and those up to `after`
    just behind it. The next kernel is let in at step `release_at`, so that its prefetch keeps memory
    busy while this one drains."""
    stack: tl.constexpr = c.segments if c.split == "stacked" else 1
    span: tl.constexpr = c.k if c.split == "serial" else c.segment
    folds: tl.constexpr = c.split == "serial" and c.segments > 1
    small: tl.constexpr = c.block_n * c.block_m <= 8 * c.threads and c.split != "spread"
    tile, first_row = _locate(rows, c)
    pdl.release(release_at < 0, c)
    if before > 0:
        _prefetch_weight(p, s, tile, 0, before, stack, c)
    prefetch_norm(p, s, c)

    w_lane = tl.arange(0, stack * c.block_n)
    n, exists = weight_rows(tile, w_lane % c.block_n, c)
    w_start = (tl.program_id(1) + w_lane // c.block_n) * c.segment
    x_lane = tl.arange(0, stack * c.block_m)
    x_row = first_row + x_lane % c.block_m
    x_start = (tl.program_id(1) + x_lane // c.block_m) * c.segment
    m = first_row + tl.arange(0, c.block_m)
    live = m < rows

    pdl.wait(c)
    if after > before:
        _prefetch_weight(p, s, tile, before, after, stack, c)
    terms = load_terms(p, s, tile, m, live, c) if small else None
    rstd = row_rstd(p, s, m, live, c) if c.eps is not None else None
    x_scale = row_scale(p, s, m, live, rstd, c) if c.x_scaling == "row" else None
    x_rstd = _repeat(rstd, stack) if c.eps is not None else None

    acc = tl.full([stack * c.block_n, stack * c.block_m], 0.0, tl.float32)
    total = tl.zeros_like(acc)
    for step in tl.range(triton.cdiv(span, c.block_k), num_stages=c.stages):
        w = _load_weight(p, s, n, w_start, step, exists, c)
        k, mask = _columns(x_start, step, x_row < rows, 1, c)
        x = load_rows(p, s, x_row, k, mask, x_rstd, c)
        scale = 1.0
        if c.quantize == "group":
            scale = group_scale(x)
            x = encode(x, scale, w.dtype)
            scale = scale[None, :]
        elif c.quantize is not None:
            x = encode(x, _repeat(x_scale, stack), w.dtype)
        elif c.x_scaling == "group":
            column = x_start + step * c.block_k
            at = x_row.to(tl.int64) * s.x_scale[0] + column // GROUP * s.x_scale[1]
            scale = read_scale(p.x_scale, at, (x_row < rows) & (column < c.k))[None, :]
        if c.weight_scaling == "block":
            scale *= _block_scale(p, s, n, w_start + step * c.block_k, exists, c)[:, None]

        if c.weight_scaling == "block" or c.x_scaling == "group":
            acc = tl.fma(_dot(w, x, tl.zeros_like(acc)), scale, acc)
        else:
            acc = _dot(w, x, acc)
        if folds:
            if (step + 1) % (c.segment // c.block_k) == 0:
                total += acc
                acc = tl.zeros_like(acc)
        pdl.release(step == release_at, c)
    pdl.release(True, c)

    if c.split == "spread":
        tl.store(_partial_tile(p, tl.program_id(1), tile, m, rows, c), acc, live[None, :])
    else:
        if stack > 1:
            y = _unstack(acc, c)
        elif folds:
            y = total + acc
        else:
            y = acc
        finish(p, s, y, terms if small else load_terms(p, s, tile, m, live, c), x_scale, tile, m, live, c)


@triton.jit(do_not_specialize=["rows"])
def gather_kernel(p: LinearArgs, s: tl.tuple, rows: tl.int32, c: tl.constexpr) -> None:
    """Add the segment sums that a "spread" `linear_kernel` left in `partials`, and finish."""
    pdl.release(True, c)
    tile, first_row = _locate(rows, c)
    m = first_row + tl.arange(0, c.block_m)
    live = m < rows
    pdl.wait(c)
    terms = load_terms(p, s, tile, m, live, c)
    x_scale = row_scale(p, s, m, live, None, c) if c.x_scaling == "row" else None
    _, exists = weight_rows(tile, tl.arange(0, c.block_n), c)
    y = tl.full([c.block_n, c.block_m], 0.0, tl.float32)
    for segment in tl.static_range(tl.constexpr(c.segments)):
        y += tl.load(_partial_tile(p, segment, tile, m, rows, c), exists[:, None] & live[None, :], 0.0)
    finish(p, s, y, terms, x_scale, tile, m, live, c)
