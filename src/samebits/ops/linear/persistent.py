"""The launches of `linear` and `experts` by the persistent kernel."""

from dataclasses import dataclass
from typing import Any

from samebits.kernels.gluon import TensorDescriptor, gl
from samebits.kernels.linear.config import LinearArgs
from samebits.kernels.linear.fragments import PLANE_WORDS, UNIT
from samebits.kernels.linear.persistent.kernel import input_layout, persistent_kernel
from samebits.kernels.linear.persistent.work import GROUP_ROWS, PersistentConfig
from samebits.ops.checks import Meta
from samebits.ops.launch import Launch, Target, allocate, cdiv
from samebits.ops.linear.launches import Options, TmaLayout, gated_layout, plan_fold
from samebits.ops.linear.persistent_rule import ManyRows, run_columns
from samebits.ops.linear.rule import Problem
from samebits.ops.linear.tiled import Jobs, tiled_fields


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """The plan has checked what Triton would check on every call."""


@dataclass(frozen=True)
class _Launches:
    main: Launch
    weight_layout: tuple[Any, ...]  # the arguments of a descriptor, after its tensor
    x_layout: tuple[Any, ...] | None
    fold: Launch | None
    sums: Meta | None

    def __call__(self, args: tuple[Any, ...], routes: Any = None) -> None:
        a = LinearArgs(*args)
        weight_tiles = _Descriptor(a.weight, *self.weight_layout)
        x_tiles = None if self.x_layout is None else _Descriptor(a.x, *self.x_layout)
        sums = None if self.sums is None else allocate(self.sums)
        self.main(args, weight_tiles, x_tiles, sums, routes)
        if self.fold is not None:
            self.fold(args, sums)


def _weight_layout(data: Meta, p: Problem) -> tuple[Any, ...]:
    height, unit = GROUP_ROWS.value, UNIT.value
    if not p.loader.tiled:
        row, run = data.strides[0], run_columns(p)
        plain = TmaLayout([p.n, p.k], [row, 1], [height, run])
        layout = gated_layout(p.n, p.k, row, height, run) if p.gated else plain
        return *layout, gl.NVMMASharedLayout(128, p.loader.bits, len(layout.shape))
    # Tiled weights are [experts, pairs of units, 2, words]. If gated, a pair is a gate unit and its up unit.
    *experts, units, words = data.shape
    pairs, steps = (p.n // 16, [words, p.n // 16 * words]) if p.gated else (units // 2, [2 * words, words])
    shape, block = [*(experts or [1]), pairs, 2, words], [1, height // unit // 2, 2, unit * PLANE_WORDS.value]
    return shape, [units * words, *steps, 1], block, gl.NVMMASharedLayout(0, 32, 4)


def plan_launches(
    m: LinearArgs,
    strides: LinearArgs,
    p: Problem,
    o: Options,
    schedule: ManyRows,
    target: Target,
    jobs: Jobs | None = None,
) -> _Launches:
    """What to call with the arguments. With `jobs` it also takes routes, and `m.weight` is the stack."""
    rows, count = (jobs.tokens, jobs.total) if jobs else (p.rows, cdiv(p.rows, schedule.block_m))
    c = PersistentConfig(
        **tiled_fields(p, o, GROUP_ROWS.value, schedule.block_m, target, jobs),
        run=run_columns(p),
        stages=schedule.stages,
        groups=schedule.groups,
        spread=schedule.spread and p.segments > 1,
        gathers=jobs is not None or rows < schedule.block_m,
    )
    work = count * cdiv(p.n, c.block_rows) * (p.segments if c.spread else 1)
    constants = (strides, rows, count, schedule.prefetch, c)
    main = Launch(persistent_kernel, (min(work, target.sms),), constants, m.out.device, target)
    x_layout = [rows, p.k], list(strides.x), [c.block_m, c.run], input_layout(p.x_bits)
    fold, sums = plan_fold(m, strides, p, o, target) if c.spread else (None, None)
    return _Launches(main, _weight_layout(m.weight, p), None if c.gathers else x_layout, fold, sums)
