"""What a warp group does with its lanes' states, whether it has whole heads or halves."""

import triton.language as tl

from samebits.kernels.attention.merge import finish, load_epilogue, state_at, store_state
from samebits.kernels.attention.scores import needs_mask, scale_weights, seen_keys, to_scores, weigh
from samebits.kernels.attention.softmax_state import LOWEST, SoftmaxState, fold
from samebits.kernels.attention.specialized.ring import GROUP_ROWS, dot_layout
from samebits.kernels.dots import settled
from samebits.kernels.gluon import gl, gluon
from samebits.kernels.layouts import filled_like


@gluon.jit
def group_offsets(group: gl.constexpr, columns: gl.constexpr) -> gl.tensor:
    """The place of each of a group's rows in its tile, laid out for a dot with so many `columns`."""
    return group * GROUP_ROWS + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, dot_layout(columns)))


@gluon.jit
def no_keys(columns: gl.constexpr) -> tl.tuple:
    offset, zeros = (
        group_offsets(0, columns),
        gl.full([GROUP_ROWS, columns], 0.0, gl.float32, dot_layout(columns)),
    )
    return SoftmaxState(filled_like(offset, LOWEST), filled_like(offset, 0.0), (zeros,))


@gluon.jit
def weigh_tile(
    dots: gl.tensor,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    factor: gl.tensor,
    rows: tl.tuple,
    reader: tl.tuple,
    tile: gl.tensor,
    ring: tl.tuple,
    stage: gl.tensor,
    c: gl.constexpr,
) -> tl.tuple:
    """Return what `weigh` does, and then the unit of the values' dot."""
    by_key: gl.constexpr = gl.SliceLayout(0, dots.type.layout)
    scores = to_scores(dots, factor, ring.scales.index(2 * stage).load(by_key) if c.k_by_token else 0, c)
    if needs_mask(reader, tile):
        scores = gl.where(seen_keys(rows, tile, c), scores, float("-inf"))
    row_max, row_sum, weights, kept = weigh(row_max, row_sum, scores)
    unit = filled_like(kept, 1.0)
    if c.v_by_token:
        scales = ring.scales.index(2 * stage + 1).load(by_key)[None, :]
        if needs_mask(reader, tile):
            weights, kept, unit = scale_weights(
                weights, kept, gl.where(seen_keys(rows, tile, c), scales, 0.0)
            )
            # LLVM would move both branches' products after them, and hold twice the scales in registers.
            weights = settled(weights)
        else:
            weights, kept, unit = scale_weights(weights, kept, scales)
    return row_max, row_sum, weights, kept, unit


@gluon.jit
def beside(x: gl.tensor, tile: gl.tensor) -> gl.tensor:
    """Return a value for each row in the layout of `tile`'s rows. No value leaves its thread."""
    return gl.convert_layout(x, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)


@gluon.jit
def end_lane(
    p: tl.tuple,
    b: tl.tuple,
    total: tl.tuple,
    state: tl.tuple,
    offset: gl.tensor,
    live: gl.tensor,
    reader: tl.tuple,
    tile: gl.tensor,
    first: gl.constexpr,
    c: gl.constexpr,
) -> tl.tuple:
    """Store the state of `tile`'s lane, or fold it into `total`. Returns `total`."""
    if c.stores:
        store_state(
            state_at(p, b, reader.head, tile % c.lanes, reader.row + offset, c), state, live, c, first
        )
        return total
    else:
        return fold(total, state)


@gluon.jit
def write_output(
    p: tl.tuple, s: tl.tuple, total: tl.tuple, rows: tl.tuple, first: gl.constexpr, c: gl.constexpr
) -> None:
    if not c.stores:
        epilogue = load_epilogue(p, s, rows.head, rows.live, c)
        finish(p, s, total, epilogue, rows.token, rows.head, rows.live, rows.broken, c, first)
