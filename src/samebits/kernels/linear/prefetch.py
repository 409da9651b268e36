"""Asking L2 for the start of a tile of tiled weights, ahead of the PDL wait."""

import triton.language as tl

from samebits.kernels import pdl
from samebits.kernels.gluon import gl, gluon
from samebits.kernels.linear.fragments import PLANE_WORDS, UNIT, find_rows
from samebits.kernels.linear.side import prefetch_side


@gluon.jit
def prefetch_runs(
    p: tl.tuple,
    tile: gl.tensor,
    expert: gl.tensor,
    runs: gl.tensor,
    c: gl.constexpr,
    segment: gl.tensor = None,
) -> None:
    """The side words, and the first `runs` of every segment or of one `segment`."""
    if runs > 0:
        # A warp issues its threads' requests one by one, so they are dealt out evenly.
        threads: gl.constexpr = 32 * gl.num_warps()
        thread = gl.arange(0, threads, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        spacing: gl.constexpr = threads // c.block_n
        unit, row = find_rows(tile, thread // spacing, expert, c)
        prefetch_side(p, unit, row, thread % spacing == 0, c)
        # Row r of a unit asks for the start of segment r.
        run_words: gl.constexpr = c.loader.planes * UNIT * PLANE_WORDS
        count = gl.minimum(c.runs - row * c.steps, gl.minimum(runs, c.steps))
        wanted = (thread % spacing == 0) & (row < c.segments if segment is None else row == segment)
        at = p.weight + (unit * c.runs + row * c.steps) * run_words
        pdl.prefetch(at, gl.where(wanted, count * run_words, 0), c)
