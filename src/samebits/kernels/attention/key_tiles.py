"""Reading a tile of keys and values, with their scales.

A tile is a tuple of parts, which the dots take in turn. MLA's key is its value and then the rest.
An 8-bit cache is read as 16-bit pairs, which the hardware can transpose, and so each piece is two FP16 parts:
its even columns, then its odd ones.
"""

import triton
import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.attention.cache import Place, exists, head_tile, load_heads, place_of, slot
from samebits.kernels.attention.key_lanes import TILE, tile_at
from samebits.kernels.bits import find_bit
from samebits.kernels.conversions import load_bytes, widen_byte
from samebits.kernels.layouts import arange
from samebits.kernels.reductions import pick

# The narrowest part that a dot takes.
MIN_PART = tl.constexpr(16)
# The pages of this many tiles are looked up at once.
STEPS = tl.constexpr(32)


@triton.jit
def is_wanted(reader: tl.tuple, key: tl.tensor, run: tl.constexpr, c: tl.constexpr) -> tl.tensor:
    """Whether a run of keys has any to read. Without a window, no tile of a walk starts too early."""
    wanted = key < reader.high
    if c.window is not None or c.chunk is not None:
        wanted &= key + run > reader.low
    return wanted


@triton.jit
def _usable(p: tl.tuple, b: tl.tuple, place: tl.tuple, wanted: tl.tensor) -> tl.tuple:
    """Return the key's page, the value's page, and whether a wanted page is out of range.

    Page 0 stands in for such a page, which spares the loads a mask.
    """
    found = exists(p, b, place)
    page, v_page = tl.where(found, place.page, 0).to(tl.int32), tl.where(found, place.v_page, 0).to(tl.int32)
    return page, v_page, wanted & ~found


@triton.jit
def look_ahead(
    p: tl.tuple, s: tl.tuple, b: tl.tuple, reader: tl.tuple, walk: tl.tuple, step: tl.tensor, c: tl.constexpr
) -> tl.tuple:
    """Return the next STEPS steps' tiles, each run's K pages and V pages, and whether a page is missing.

    A lookup in every step would wait behind the loads in flight. These stay in registers, a step to a thread.
    """
    steps = step + arange(STEPS)
    tiles, missing = tile_at(walk, steps, c), steps < 0
    pages: tl.tuple = ()
    v_pages: tl.tuple = ()
    for run in tl.static_range(TILE // c.run if c.run > 1 else 0):
        key = tiles * TILE + run * c.run
        wanted = is_wanted(reader, key, c.run, c) & (steps < walk.steps)
        page, v_page, lost = _usable(p, b, place_of(p, s, b, reader.sequence, key, wanted, False, c), wanted)
        pages, v_pages, missing = pages + (page,), v_pages + (v_page,), missing | lost
    return tiles, pages, v_pages, tl.max(missing.to(tl.int32)) > 0


@triton.jit
def keep_ahead(
    p: tl.tuple,
    s: tl.tuple,
    b: tl.tuple,
    reader: tl.tuple,
    walk: tl.tuple,
    ahead: tl.tuple,
    step: tl.tensor,
    c: tl.constexpr,
) -> tl.tuple:
    """Return `ahead`, or the next `look_ahead` if `step` has passed its end."""
    if (step % STEPS.value == 0) & (step > 0):
        ahead = look_ahead(p, s, b, reader, walk, step, c)
    return ahead


@triton.jit
def _once(values: tl.tensor) -> tl.tensor:
    """Make one thread compute each value. Otherwise Triton recomputes them in every thread of a load."""
    return tl.gather(values, tl.arange(0, TILE), 0)


@triton.jit
def _gather(
    p: tl.tuple, s: tl.tuple, b: tl.tuple, reader: tl.tuple, key: tl.tensor, c: tl.constexpr
) -> tl.tuple:
    """Return each key's `Place`, by a draft's path or a beam's indices, and whether a key is missing."""
    sequence, position, wanted = reader.sequence, key, is_wanted(reader, key, 1, c)
    valid = wanted
    if c.scope == "token":
        position = tl.where(
            key < reader.cached, key, reader.cached + find_bit(reader.words, key - reader.cached)
        )
    if p.beam_indices is not None:
        request, own = (sequence // b.beams).to(tl.int64), (sequence % b.beams).to(tl.int64)
        row = p.beam_indices + request * s.beam_indices[0] + own * s.beam_indices[1]
        beam = tl.load(row + position.to(tl.int64) * s.beam_indices[2], wanted, -1)
        sequence, valid = request * b.beams + beam, (beam >= 0) & (beam < b.beams)
    page, v_page, lost = _usable(p, b, place_of(p, s, b, sequence, position, valid, False, c), wanted)
    page = _once(page)
    place = Place(
        _once(position) if c.scope == "token" else key,
        page,
        page if p.v_page_table is None else _once(v_page),
    )
    return place, tl.max(lost.to(tl.int32)) > 0


@triton.jit
def find_tile(
    p: tl.tuple, s: tl.tuple, b: tl.tuple, reader: tl.tuple, ahead: tl.tuple, step: tl.tensor, c: tl.constexpr
) -> tl.tuple:
    """Return a step's tile, the `Place` of each of its runs, and whether a wanted key is missing.

    A run's place holds scalars. A gathered tile has a single place, which holds vectors.
    """
    tiles, pages, v_pages, missing = ahead
    now = arange(STEPS) == step % STEPS.value
    tile = pick(tiles, now)
    if c.run == 1:
        place, missing = _gather(p, s, b, reader, tile * TILE + tl.arange(0, TILE), c)
        return tile, (place,), missing
    else:
        runs: tl.tuple = ()
        for run in tl.static_range(len(pages)):
            page = pick(pages[run], now)
            v_page = page if p.v_page_table is None else pick(v_pages[run], now)
            runs += ((tile * TILE + run * c.run, page, v_page),)
        return tile, [Place(at[0], at[1], at[2]) for at in runs], missing


@triton.jit
def key_starts(
    cache: tl.tensor,
    strides: tl.tuple,
    step: tl.tensor,
    places: tl.tuple,
    of_values: tl.constexpr,
    head: tl.tensor,
    index: tl.tensor,
    c: tl.constexpr,
) -> tl.tensor:
    """Return the address at which the key, value or scale at each `index` of a tile begins."""
    runs = [slot(cache, strides, at.v_page if of_values else at.page, at.position, head, c) for at in places]
    start = runs[0]
    for run in tl.static_range(1, len(runs)):
        start = tl.where(index // c.run == run, runs[run], start)
    starts = start + (index % c.run).to(tl.int64) * step
    if c.aligned and cache.dtype.element_ty != tl.float32:
        # Triton 3.9 forgets the alignment of what `where` chose, and would load one element at a time.
        starts = tl.multiple_of(starts, 16)
    return starts


@triton.jit
def _load_bytes(
    starts: tl.tensor, stride: tl.tensor, live: tl.tensor, width: tl.constexpr, transposed: tl.constexpr
) -> tl.tensor:
    pointers, mask = head_tile(starts, stride, live, width, max(triton.next_power_of_2(width), MIN_PART))
    picked = load_bytes(pointers, mask)
    return picked.T if transposed else picked


@triton.jit
def _load_parts(
    starts: tl.tensor,
    stride: tl.tensor,
    live: tl.tensor,
    width: tl.constexpr,
    transposed: tl.constexpr,
    c: tl.constexpr,
) -> tl.tuple:
    """Load a tile's parts, each [TILE, columns]. A part that its dot transposes is loaded transposed."""
    dtype: tl.constexpr = starts.dtype.element_ty
    if c.parts == 1:
        parts: tl.tuple = (load_heads(starts, stride, live, width, MIN_PART, transposed),)
    else:
        if c.paired:
            pairs = load_heads(
                starts.to(tl.pointer_type(tl.uint16)), 1, live, width // 2, MIN_PART, transposed
            )
        else:
            even = _load_bytes(starts, 2 * stride, live, width // 2, transposed)
            pairs = even | _load_bytes(starts + stride, 2 * stride, live, width // 2, transposed) << 8
        parts = (widen_byte(pairs, 0, dtype), widen_byte(pairs, 1, dtype))
    return [part.T if transposed else part for part in parts]


@triton.jit
def load_tile(
    p: tl.tuple,
    s: tl.tuple,
    reader: tl.tuple,
    places: tl.tuple,
    tile: tl.tensor,
    c: tl.constexpr,
) -> tl.tuple:
    """Load a tile's keys, values, K scales and V scales, all of which are zero where nothing is read.

    Only scales for each token are loaded here. A 0 stands in for any other kind.
    """
    index = tl.arange(0, TILE)
    live = is_wanted(reader, tile * TILE + index, 1, c)
    starts = key_starts(p.k_cache, s.k_cache, c.k_step, places, False, reader.head, index, c)
    if c.reads_once:
        values = _load_parts(starts, s.k_cache[3], live, c.dv, False, c)
        keys = values + _load_parts(starts + c.dv * s.k_cache[3], s.k_cache[3], live, c.d - c.dv, False, c)
    else:
        keys = _load_parts(starts, s.k_cache[3], live, c.d, not c.keys_as_rows, c)
        starts = key_starts(p.v_cache, s.v_cache, c.v_step, places, True, reader.head, index, c)
        values = _load_parts(starts, s.v_cache[3], live, c.dv, c.keys_as_rows, c)
    k_scale, v_scale = 0, 0
    if c.k_by_token:
        k_scale = tl.load(
            key_starts(p.k_scale, s.k_scale, s.k_scale[1], places, False, reader.head, index, c), live, 0.0
        )
    if c.v_by_token:
        v_scale = tl.load(
            key_starts(p.v_scale, s.v_scale, s.v_scale[1], places, True, reader.head, index, c), live, 0.0
        )
    return keys, values, k_scale, v_scale


@triton.jit
def prefetch_tile(
    p: tl.tuple,
    s: tl.tuple,
    b: tl.tuple,
    reader: tl.tuple,
    walk: tl.tuple,
    stale: tl.constexpr,
    c: tl.constexpr,
) -> None:
    """Ask L2 for a walk's first tile, in pieces of keys that lie side by side."""
    pieces: tl.constexpr = TILE // c.adjacent
    # A warp issues its threads' requests one by one, so they are dealt out evenly, and never twice.
    spacing: tl.constexpr = max(c.threads // (2 * pieces), 1)
    thread = arange(2 * pieces * spacing)
    request = thread // spacing
    key, is_key = tile_at(walk, walk.steps * 0, c) * TILE + request // 2 * c.adjacent, request % 2 == 0
    wanted = is_wanted(reader, key, c.adjacent, c) & (walk.steps > 0) & (thread % spacing == 0)
    at = place_of(p, s, b, reader.sequence, key, wanted, stale, c)
    count = tl.where(exists(p, b, at), tl.minimum(reader.high - key, c.adjacent), 0)
    keys = slot(p.k_cache, s.k_cache, at.page, key, reader.head, c)
    values = slot(p.v_cache, s.v_cache, at.v_page, key, reader.head, c)
    pdl.prefetch(tl.where(is_key, keys, values), count * tl.where(is_key, c.d, 0 if c.latent else c.dv), c)
    if c.k_by_token and c.v_by_token:
        keys = slot(p.k_scale, s.k_scale, at.page, key, reader.head, c)
        values = slot(p.v_scale, s.v_scale, at.v_page, key, reader.head, c)
        side_by_side = (s.k_scale[1] == 1) & (s.v_scale[1] == 1)
        pdl.prefetch(tl.where(is_key, keys, values), tl.where(side_by_side, count, 0), c)
