"""From the checked arguments of `experts` to its kernel launches."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from samebits.formats import PLAIN, FormatKey, Parts, format_of
from samebits.kernels.experts.jobs import (
    HEADER,
    CombineArgs,
    GroupArgs,
    PairsConfig,
    Routes,
    Routing,
    combine_kernel,
    group_kernel,
)
from samebits.kernels.experts.projection import ProjectionConfig, experts_kernel
from samebits.kernels.linear.config import LinearArgs
from samebits.ops.attention.launches import MAX_GRID_HEIGHT
from samebits.ops.checks import Meta, strides_of
from samebits.ops.experts import rule
from samebits.ops.launch import LATENCY_REGISTERS, Launch, Target, allocate, cdiv
from samebits.ops.linear import tiled, tiled_rule
from samebits.ops.linear.launches import Options as LinearOptions
from samebits.ops.linear.launches import flat_strides, is_aligned, problem_of, product_fields
from samebits.ops.linear.products import plan_tiled
from samebits.ops.linear.rule import MIN_COLUMNS, Tiling, fit
from samebits.ops.norm_quantize import NormQuantizePlan, plan_norm_quantize


class ExpertsArgs(NamedTuple):
    x: Any
    gate_up: Any
    gate_up_scale: Any
    gate_up_side: Any
    gate_up_table: Any
    gate_up_bias: Any
    down: Any
    down_scale: Any
    down_side: Any
    down_table: Any
    down_bias: Any
    weights: Any
    ids: Any
    residual: Any
    out: Any


class Options(NamedTuple):
    """The arguments of `experts` that are not tensors or scales."""

    gate_up_format: FormatKey = PLAIN
    down_format: FormatKey = PLAIN
    activation: str = "swiglu"
    shared: int = 0
    weigh: str = "output"
    quantize: str | None = None
    out_dtype: torch.dtype | None = None
    pdl: str = "safe"
    schedule: rule.Schedule | None = None  # in place of the rule's


def projections(a: ExpertsArgs, o: Options) -> tuple[tuple[Parts, Any], tuple[Parts, Any]]:
    """The weights and bias of `gate_up`, and those of `down`."""
    gate_up = Parts(o.gate_up_format, a.gate_up, a.gate_up_scale, a.gate_up_side, a.gate_up_table)
    down = Parts(o.down_format, a.down, a.down_scale, a.down_side, a.down_table)
    return (gate_up, a.gate_up_bias), (down, a.down_bias)


# A projection's arguments: data, scale, side, table and bias.
_OPERANDS = 5


class _Product(NamedTuple):
    """The launches of one projection."""

    launch: Callable[[tuple[Any, ...], Routes], None]
    out: Meta
    steps: tuple[int | None, ...]  # from one expert to the next: in the weight, its scales and its bias
    quantize: NormQuantizePlan | None
    unpacking: tiled.Unpacking | None = None

    def run(self, x: torch.Tensor, operands: Sequence[Any], routes: tuple[Any, ...]) -> torch.Tensor:
        data, scale, side, table, bias = operands
        x_scale, out = None, allocate(self.out)
        if self.quantize is not None:
            x, x_scale = self.quantize.run(x, None, None, None)
        if self.unpacking is not None:
            data, side, table = self.unpacking.run(data, side, table), None, None
        self.launch(
            (x, x_scale, None, data, scale, side, table, bias, None, None, None, out),
            Routes(*routes, *self.steps),
        )
        return out


class Launches(NamedTuple):
    group: tuple[Launch, Meta] | None  # with the table that it fills
    gate_up: _Product
    down: _Product
    combine: Launch
    strides: tuple[int, ...]  # of the ids, then of the weights
    weighs_input: bool

    def run(self, args: tuple[Any, ...], out: torch.Tensor) -> None:
        """`args` are in the order of `ExpertsArgs`."""
        x, *operands, weights, ids, residual, _ = args
        table = None if self.group is None else allocate(self.group[1])
        plain: tuple[Any, ...] = (ids, None, table, *self.strides)
        weighed: tuple[Any, ...] = (ids, weights, table, *self.strides)
        if self.group is not None:
            self.group[0]((table,), Routes(*plain))
        first, last = (weighed, plain) if self.weighs_input else (plain, weighed)
        hidden = self.gate_up.run(x, operands[:_OPERANDS], first)
        parts = self.down.run(hidden, operands[_OPERANDS:], plain)
        self.combine((parts, residual, out), Routes(*last))


def _one_expert(meta: Any) -> tuple[Any, int | None]:
    """One expert's share of a tensor, aligned no better than any other's, and the step to the next."""
    if not isinstance(meta, Meta) or not meta.shape:
        return meta, None
    step = meta.strides[0]
    misalignment = meta.misalignment | step * meta.dtype.itemsize & 15
    return meta._replace(shape=meta.shape[1:], strides=meta.strides[1:], misalignment=misalignment), step


class _Projection:
    """`gate_up` or `down`, as the `linear` that one expert would run."""

    def __init__(
        self, x: Meta, weights: Parts, bias: Any, out: Meta, options: LinearOptions, quantize: str | None
    ) -> None:
        self._given = x, weights, bias, out
        shares_a_scale = (
            isinstance(weights.scale, Meta) and weights.scale.shape.numel() == 1 < weights.data.shape[0]
        )
        one_scale = (weights.scale, None) if shares_a_scale else _one_expert(weights.scale)
        (data, scale, bias), self.steps = zip(
            _one_expert(weights.data), one_scale, _one_expert(bias), strict=True
        )
        self.quantize = plan_norm_quantize(x, None, None, (None, quantize, options.pdl)) if quantize else None
        x, x_scale = (self.quantize.out, self.quantize.scales) if self.quantize else (x, None)
        x_scaling = x_scale and ("group" if x_scale.shape[-1] > 1 else "row")
        self.args = LinearArgs(x, x_scale, None, data, scale, None, None, bias, None, None, None, out)
        self.problem = problem_of(self.args, options, None, x_scaling)._replace(routed=True)
        self.options = options

    def plan(self, tiling: Tiling, late: bool, jobs: tiled.Jobs, target: Target) -> _Product:
        m, p = self.args, self.problem._replace(rows=jobs.routing.block_m)
        strides = flat_strides(m, p)
        if p.loader.tiled:
            return self._plan_tiled(tiling, late, jobs, strides, target)
        schedule = fit(tiling._replace(tokens=p.rows), p, target, late)._replace(block_m=p.rows)
        config = ProjectionConfig(**product_fields(p, self.options, schedule, target), routing=jobs.routing)
        launch = Launch(
            experts_kernel,
            (cdiv(p.n, config.block_n) * jobs.total,),
            (strides, jobs.tokens, schedule.prefetch if 1 in strides.weight else 0, config),
            m.out.device,
            target,
            warps=schedule.warps,
            stages=schedule.stages,
        )
        return _Product(launch, m.out, self.steps, self.quantize)

    def _plan_tiled(
        self, tiling: Tiling, late: bool, jobs: tiled.Jobs, strides: LinearArgs, target: Target
    ) -> _Product:
        (x, weights, bias, out), p = self._given, self.problem
        if tiled_rule.can_run(p, is_aligned(x, strides.x)) and jobs.total <= MAX_GRID_HEIGHT:
            schedule = tiled_rule.for_experts(p, jobs.routing, target)
            m = self.args._replace(weight=weights.data)
            return _Product(
                plan_tiled(m, strides, p, self.options, schedule, target, jobs),
                out,
                self.steps,
                None,
            )
        unpacking = tiled.plan_unpacking(weights, x.dtype, self.options.pdl, target)
        options = tiled.unpacked_options(self.options, p)
        plain = _Projection(
            x, Parts(options.format, unpacking.matrices, weights.scale), bias, out, options, None
        )
        return plain.plan(tiling, late, jobs, target)._replace(unpacking=unpacking)


def plan_launches(m: ExpertsArgs, o: Options, target: Target) -> Launches:
    (tokens, top_k), experts, device = m.ids.shape, m.down.shape[0], m.x.device
    slots, width = top_k + o.shared, m.out.shape[1]
    pairs, few = tokens * slots, tokens <= MIN_COLUMNS
    hidden = Meta.fresh((pairs, format_of(o.gate_up_format).rows(m.gate_up) // 2), m.x.dtype, device)
    parts = Meta.fresh((pairs, width), torch.float32, device)
    first, second = projections(m, o)
    gated = LinearOptions(o.gate_up_format, activation=o.activation, pdl=o.pdl)
    gate_up = _Projection(m.x, *first, hidden, gated, o.quantize)
    down = _Projection(hidden, *second, parts, LinearOptions(o.down_format, pdl=o.pdl), o.quantize)
    schedule = o.schedule or rule.choose(tokens, slots, experts, (gate_up.problem, down.problem))
    routing = Routing(experts - o.shared, top_k, slots, schedule.lookup, schedule.gate_up.tokens)
    overlaps = target.overlaps(o.pdl)

    group, jobs = None, pairs
    if schedule.lookup == "table":
        jobs = pairs // routing.block_m + experts
        table = Meta.fresh((jobs, HEADER.value + routing.block_m), torch.int32, device)
        warps = 4 if routing.block_m == MIN_COLUMNS else 16
        constants = (GroupArgs(None), tokens, jobs, PairsConfig(routing, 256 * warps, 0, overlaps))
        group = Launch(group_kernel, (experts,), constants, device, target, warps=warps), table

    # It is one kernel for any lookup. A few tokens are spread over many blocks, for latency.
    config = PairsConfig(replace(routing, lookup="", block_m=0), 128 if few else 1024, width, overlaps)
    combine = Launch(
        combine_kernel,
        (tokens * cdiv(width, config.block),),
        (strides_of(CombineArgs(None, m.residual, m.out)), tokens, config),
        device,
        target,
        warps=1 if few else 4,
        registers=LATENCY_REGISTERS,
    )
    return Launches(
        group,
        gate_up.plan(schedule.gate_up, schedule.late, tiled.Jobs(routing, tokens, jobs), target),
        down.plan(schedule.down, schedule.late, tiled.Jobs(routing, tokens, jobs), target),
        combine,
        (*m.ids.strides, *m.weights.strides),
        o.weigh == "input",
    )
