"""From the checked arguments of `experts` to its kernel launches."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from samebits.formats import PLAIN, FormatKey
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
from samebits.ops.checks import Meta, strides_of
from samebits.ops.experts import rule
from samebits.ops.launch import LATENCY_REGISTERS, Launch, Target, allocate, cdiv
from samebits.ops.linear.launches import Options as LinearOptions
from samebits.ops.linear.launches import flat_strides, problem_of, product_fields
from samebits.ops.linear.rule import MIN_COLUMNS, Tiling, fit
from samebits.ops.norm_quantize import NormQuantizePlan, plan_norm_quantize


class ExpertsArgs(NamedTuple):
    x: Any
    gate_up: Any
    gate_up_scale: Any
    gate_up_bias: Any
    down: Any
    down_scale: Any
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


def _linear_args(x: Any, x_scale: Any, operands: Sequence[Any], out: Any) -> tuple[Any, ...]:
    weight, scale, bias = operands
    return x, x_scale, None, weight, scale, bias, None, None, None, out


class _Product(NamedTuple):
    """The launch of one projection."""

    launch: Launch
    out: Meta
    steps: tuple[int | None, ...]  # from one expert to the next: in the weight, its scales and its bias
    quantize: NormQuantizePlan | None

    def run(self, x: torch.Tensor, operands: Sequence[Any], routes: tuple[Any, ...]) -> torch.Tensor:
        x_scale, out = None, allocate(self.out)
        if self.quantize is not None:
            x, x_scale = self.quantize.run(x, None, None, None)
        self.launch(_linear_args(x, x_scale, operands, out), Routes(*routes, *self.steps))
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
        x, gate_up, gate_up_scale, gate_up_bias, *down, weights, ids, residual, _ = args
        table = None if self.group is None else allocate(self.group[1])
        plain: tuple[Any, ...] = (ids, None, table, *self.strides)
        weighed: tuple[Any, ...] = (ids, weights, table, *self.strides)
        if self.group is not None:
            self.group[0]((table,), Routes(*plain))
        first, last = (weighed, plain) if self.weighs_input else (plain, weighed)
        hidden = self.gate_up.run(x, (gate_up, gate_up_scale, gate_up_bias), first)
        parts = self.down.run(hidden, down, plain)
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
        self, x: Meta, operands: Sequence[Any], out: Meta, options: LinearOptions, quantize: str | None
    ) -> None:
        weight, scale, bias = operands
        shares_a_scale = isinstance(scale, Meta) and scale.shape.numel() == 1 < weight.shape[0]
        scale = (scale, None) if shares_a_scale else _one_expert(scale)
        one, self.steps = zip(_one_expert(weight), scale, _one_expert(bias), strict=True)
        self.quantize = plan_norm_quantize(x, None, None, (None, quantize, options.pdl)) if quantize else None
        x, x_scale = (self.quantize.out, self.quantize.scales) if self.quantize else (x, None)
        x_scaling = x_scale and ("group" if x_scale.shape[-1] > 1 else "row")
        self.args = LinearArgs(*_linear_args(x, x_scale, one, out))
        self.problem = problem_of(self.args, options, None, x_scaling)._replace(routed=True)
        self.options = options

    def plan(
        self, tiling: Tiling, late: bool, routing: Routing, tokens: int, jobs: int, target: Target
    ) -> _Product:
        m, p = self.args, self.problem._replace(rows=routing.block_m)
        schedule = fit(tiling._replace(tokens=routing.block_m), p, target, late)
        config = ProjectionConfig(**product_fields(p, self.options, schedule, target), routing=routing)
        strides = flat_strides(m, p)
        launch = Launch(
            experts_kernel,
            (cdiv(p.n, config.block_n) * jobs,),
            (strides, tokens, schedule.prefetch if 1 in strides.weight else 0, config),
            m.out.device,
            target,
            warps=schedule.warps,
            stages=schedule.stages,
        )
        return _Product(launch, m.out, self.steps, self.quantize)


def plan_launches(m: ExpertsArgs, o: Options, target: Target) -> Launches:
    (tokens, top_k), (experts, width, _), device = m.ids.shape, m.down.shape, m.x.device
    slots = top_k + o.shared
    pairs, few = tokens * slots, tokens <= MIN_COLUMNS
    hidden = Meta.fresh((pairs, m.gate_up.shape[1] // 2), m.x.dtype, device)
    parts = Meta.fresh((pairs, width), torch.float32, device)
    gated, plain = (
        LinearOptions(o.gate_up_format, activation=o.activation, pdl=o.pdl),
        LinearOptions(o.down_format, pdl=o.pdl),
    )
    gate_up = _Projection(m.x, (m.gate_up, m.gate_up_scale, m.gate_up_bias), hidden, gated, o.quantize)
    down = _Projection(hidden, (m.down, m.down_scale, m.down_bias), parts, plain, o.quantize)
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
        gate_up.plan(schedule.gate_up, schedule.late, routing, tokens, jobs, target),
        down.plan(schedule.down, schedule.late, routing, tokens, jobs, target),
        combine,
        (*m.ids.strides, *m.weights.strides),
        o.weigh == "input",
    )
