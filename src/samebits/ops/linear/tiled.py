"""The launches of the few-row kernel on tiled weights, and of the kernel that unpacks such a weight."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from samebits.formats import Parts, format_of
from samebits.formats.plain import Unpacked
from samebits.kernels.experts.jobs import Routing
from samebits.kernels.linear import unpack
from samebits.kernels.linear.config import LinearArgs
from samebits.kernels.linear.fragments import RUN, UNIT
from samebits.kernels.linear.tiled_few_rows import TiledFewRowsConfig, tiled_few_rows_kernel
from samebits.kernels.linear.unpack import UnpackArgs, UnpackConfig, unpack_kernel
from samebits.ops.checks import Meta, strides_of
from samebits.ops.launch import Launch, Target, allocate, cdiv
from samebits.ops.linear.launches import Options, epilogue_fields
from samebits.ops.linear.rule import Problem
from samebits.ops.linear.tiled_rule import FewRows


class Jobs(NamedTuple):
    """What makes a product a projection of `experts`."""

    routing: Routing
    tokens: int
    total: int


def tiled_fields(
    p: Problem, o: Options, block_n: int, block_m: int, target: Target, jobs: Jobs | None
) -> dict[str, Any]:
    """The fields of a `TiledConfig` that its two kernels fill alike."""
    own = {"k": p.k, "segment": p.segment, "routing": jobs and jobs.routing}
    return epilogue_fields(p, o, block_n, block_m, target) | own


@dataclass(frozen=True)
class _FewRows:
    main: Launch

    def __call__(self, args: tuple[Any, ...], routes: Any = None) -> None:
        self.main(args, routes)


def plan_few_rows(
    m: LinearArgs,
    strides: LinearArgs,
    p: Problem,
    o: Options,
    schedule: FewRows,
    target: Target,
    jobs: Jobs | None = None,
) -> _FewRows:
    """What to call with the arguments. With `jobs` it also takes routes."""
    rows, count = (jobs.tokens, jobs.total) if jobs else (p.rows, cdiv(p.rows, schedule.block_m))
    iterations = cdiv(p.segment, RUN.value * schedule.unroll)
    c = TiledFewRowsConfig(
        **tiled_fields(p, o, schedule.block_n, schedule.block_m, target, jobs),
        stages=min(schedule.stages, iterations),
        row_warps=schedule.row_warps,
        unroll=schedule.unroll,
        early=p.early and target.overlaps(o.pdl) and not jobs,
    )
    release_at = max(iterations - schedule.release_lead, 0) if schedule.release_lead else 0
    grid, constants = (cdiv(p.n, c.block_n), count), (strides, rows, schedule.prefetch, release_at, c)
    return _FewRows(Launch(tiled_few_rows_kernel, grid, constants, m.out.device, target, warps=c.warps))


class Unpacking(NamedTuple):
    """Fills scratch memory with the 16-bit values of a tiled weight, or of some of its rows."""

    launch: Launch
    scratch: Meta
    shape: tuple[int, ...]  # of the matrices within it

    @property
    def matrices(self) -> Meta:
        return self.scratch._replace(shape=torch.Size(self.shape))

    def run(self, data: torch.Tensor, side: torch.Tensor, table: Any, rows: Any = None) -> torch.Tensor:
        scratch = allocate(self.scratch)
        self.launch((data, side, table, rows, scratch))
        return scratch[..., : self.shape[-2], : self.shape[-1]]


def plan_unpacking(
    parts: Parts, dtype: torch.dtype, pdl: str, target: Target, rows: Meta | None = None
) -> Unpacking:
    """`parts` describes the weight, and `rows` the indices of some rows of it."""
    stored_as: Any = format_of(parts.format)
    *experts, units, _ = parts.data.shape
    height, n = (units * UNIT.value, stored_as.n) if rows is None else (rows.shape[0],) * 2
    scratch = Meta.fresh((*experts, height, stored_as.runs * RUN.value), dtype, parts.data.device)
    count, loader = scratch.shape[:-1].numel(), stored_as.loader(parts.data, stored_as.n, False)
    grid = (cdiv(count, unpack.ROWS.value) * cdiv(stored_as.runs, unpack.RUNS.value),)
    constants = (
        strides_of(UnpackArgs(None, None, None, rows, None)),
        count,
        UnpackConfig(stored_as.runs, loader, target.overlaps(pdl)),
    )
    return Unpacking(
        Launch(unpack_kernel, grid, constants, scratch.device, target), scratch, (*experts, n, stored_as.k)
    )


def unpacked_options(o: Options, p: Problem) -> Options:
    """For the plain kernels on the scratch. It has just been written, so nothing of it may load early."""
    key = Unpacked(p.loader.row_scales, p.loader.four_bit).key
    return o._replace(format=key, pdl="safe" if o.pdl == "early" else o.pdl, schedule=None)
