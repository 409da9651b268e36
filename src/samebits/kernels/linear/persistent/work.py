"""The persistent kernel's constants, its ring in shared memory, and the pieces of work that a block takes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from samebits.kernels.experts.jobs import HEADER, NO_EXPERT
from samebits.kernels.gluon import gl, gluon
from samebits.kernels.linear.tiled_few_rows import TiledConfig

GROUP_ROWS = tl.constexpr(64)
# Token tiles that sweep the weight together, so that it comes from L2 for all but the first.
BAND = tl.constexpr(16)


@dataclass(frozen=True, kw_only=True)
class PersistentConfig(TiledConfig):
    """`block_n` is the height of one warp group's tile. A run is what one stage of the ring holds."""

    groups: int
    spread: bool  # each segment is a piece of work of its own, whose sums `fold_kernel` adds
    gathers: bool  # x's rows come one by one, and not by the copy engine

    @property
    def turns(self) -> bool:
        """Whether two groups take turns at the tensor cores. Those on 16-bit weights have no other work."""
        return self.groups == 2 and self.loader.bits != 16

    @property
    def ahead(self) -> bool:
        """Whether a group reads the next stage's tiled weights before it has released this stage."""
        return self.stages > 2

    @property
    def block_rows(self) -> int:
        return self.groups * self.block_n

    @property
    def folds(self) -> bool:
        return self.segments > 1 and not self.spread

    @property
    def weight_tiles(self) -> int:
        """How many a stage holds for each group."""
        return self.loader.planes if self.loader.tiled else 1


class Ring(NamedTuple):
    weights: Any
    inputs: Any
    filled: Any
    emptied: Any


class Work(NamedTuple):
    tile: Any  # of the first warp group
    job: Any  # a tile of tokens, or a row of the routing's table
    segment: Any
    expert: Any
    first_run: Any
    runs: Any  # 0 for an empty job


@gluon.jit
def count_work(jobs: gl.tensor, c: gl.constexpr) -> gl.tensor:
    return jobs * (triton.cdiv(c.n, c.block_rows) * (c.segments if c.spread else 1))


@gluon.jit
def find_work(index: gl.tensor, jobs: gl.tensor, routes: tl.tuple, c: gl.constexpr) -> tl.tuple:
    tiles: gl.constexpr = triton.cdiv(c.n, c.block_rows)
    segment, first_run, runs = index * 0, index * 0, index * 0 + c.runs
    if c.spread:
        segment, index = index % c.segments, index // c.segments
        first_run = segment * c.steps
        runs = gl.maximum(gl.minimum(c.runs - first_run, c.steps), 0)
    first, within = index // (BAND * tiles) * BAND, index % (BAND * tiles)
    height = gl.minimum(jobs - first, BAND)
    job, expert = first + within % height, index * 0
    if c.routing is not None:
        expert = gl.load(routes.table + job * (HEADER + c.block_m))
        runs = gl.where(expert == NO_EXPERT, 0, runs)
    return Work(within // height * c.groups, job, segment, expert, first_run, runs)


@gluon.jit
def first_row(work: tl.tuple, rows: gl.tensor, c: gl.constexpr) -> gl.tensor:
    """The copy engine is slow to fill rows that do not exist, so the last two tiles overlap."""
    return gl.minimum(work.job * c.block_m, rows - c.block_m)


@gluon.jit
def find_tokens(
    work: tl.tuple, index: gl.tensor, rows: gl.tensor, routes: tl.tuple, c: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Returns a tile's rows of the output, and which of them are this tile's to store."""
    if c.routing is not None:
        entry = routes.table + work.job * (HEADER + c.block_m)
        live = index < gl.load(entry + 1)
        return gl.where(live, gl.load(entry + HEADER + index), 0), live
    elif c.gathers:
        return work.job * c.block_m + index, work.job * c.block_m + index < rows
    else:
        m = first_row(work, rows, c) + index
        return m, m >= work.job * c.block_m


@gluon.jit
def advance(stage: gl.tensor, phase: gl.tensor, c: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    wraps = stage == c.stages - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)
