"""`topk` and `route`."""

import functools
import math
from typing import Any, NamedTuple

import torch

from samebits.cpu import routing as cpu_routing
from samebits.kernels.experts.routing import RoutingArgs, RoutingConfig, routing_kernel
from samebits.kernels.ranking import WARP
from samebits.operands import FLOATS
from samebits.ops import launch
from samebits.ops.bridge import Bridge, Results, describe_example, example
from samebits.ops.checks import Meta, describe, need_choice, need_rows, need_tensor, restore
from samebits.ops.dispatch import Op
from samebits.ops.gradients.routing import record_choice
from samebits.ops.launch import LATENCY_REGISTERS, PDL_MODES, PLANS_KEPT, Launch, allocate, next_power_of_2
from samebits.settings import as_python, check_size

MAX_WIDTH, MAX_K = 2048, 32
SCORES = ("softmax", "sigmoid", "sqrt_softplus")
# A row gets more warps, up to one for each scheduler of an SM, once a thread would sort more keys than this.
THREAD_KEYS, MAX_WARPS = 8, 4
# With more rows of several warps, kernels that queue up ahead of their wait would crowd some SMs.
EARLY_RELEASE_ROWS = 8


class Recipe(NamedTuple):
    """The arguments of `route` that `topk` lacks."""

    score: str = "softmax"
    renormalize: bool = True
    groups: int = 1
    keep_groups: int = 1
    scale: float = 1.0
    shared_gate: bool = False


def topk(x: torch.Tensor, k: int, *, pdl: str = "safe") -> tuple[torch.Tensor, torch.Tensor]:
    """The k largest values of each row of x [..., E], and their int32 indices.

    The order is that of a stable descending sort: ties go to the lower index, -0 equals +0, and NaN is first.
    """
    return _TOPK.call((x, None), (k, None, pdl))


def route(
    logits: torch.Tensor,
    k: int,
    *,
    score: str = "softmax",
    renormalize: bool = True,
    bias: torch.Tensor | None = None,
    groups: int = 1,
    keep_groups: int = 1,
    scale: float = 1.0,
    shared_gate: bool = False,
    pdl: str = "safe",
) -> tuple[torch.Tensor, torch.Tensor]:
    """Choose k experts for each row of logits [..., E]. Returns their float32 weights and int32 ids.

    Experts are ranked by `score` plus `bias` [E], best first. With `groups`, only the `keep_groups` best
    runs of E / `groups` experts take part: those with the largest sum of their two best, or with no bias
    the largest best. A weight is the score with no bias, over the sum of the k if `renormalize`, times
    `scale`. A NaN logit counts as -inf.

    With `shared_gate`, logits has a further column, for expert E. That expert follows the k in every row, and
    its weight is the sigmoid of its logit.
    """
    recipe = (score, renormalize, groups, keep_groups, scale, shared_gate)
    return _ROUTE.call((logits, bias), (k, recipe, pdl))


def run(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    k: int,
    recipe: tuple[Any, ...] | None,
    pdl: str,
    warps: int = 0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the values or weights, and their indices. `recipe` has a `Recipe`'s fields, or None for topk.

    `warps` overrides the rule's number for a row, which changes no result.
    """
    plan = _plan(describe((x, bias)), k, recipe, pdl, warps)
    if plan.uneven:
        return run(x.contiguous(), bias, k, recipe, pdl, warps)
    values, indices = allocate(plan.values), allocate(plan.indices)
    if plan.launch is not None:
        plan.launch((x, bias, values, indices))
    elif values.numel():
        k, recipe = as_python((k, recipe))
        best, ids = cpu_routing.topk(x, k) if recipe is None else cpu_routing.route(x, bias, k, *recipe)
        values.copy_(best)
        indices.copy_(ids)
    return values, indices


def _results(args: tuple[Any, ...], options: tuple[Any, ...]) -> Results:
    (x, _), (k, recipe, _) = args, options
    plan = _plan(describe_example(args), *example(options), 0)
    shape = (*x.shape[:-1], k + bool(recipe and Recipe(*recipe).shared_gate))
    return (shape, plan.values), (shape, plan.indices)


def _run_flat(args: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    (x, bias), (k, recipe, pdl) = args, options
    return run(x, bias, k, recipe, pdl)


_BRIDGE = Bridge("routing", _run_flat, _results, 2)
_OPTIONS = ("k", Recipe._fields, "pdl")
_TOPK = Op("topk", _run_flat, _BRIDGE, _OPTIONS, differentiate=record_choice)
_ROUTE = Op("route", _run_flat, _BRIDGE, _OPTIONS, differentiate=record_choice)


class _Plan(NamedTuple):
    values: Meta
    indices: Meta
    launch: Launch | None = None
    uneven: bool = False  # the rows of x are not evenly spaced


def _check_recipe(logits: Meta, width: int, bias: Any, k: int, r: Recipe) -> None:
    need_choice("score", r.score, SCORES)
    need_choice("renormalize", r.renormalize, (True, False))
    if bias is not None:
        need_tensor("bias", bias, FLOATS, [width], logits.device)
    check_size("groups", r.groups, 1, width)
    if width % r.groups:
        raise ValueError(f"groups is {r.groups}; it must divide the {width} experts")
    check_size("keep_groups", r.keep_groups, 1, r.groups)
    if k > (allowed := width // r.groups * r.keep_groups):
        raise ValueError(f"k is {k}; it must be at most the {allowed} experts of the groups that are kept")
    if not isinstance(r.scale, int | float) or not math.isfinite(r.scale):
        raise ValueError(f"scale is {r.scale!r}; it must be a finite number")


@functools.lru_cache(PLANS_KEPT, typed=True)
def _plan(key: tuple[Any, ...], k: int, fields: tuple[Any, ...] | None, pdl: str, warps: int) -> _Plan:
    k, fields = as_python((k, fields))
    (x, bias), recipe = restore(key), None if fields is None else Recipe(*fields)
    name, dtypes = ("x", (*FLOATS, torch.int32)) if recipe is None else ("logits", FLOATS)
    need_choice("pdl", pdl, PDL_MODES)
    need_rows(name, x, dtypes)
    r, (*leading, columns) = recipe or Recipe(), x.shape
    need_choice("shared_gate", r.shared_gate, (True, False))
    width = columns - bool(r.shared_gate)
    if width > MAX_WIDTH:
        raise ValueError(f"{name} has {width} columns; it must have at most {MAX_WIDTH}")
    check_size("k", k, 1, min(width, MAX_K))
    if recipe is not None:
        _check_recipe(x, width, bias, k, recipe)
    values = Meta.fresh(
        [*leading, k + columns - width], x.dtype if recipe is None else torch.float32, x.device
    )
    plan = _Plan(values, values._replace(dtype=torch.int32))
    target, rows = launch.target_of(x.device), math.prod(leading)
    if target is None or not rows:
        return plan
    if (row_stride := x.row_stride(len(leading))) is None:
        return plan._replace(uneven=True)

    # Keeping every group, or the best groups of one expert each, rules out none of the k best.
    groups = 1 if r.groups in (r.keep_groups, width) else r.groups
    group_positions = next_power_of_2(width // groups)
    positions = max(next_power_of_2(groups) * group_positions, WARP.value)
    warps = warps or min(max(positions // (WARP.value * THREAD_KEYS), 1), MAX_WARPS)
    config = RoutingConfig(
        width=width,
        k=k,
        score=recipe and recipe.score,
        renormalize=bool(r.renormalize),
        groups=groups,
        keep_groups=r.keep_groups,
        scale=float(r.scale),
        shared_gate=bool(r.shared_gate),
        group_positions=group_positions,
        positions=positions,
        warps=warps,
        releases_early=rows <= EARLY_RELEASE_ROWS or warps == 1,
        pdl=target.overlaps(pdl),
    )
    constants = (RoutingArgs((row_stride, x.strides[-1]), bias and bias.strides, None, None), config)
    return plan._replace(
        launch=Launch(
            routing_kernel, (rows,), constants, x.device, target, warps=warps, registers=LATENCY_REGISTERS
        )
    )
