"""The warps that keep the ring full. They widen an 8-bit cache's tiles to FP16 on the way."""

from typing import Any, NamedTuple

import triton.language as tl

from samebits.kernels.attention.cache import head_tile
from samebits.kernels.attention.key_lanes import TILE
from samebits.kernels.attention.key_tiles import find_tile, is_wanted, keep_ahead, key_starts, look_ahead
from samebits.kernels.attention.softmax_state import in_parts
from samebits.kernels.attention.specialized.ring import (
    allocate_tiles,
    allocate_vectors,
    announce,
    await_room,
    copy_layout,
    stage_of,
)
from samebits.kernels.gluon import async_copy, block_barrier, copy_async, fence_async_shared, gl, gluon

# Four int8 values, each as the FP16 value 1152 above it: see `widen_byte`.
FOUR_INT8 = tl.constexpr(
    "{ .reg .b32 t; xor.b32 t, $2, 0x80808080;"
    " prmt.b32 $0, t, 0x64646464, 0x4140; prmt.b32 $1, t, 0x64646464, 0x4342; }"
)
# The loading warps have the registers to widen this many keys at a time.
WIDENED_KEYS = tl.constexpr(16)


class Landing(NamedTuple):
    """The buffers that tiles are copied to. For a 16-bit cache they are the ring's own."""

    k: Any
    v: Any
    scales: Any


@gluon.jit
def _copy_piece(
    into: gl.shared_memory_descriptor,
    cache: gl.tensor,
    strides: tl.tuple,
    first: gl.constexpr,
    of_values: gl.constexpr,
    reader: tl.tuple,
    places: tl.tuple,
    tile: gl.tensor,
    c: gl.constexpr,
) -> None:
    """Start to copy a tile's columns from `first` on. What is not read becomes zero."""
    columns: gl.constexpr = into.shape[1]
    index = gl.arange(0, TILE, gl.SliceLayout(1, copy_layout(columns, into.dtype.primitive_bitwidth)))
    starts = key_starts(
        cache, strides, c.v_step if of_values else c.k_step, places, of_values, reader.head, index, c
    )
    live = is_wanted(reader, tile * TILE + index, 1, c)
    pointers, mask = head_tile(
        starts + first, 1, live, min((c.dv if of_values else c.d) - first, columns), columns
    )
    copy_async(into, pointers, mask)


@gluon.jit
def _copy_tile(
    p: tl.tuple,
    s: tl.tuple,
    reader: tl.tuple,
    places: tl.tuple,
    tile: gl.tensor,
    landing: tl.tuple,
    at: gl.tensor,
    c: gl.constexpr,
) -> None:
    for i in gl.static_range(len(c.keys)):
        _copy_piece(
            landing.k[i].index(at), p.k_cache, s.k_cache, c.keys[i][0], False, reader, places, tile, c
        )
    for i in gl.static_range(0 if c.reads_once else len(c.values)):
        _copy_piece(
            landing.v[i].index(at), p.v_cache, s.v_cache, c.values[i][0], True, reader, places, tile, c
        )
    index = gl.arange(0, TILE, gl.BlockedLayout([1], [32], [4], [0]))
    live = is_wanted(reader, tile * TILE + index, 1, c)
    if c.k_by_token:
        scales = key_starts(p.k_scale, s.k_scale, s.k_scale[1], places, False, reader.head, index, c)
        copy_async(landing.scales.index(2 * at), scales, live)
    if c.v_by_token:
        scales = key_starts(p.v_scale, s.v_scale, s.v_scale[1], places, True, reader.head, index, c)
        copy_async(landing.scales.index(2 * at + 1), scales, live)


@gluon.jit
def _widen(stored: gl.shared_memory_descriptor, into: tl.tuple) -> None:
    """Each thread reads as many bytes as give it 16 bytes of each FP16 part."""
    for first in gl.static_range(0, TILE, WIDENED_KEYS):
        x = stored.slice(first, WIDENED_KEYS).load(copy_layout(stored.shape[1], 16 // len(into)))
        if x.dtype == gl.int8:
            x = gl.inline_asm_elementwise(FOUR_INT8, "=r,=r,r", [x], gl.float16, True, 4) - 1152.0
        parts = in_parts(x.to(gl.float16), len(into))
        for i in gl.static_range(len(into)):
            into[i].slice(first, WIDENED_KEYS).store(parts[i])


@gluon.jit
def _widen_tile(landing: tl.tuple, at: gl.tensor, ring: tl.tuple, stage: gl.tensor, c: gl.constexpr) -> None:
    _widen(landing.k[0].index(at), [part.index(stage) for part in ring.k])
    for i in gl.static_range(len(ring.v)):
        _widen(landing.v[i].index(at), (ring.v[i].index(stage),))
    if c.k_by_token or c.v_by_token:
        for side in gl.static_range(2):
            scales = landing.scales.index(2 * at + side).load(gl.BlockedLayout([1], [32], [4], [0]))
            ring.scales.index(2 * stage + side).store(scales)


@gluon.jit
def load(
    p: tl.tuple, s: tl.tuple, b: tl.tuple, reader: tl.tuple, walk: tl.tuple, ring: tl.tuple, c: gl.constexpr
) -> None:
    """Each round hands over the tile that was asked for `lag` rounds ago, and asks for one more."""
    slots: gl.constexpr = c.lag if c.parts == 2 else c.stages
    if c.parts == 2:
        dtype: gl.constexpr = p.k_cache.dtype.element_ty
        values = [allocate_tiles(dtype, slots, piece.shape[2]) for piece in ring.v]
        landing = Landing((allocate_tiles(dtype, slots, c.keys[0][1]),), values, allocate_vectors(2 * slots))
    else:
        landing = Landing(ring.k, ring.v, 0)
    ahead = look_ahead(p, s, b, reader, walk, 0, c)
    for step in range(walk.steps + c.lag):
        at, landed = step % slots, step - c.lag
        if landed >= 0:
            async_copy.wait_group(c.lag - 1)
            if c.parts == 2:
                # A thread widens bytes that others copied.
                block_barrier()
                await_room(landed, c)
                _widen_tile(landing, at, ring, stage_of(landed, c), c)
            fence_async_shared()
            announce(ring.filled, landed, c)
        if step < walk.steps:
            ahead = keep_ahead(p, s, b, reader, walk, ahead, step, c)
            tile, places, _ = find_tile(p, s, b, reader, ahead, step, c)
            if c.parts == 1:
                await_room(step, c)
            _copy_tile(p, s, reader, places, tile, landing, at, c)
        async_copy.commit_group()
