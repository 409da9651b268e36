"""Reading a tile of keys and values, with their scales.

A tile is a tuple of parts, which the dots take in turn. A latent key is its value and then the rest.
An 8-bit cache is read as 16-bit pairs, which the hardware can transpose, and so each piece is two FP16 parts:
its even columns, then its odd ones.
"""

import triton
import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.bits import find_bit
from samebits.kernels.cache import exists, load_heads, place_of, slot
from samebits.kernels.formats import widen_byte
from samebits.kernels.key_lanes import TILE, next_tile

# The narrowest part that a dot takes.
MIN_PART = tl.constexpr(16)


@triton.jit
def _wanted(reader: tl.tuple, key: tl.tensor, run: tl.constexpr, c: tl.constexpr) -> tl.tensor:
    """Whether a run of keys has any to read. Without a window, no tile of a walk starts too early."""
    wanted = key < reader.high
    if c.window is not None or c.chunk is not None:
        wanted &= key + run > reader.low
    return wanted


@triton.jit
def look_up(
    p: tl.tuple, s: tl.tuple, b: tl.tuple, reader: tl.tuple, tile: tl.tensor, c: tl.constexpr
) -> tl.tuple:
    """The `Place` of each run of a tile's keys, as scalars. A gathered tile has one, of vectors."""
    places: tl.tuple = ()
    if c.run == 1:
        position = tile * TILE + tl.arange(0, TILE)
        sequence, wanted = reader.sequence, _wanted(reader, position, 1, c) & (position >= 0)
        if c.scope == "token":
            draft = reader.cached + find_bit(reader.words, position - reader.cached)
            position = tl.where(position < reader.cached, position, draft)
        if p.beam_indices is not None:
            request, own = (sequence // b.beams).to(tl.int64), (sequence % b.beams).to(tl.int64)
            row = p.beam_indices + request * s.beam_indices[0] + own * s.beam_indices[1]
            beam = tl.load(row + position.to(tl.int64) * s.beam_indices[2], wanted, -1)
            sequence, wanted = request * b.beams + beam, (beam >= 0) & (beam < b.beams)
        places += (place_of(p, s, b, sequence, position, wanted, False, c),)
    else:
        for run in tl.static_range(TILE // c.run):
            key = tile * TILE + run * c.run
            places += (
                place_of(
                    p, s, b, reader.sequence, key, _wanted(reader, key, c.run, c) & (key >= 0), False, c
                ),
            )
    return places


@triton.jit
def is_missing(
    p: tl.tuple, b: tl.tuple, reader: tl.tuple, places: tl.tuple, tile: tl.tensor, c: tl.constexpr
) -> tl.tensor:
    """Whether a key that the block should read has a page or a beam out of range."""
    if c.run == 1:
        missing = _wanted(reader, tile * TILE + tl.arange(0, TILE), 1, c) & ~exists(p, b, places[0])
        return tl.max(missing.to(tl.int32)) > 0
    else:
        missing = tl.full([], False, tl.int1)
        for run in tl.static_range(len(places)):
            missing |= _wanted(reader, places[run].position, c.run, c) & ~exists(p, b, places[run])
        return missing


@triton.jit
def _by_key(values: tl.tuple, c: tl.constexpr) -> tl.tensor:
    """[TILE] from a value for each run."""
    spread = tl.broadcast_to(values[0], [TILE])
    for run in tl.static_range(1, len(values)):
        spread = tl.where(tl.arange(0, TILE) // c.run == run, values[run], spread)
    return spread


@triton.jit
def _starts(
    cache: tl.tensor,
    strides: tl.tuple,
    step: tl.tensor,
    places: tl.tuple,
    of_values: tl.constexpr,
    head: tl.tensor,
    c: tl.constexpr,
) -> tl.tensor:
    runs = [slot(cache, strides, at.v_page if of_values else at.page, at.position, head, c) for at in places]
    return _by_key(runs, c) + (tl.arange(0, TILE) % c.run).to(tl.int64) * step


@triton.jit
def _load_parts(
    starts: tl.tensor, stride: tl.tensor, live: tl.tensor, width: tl.constexpr, c: tl.constexpr
) -> tl.tuple:
    dtype: tl.constexpr = starts.dtype.element_ty
    if c.parts == 1:
        return (load_heads(starts, stride, live, width),)
    else:
        if c.paired:
            pairs = load_heads(starts.to(tl.pointer_type(tl.uint16)), 1, live, width // 2, MIN_PART)
        else:
            even = load_heads(starts, 2 * stride, live, width // 2, MIN_PART).to(tl.uint8, bitcast=True)
            odd = load_heads(starts + stride, 2 * stride, live, width // 2, MIN_PART).to(
                tl.uint8, bitcast=True
            )
            pairs = even.to(tl.uint16) | odd.to(tl.uint16) << 8
        return widen_byte(pairs, 0, dtype), widen_byte(pairs, 1, dtype)


@triton.jit
def load_tile(
    p: tl.tuple,
    s: tl.tuple,
    b: tl.tuple,
    reader: tl.tuple,
    places: tl.tuple,
    tile: tl.tensor,
    c: tl.constexpr,
) -> tl.tuple:
    """Keys, values, and any scales by token (else 0). All are zero where there is nothing to read."""
    live = _wanted(reader, tile * TILE + tl.arange(0, TILE), 1, c)
    live &= _by_key([exists(p, b, at) for at in places], c)
    starts = _starts(p.k_cache, s.k_cache, c.k_step, places, False, reader.head, c)
    if c.reads_once:
        values = _load_parts(starts, s.k_cache[3], live, c.dv, c)
        keys = values + _load_parts(starts + c.dv * s.k_cache[3], s.k_cache[3], live, c.d - c.dv, c)
    else:
        keys = _load_parts(starts, s.k_cache[3], live, c.d, c)
        starts = _starts(p.v_cache, s.v_cache, c.v_step, places, True, reader.head, c)
        values = _load_parts(starts, s.v_cache[3], live, c.dv, c)
    k_scale, v_scale = 0, 0
    if c.k_by_token:
        k_scale = tl.load(
            _starts(p.k_scale, s.k_scale, s.k_scale[1], places, False, reader.head, c), live, 0.0
        )
    if c.v_by_token:
        v_scale = tl.load(
            _starts(p.v_scale, s.v_scale, s.v_scale[1], places, True, reader.head, c), live, 0.0
        )
    return keys, values, k_scale, v_scale


@triton.jit
def prefetch_tiles(
    p: tl.tuple, s: tl.tuple, b: tl.tuple, reader: tl.tuple, walk: tl.tuple, c: tl.constexpr
) -> None:
    """Ask L2 for a walk's first tiles, in pieces of keys that lie side by side."""
    pieces: tl.constexpr = TILE // c.adjacent
    # A warp issues its lanes' requests one by one, so they are dealt out evenly, and never twice.
    spacing: tl.constexpr = max(c.threads // (2 * pieces * c.prefetch), 1)
    thread = tl.arange(0, 2 * pieces * c.prefetch * spacing)
    request = thread // spacing
    step, is_key = request // 2 // pieces, request % 2 == 0
    tile, tiles = walk.start, thread * 0
    for i in tl.static_range(tl.constexpr(c.prefetch)):
        tiles, tile = tl.where(step == i, tile, tiles), next_tile(walk, tile, c)
    key = tiles * TILE + request // 2 % pieces * c.adjacent
    wanted = _wanted(reader, key, c.adjacent, c) & (step < walk.steps) & (thread % spacing == 0)
    at = place_of(p, s, b, reader.sequence, key, wanted, not c.early, c)
    count = tl.where(exists(p, b, at), tl.minimum(reader.high - key, c.adjacent), 0)
    keys = slot(p.k_cache, s.k_cache, at.page, key, reader.head, c)
    values = slot(p.v_cache, s.v_cache, at.v_page, key, reader.head, c)
    pdl.prefetch(tl.where(is_key, keys, values), count * tl.where(is_key, c.d, 0 if c.latent else c.dv), c)
    if c.k_by_token and c.v_by_token:
        keys = slot(p.k_scale, s.k_scale, at.page, key, reader.head, c)
        values = slot(p.v_scale, s.v_scale, at.v_page, key, reader.head, c)
        side_by_side = (s.k_scale[1] == 1) & (s.v_scale[1] == 1)
        pdl.prefetch(tl.where(is_key, keys, values), tl.where(side_by_side, count, 0), c)
