"""The launches of `linear` and `experts` on tiled weights, and of the kernel that unpacks such a weight."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from samebits.formats import Parts, format_of
from samebits.formats.plain import Unpacked
from samebits.kernels.experts.jobs import Routing
from samebits.kernels.gluon import TensorDescriptor
from samebits.kernels.linear import unpack
from samebits.kernels.linear.config import LinearArgs
from samebits.kernels.linear.fragments import RUN, UNIT
from samebits.kernels.linear.tiled_few_rows import TiledFewRowsConfig, tiled_few_rows_kernel
from samebits.kernels.linear.tiled_many_rows import (
    GROUP_ROWS,
    INPUT_LAYOUT,
    WEIGHT_BLOCK,
    WEIGHT_LAYOUT,
    TiledManyRowsConfig,
    tiled_many_rows_kernel,
)
from samebits.kernels.linear.unpack import UnpackArgs, UnpackConfig, unpack_kernel
from samebits.ops.checks import Meta, strides_of
from samebits.ops.launch import Launch, Target, allocate, cdiv
from samebits.ops.linear.launches import Options, TmaLayout, epilogue_fields, plan_fold
from samebits.ops.linear.rule import Problem
from samebits.ops.linear.tiled_rule import FewRows, ManyRows


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """The plan has checked what Triton would check on every call."""


@dataclass(frozen=True)
class _FewRows:
    main: Launch

    def __call__(self, args: tuple[Any, ...], routes: Any = None) -> None:
        self.main(args, routes)


@dataclass(frozen=True)
class _ManyRows:
    main: Launch
    weight_layout: TmaLayout
    x_layout: TmaLayout | None
    fold: Launch | None
    sums: Meta | None

    def __call__(self, args: tuple[Any, ...], routes: Any = None) -> None:
        a = LinearArgs(*args)
        weight_tiles = _Descriptor(a.weight, *self.weight_layout, WEIGHT_LAYOUT.value)
        x_tiles = None if self.x_layout is None else _Descriptor(a.x, *self.x_layout, INPUT_LAYOUT.value)
        sums = None if self.sums is None else allocate(self.sums)
        self.main(args, weight_tiles, x_tiles, sums, routes)
        if self.fold is not None:
            self.fold(args, sums)


class Jobs(NamedTuple):
    """What makes a product a projection of `experts`."""

    routing: Routing
    tokens: int
    total: int


def _weight_layout(data: Meta, p: Problem) -> TmaLayout:
    *experts, units, words = data.shape
    pairs, steps = (p.n // 16, [words, p.n // 16 * words]) if p.gated else (units // 2, [2 * words, words])
    return TmaLayout(
        [*experts, pairs, 2, words] if experts else [1, pairs, 2, words],
        [units * words, *steps, 1],
        [*WEIGHT_BLOCK],
    )


def plan_launches(
    m: LinearArgs,
    strides: LinearArgs,
    p: Problem,
    o: Options,
    schedule: FewRows | ManyRows,
    target: Target,
    jobs: Jobs | None = None,
) -> _FewRows | _ManyRows:
    """What to call with the arguments. With `jobs` it also takes routes, and `m.weight` is the stack."""
    block_n = schedule.block_n if isinstance(schedule, FewRows) else GROUP_ROWS.value
    fields = epilogue_fields(p, o, block_n, schedule.block_m, target)
    fields |= {"k": p.k, "segment": p.segment, "routing": jobs and jobs.routing}
    rows, count = (jobs.tokens, jobs.total) if jobs else (p.rows, cdiv(p.rows, schedule.block_m))
    if isinstance(schedule, FewRows):
        iterations = cdiv(p.segment, RUN.value * schedule.unroll)
        few = TiledFewRowsConfig(
            **fields,
            stages=min(schedule.stages, iterations),
            row_warps=schedule.row_warps,
            unroll=schedule.unroll,
            early=p.early and fields["pdl"] and not jobs,
        )
        release_at = max(iterations - schedule.release_lead, 0) if schedule.release_lead else 0
        grid, constants = (cdiv(p.n, block_n), count), (strides, rows, schedule.prefetch, release_at, few)
        return _FewRows(Launch(tiled_few_rows_kernel, grid, constants, m.out.device, target, warps=few.warps))

    spread, gathers = schedule.spread and p.segments > 1, jobs is not None or rows < schedule.block_m
    many = TiledManyRowsConfig(
        **fields,
        stages=schedule.stages,
        groups=schedule.groups,
        spread=spread,
        pieces=1 if p.loader.four_bit else 2,
        gathers=gathers,
    )
    work = count * cdiv(p.n, schedule.groups * block_n) * (p.segments if spread else 1)
    main = Launch(
        tiled_many_rows_kernel,
        (min(work, target.sms),),
        (strides, rows, count, schedule.prefetch, many),
        m.out.device,
        target,
    )
    x_layout = None if gathers else TmaLayout([rows, p.k], list(strides.x), [schedule.block_m, RUN.value])
    fold, sums = plan_fold(m, strides, p, o, target) if spread else (None, None)
    return _ManyRows(main, _weight_layout(m.weight, p), x_layout, fold, sums)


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
