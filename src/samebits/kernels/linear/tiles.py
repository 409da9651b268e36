"""The operands of `linear`, a tile at a time: weights in each format and layout, x, and scales along K."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.conversions import load_bytes, unpack_e2m1, unpack_e8m0
from samebits.kernels.linear.epilogue import weight_rows
from samebits.kernels.norm import GROUP, encode, load_rows

MX_BLOCK = tl.constexpr(32)


@triton.jit
def prefetch_weight(
    weight: tl.tensor,
    s: tl.tuple,
    tile: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    stack: tl.constexpr,
    c: tl.constexpr,
) -> None:
    """Ask L2 for the first `columns` of each segment that this block starts on."""
    # A warp issues its lanes' requests one by one, so they are dealt out evenly, and never twice.
    spacing: tl.constexpr = max(c.threads // (stack * c.block_n), 1)
    thread = tl.arange(0, stack * c.block_n * spacing)
    lane, chosen = thread // spacing, thread % spacing == 0
    start = first + lane // c.block_n * c.segment
    if c.k_major:
        n, exists = weight_rows(tile, lane % c.block_n, c)
        count = tl.where(exists & chosen, tl.minimum(columns, c.k - start), 0)
        pdl.prefetch(weight + n.to(tl.int64) * s.weight[0] + start // c.packing, count // c.packing, c)
    else:
        # A tile's share of a row of [K, N] is short, so the blocks take whole rows in turn.
        k = tile + lane % c.block_n * triton.cdiv(c.n, c.block_n)
        wanted = (k < columns) & (start + k < c.k) & chosen
        pdl.prefetch(weight + (start + k).to(tl.int64) * s.weight[1], tl.where(wanted, c.n, 0), c)


@triton.jit
def prefetch_scales(p: tl.tuple, s: tl.tuple, lanes: tl.tuple, c: tl.constexpr) -> None:
    """MXFP4's scales are too short for the pipeline, so each step waits for its own."""
    if c.weight_scaling == "mx":
        row = p.weight_scale + lanes.index.to(tl.int64) * s.weight_scale[0]
        count = tl.minimum(c.k if c.split == "serial" else c.segment, c.k - lanes.start) // MX_BLOCK
        pdl.prefetch(
            row + lanes.start // MX_BLOCK, tl.where(lanes.live & (s.weight_scale[1] == 1), count, 0), c
        )


class Lanes(NamedTuple):
    """One operand's rows in a tile: their index, their segment's first column, and whether they exist."""

    index: Any
    start: Any
    live: Any


@triton.jit
def weight_lanes(tile: tl.tensor, first: tl.tensor, stack: tl.constexpr, c: tl.constexpr) -> tl.tuple:
    """Paired weights have a lane to a pair, and its index counts pairs."""
    unit: tl.constexpr = 2 if c.paired else 1
    height: tl.constexpr = c.block_n // unit
    lane = tl.arange(0, stack * height)
    index, exists = weight_rows(tile, lane % height, c, unit)
    return Lanes(index, first + lane // height * c.segment, exists)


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
def _load_mxfp4(p: tl.tuple, s: tl.tuple, lanes: tl.tuple, step: tl.tensor, c: tl.constexpr) -> tl.tuple:
    """Four weights to a uint16, and each uint16's scale."""
    n = lanes.index.to(tl.int64)[:, None]
    k, mask = _columns(lanes, step, 4, c)
    if c.in_words:
        words = tl.load((p.weight + n * s.weight[0]).to(tl.pointer_type(tl.uint16)) + k, mask, 0)
    else:
        low = p.weight + n * s.weight[0] + k.to(tl.int64) * 2 * s.weight[1]
        words = load_bytes(low, mask) | load_bytes(low + s.weight[1], mask) << 8
    k, mask = _columns(lanes, step, MX_BLOCK, c)
    scale = unpack_e8m0(tl.load(p.weight_scale + n * s.weight_scale[0] + k * s.weight_scale[1], mask, 0))
    spread = tl.broadcast_to(scale[:, :, None], [scale.shape[0], scale.shape[1], MX_BLOCK // 4])
    return words, tl.reshape(spread, words.shape)


@triton.jit
def load_weight(p: tl.tuple, s: tl.tuple, lanes: tl.tuple, step: tl.tensor, c: tl.constexpr) -> tl.tensor:
    n = lanes.index.to(tl.int64)[:, None]
    k, mask = _columns(lanes, step, c.packing, c)
    if c.weight_scaling == "mx":
        w = _load_mxfp4(p, s, lanes, step, c)
    elif c.paired:
        pairs = (
            p.weight.to(tl.pointer_type(tl.uint16)) + n + k.to(tl.int64) * tl.multiple_of(s.weight[1] // 2, 8)
        )
        w = tl.load(pairs, mask, 0)
    else:
        w = tl.load(p.weight + n * s.weight[0] + k.to(tl.int64) * s.weight[1], mask, 0.0)
        if c.packing == 2:
            w = tl.interleave(unpack_e2m1(w.to(tl.uint16), 0), unpack_e2m1(w.to(tl.uint16), 1))
    return w


@triton.jit
def load_weight_tile(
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
def load_x(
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
def _block_scale(p: tl.tuple, s: tl.tuple, n: tl.tensor, k: tl.tensor, c: tl.constexpr) -> tl.tensor:
    down = (tl.minimum(n, c.n - 1) // c.scale_block[0]).to(tl.int64) * s.weight_scale[0]
    scale = tl.load(p.weight_scale + down + tl.minimum(k, c.k - 1) // c.scale_block[1] * s.weight_scale[1])
    return (unpack_e8m0(scale) if c.packing == 2 else scale).to(tl.float32)


@triton.jit
def step_scale(
    p: tl.tuple, s: tl.tuple, weights: tl.tuple, tokens: tl.tuple, step: tl.tensor, c: tl.constexpr
) -> tl.tensor:
    """The product of the scales that change along K, at this step. Lanes past the end read a real one."""
    scale = 1.0
    if c.x_scaling == "group":
        group = tl.minimum(tokens.start + step * c.block_k, c.k - 1) // GROUP
        row = tl.where(tokens.live, tokens.index, 0).to(tl.int64)
        scale = tl.load(p.x_scale + row * s.x_scale[0] + group * s.x_scale[1]).to(tl.float32)[None, :]
    if c.weight_scaling == "block":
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
def _repeat(values: tl.tensor, times: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(values[None, :], [times, values.shape[0]]), [times * values.shape[0]])
