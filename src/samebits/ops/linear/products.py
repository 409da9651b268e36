"""Which of `linear`'s kernels a checked call gets. No choice changes a bit."""

import functools
from collections.abc import Callable
from typing import Any

from samebits.formats import Parts
from samebits.kernels.linear.config import LinearArgs
from samebits.ops.launch import Target
from samebits.ops.linear import tiled, tiled_rule
from samebits.ops.linear.launches import Options, flat_strides, is_aligned, plan_launches, problem_of
from samebits.ops.linear.rule import Problem


def weight_parts(a: LinearArgs, o: Options) -> Parts:
    return Parts(o.format, a.weight, a.weight_scale, a.weight_side, a.weight_table)


def _run_unpacked(unpacking: tiled.Unpacking, product: Any, args: tuple[Any, ...]) -> None:
    a = LinearArgs(*args)
    matrix = unpacking.run(a.weight, a.weight_side, a.weight_table)
    product(a._replace(weight=matrix, weight_side=None, weight_table=None))


def plan_product(
    m: LinearArgs, strides: LinearArgs, p: Problem, o: Options, quantize: str | None, target: Target
) -> Callable[..., None] | None:
    """What to call with the arguments, or None if a kernel of its own is to normalise or quantise x first."""
    if not p.loader.tiled:
        return plan_launches(m, strides, p, o, quantize, target)
    if p.prologue:
        return None
    schedule = o.schedule or tiled_rule.choose(p, target)
    if schedule and tiled_rule.can_run(p, is_aligned(m.x, strides.x)):
        return tiled.plan_launches(m, strides, p, o, schedule, target)
    unpacking = tiled.plan_unpacking(weight_parts(m, o), m.x.dtype, o.pdl, target)
    m, o = (
        m._replace(weight=unpacking.matrices, weight_side=None, weight_table=None),
        tiled.unpacked_options(o, p),
    )
    p = problem_of(m, o, None, None)
    return functools.partial(
        _run_unpacked, unpacking, plan_product(m, flat_strides(m, p), p, o, None, target)
    )
