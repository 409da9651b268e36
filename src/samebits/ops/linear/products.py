"""Which of `linear`'s kernels a checked call gets. No choice changes a bit."""

import functools
from collections.abc import Callable
from typing import Any

from samebits.formats import Parts
from samebits.kernels.linear.config import LinearArgs
from samebits.ops.launch import Target
from samebits.ops.linear import persistent, persistent_rule, tiled, tiled_rule
from samebits.ops.linear.launches import (
    Options,
    fits_tma,
    flat_strides,
    is_aligned,
    plan_launches,
    problem_of,
)
from samebits.ops.linear.persistent_rule import ManyRows
from samebits.ops.linear.rule import Problem
from samebits.ops.linear.tiled_rule import FewRows


def weight_parts(a: LinearArgs, o: Options) -> Parts:
    return Parts(o.format, a.weight, a.weight_scale, a.weight_side, a.weight_table)


def _run_unpacked(unpacking: tiled.Unpacking, product: Any, args: tuple[Any, ...]) -> None:
    a = LinearArgs(*args)
    matrix = unpacking.run(a.weight, a.weight_side, a.weight_table)
    product(a._replace(weight=matrix, weight_side=None, weight_table=None))


def plan_tiled(
    m: LinearArgs,
    strides: LinearArgs,
    p: Problem,
    o: Options,
    schedule: FewRows | ManyRows,
    target: Target,
    jobs: tiled.Jobs | None = None,
) -> Callable[..., None]:
    if isinstance(schedule, FewRows):
        return tiled.plan_few_rows(m, strides, p, o, schedule, target, jobs)
    return persistent.plan_launches(m, strides, p, o, schedule, target, jobs)


def plan_product(
    m: LinearArgs, strides: LinearArgs, p: Problem, o: Options, quantize: str | None, target: Target
) -> Callable[..., None] | None:
    """What to call with the arguments, or None if a kernel of its own is to normalise or quantise x first."""
    if not p.loader.tiled:
        p = p._replace(tma=target.arch >= 90 and fits_tma(m, strides, p))
        schedule = o.schedule or persistent_rule.for_plain(p, target)
        if isinstance(schedule, ManyRows) and not p.prologue:
            return persistent.plan_launches(m, strides, p, o, schedule, target)
        return plan_launches(m, strides, p, o, quantize, target)
    if p.prologue:
        return None
    schedule = o.schedule or tiled_rule.choose(p, target)
    if schedule and tiled_rule.can_run(p, is_aligned(m.x, strides.x)):
        return plan_tiled(m, strides, p, o, schedule, target)
    unpacking = tiled.plan_unpacking(weight_parts(m, o), m.x.dtype, o.pdl, target)
    m, o = (
        m._replace(weight=unpacking.matrices, weight_side=None, weight_table=None),
        tiled.unpacked_options(o, p),
    )
    p = problem_of(m, o, None, None)
    return functools.partial(
        _run_unpacked, unpacking, plan_product(m, flat_strides(m, p), p, o, None, target)
    )
