"""`experts`."""

import functools
from typing import Any, NamedTuple

import torch

from samebits.cpu import experts as cpu
from samebits.formats import Parts, Weight, format_of, parts_of
from samebits.operands import FLOATS, HALVES
from samebits.ops import launch
from samebits.ops.bridge import Bridge, Results, describe_example, example
from samebits.ops.checks import (
    Meta,
    describe,
    need_choice,
    need_tensor,
    plan_output,
    restore,
)
from samebits.ops.dispatch import Op
from samebits.ops.experts.launches import ExpertsArgs, Launches, Options, plan_launches, projections
from samebits.ops.gradients.experts import record_experts
from samebits.ops.launch import PDL_MODES, PLANS_KEPT, allocate
from samebits.ops.linear.op import ACTIVATIONS
from samebits.ops.norm_quantize import DYNAMIC_SCALES
from samebits.settings import as_python, check_size


def experts(
    x: torch.Tensor,
    gate_up: Weight,
    down: Weight,
    weights: torch.Tensor,
    ids: torch.Tensor,
    *,
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    activation: str = "swiglu",
    shared: int = 0,
    weigh: str = "output",
    x_scale: str | None = None,
    residual: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    pdl: str = "safe",
) -> torch.Tensor:
    """Send each row of x [T, K] through the gated MLPs that ids [T, k] name, and add up their outputs.

    `gate_up` is [E, 2I, K] with gate rows first, and `down` is [E, H, I]. `weights` [T, k] multiply each
    expert's "output" or "input", as `weigh` says. The last `shared` experts run for every token with weight
    1, and no id may name them. `x_scale` quantises the input of both projections, by "token" or "group".

    Outputs are added in float32 in the order of `ids`, then the shared ones, then `residual`. A row's bits
    depend on that row alone. `out` may be `residual` or x.
    """
    first, second = parts_of(gate_up), parts_of(down)
    args = (x, *first[1:], gate_up_bias, *second[1:], down_bias, weights, ids, residual, out)
    if x_scale is not None and not isinstance(x_scale, str):
        raise TypeError(f'x_scale is a {type(x_scale).__name__}; it must be None, "token" or "group"')
    options = (first.format, second.format, activation, shared, weigh, x_scale, out_dtype, pdl)
    return _EXPERTS.call(args, options)


def run(args: tuple[Any, ...], options: tuple[Any, ...]) -> torch.Tensor:
    """Takes an `ExpertsArgs` and an `Options`, or bare tuples in their order, which cost less to make."""
    plan = _plan(describe(args), options)
    out = allocate(plan.out) if args[-1] is None else args[-1]
    if plan.launches is not None:
        plan.launches.run(args, out)
    elif out.numel():
        a, o = ExpertsArgs(*args), Options(*as_python(options))
        gate_up, down = (cpu.Projection(*each) for each in projections(a, o))
        settings = (o.activation, o.shared, o.weigh, o.quantize)
        out.copy_(cpu.experts(a.x, gate_up, down, a.weights, a.ids, a.residual, *settings))
    return out


def _results(args: tuple[Any, ...], options: tuple[Any, ...]) -> Results:
    plan, a = _plan(describe_example(args), example(options)), ExpertsArgs(*args)
    return [((a.x.shape[0], format_of(Options(*options).down_format).rows(a.down)), plan.out)]


_OPTIONS = ("gate_up", "down", "activation", "shared", "weigh", "x_scale", "out_dtype", "pdl")
_EXPERTS = Op("experts", run, Bridge("experts", run, _results), _OPTIONS, [-1], differentiate=record_experts)


class _Plan(NamedTuple):
    out: Meta
    launches: Launches | None = None


def _check_projection(name: str, parts: Parts, bias: Any, x: Meta, shape: list[int | str]) -> list[int]:
    """Check `gate_up` or `down` with its bias, and return its shape."""
    found = format_of(parts.format).check(name, parts, x, shape)
    if 0 in found:
        raise ValueError(f"{name} has shape {found}; no size may be 0")
    if bias is not None:
        need_tensor(f"{name}_bias", bias, FLOATS, found[:2], x.device)
    return found


def _check(m: ExpertsArgs, o: Options) -> Meta:
    """Check the arguments, and describe the output."""
    need_choice("pdl", o.pdl, PDL_MODES)
    need_choice("activation", o.activation, ACTIVATIONS)
    need_choice("weigh", o.weigh, ("output", "input"))
    need_choice("x_scale", o.quantize, (None, *DYNAMIC_SCALES))
    need_tensor("x", m.x, HALVES, ["T", "K"])
    (tokens, k), device = m.x.shape, m.x.device
    gate_up, down = projections(m, o)
    count, n, _ = _check_projection("gate_up", *gate_up, m.x, ["E", "2I", k])
    if n % 2:
        raise ValueError(f"gate_up has {n} rows an expert; it needs an even number, gate rows then up rows")
    _, width, _ = _check_projection("down", *down, m.x, [count, "H", n // 2])
    if o.quantize and not all(format_of(key).takes_fp8_inputs for key in (o.gate_up_format, o.down_format)):
        raise TypeError("x_scale is given, so gate_up and down must each be a samebits.Fp8Weight")
    check_size("shared", o.shared, 0, count - 1)
    need_tensor("ids", m.ids, (torch.int32, torch.int64), [tokens, "k"], device)
    if not m.ids.shape[1]:
        raise ValueError(f"ids has shape {list(m.ids.shape)}; it must be [T, k] with k at least 1")
    need_tensor("weights", m.weights, FLOATS, m.ids.shape, device)
    if m.residual is not None:
        need_tensor("residual", m.residual, FLOATS, [tokens, width], device)
    return plan_output(m.out, o.out_dtype, m.x.dtype, FLOATS, [tokens, width], device)


@functools.lru_cache(PLANS_KEPT)
def _plan(key: tuple[Any, ...], options: tuple[Any, ...]) -> _Plan:
    m, o = ExpertsArgs(*restore(key)), Options(*as_python(options))
    out = _check(m, o)
    target = launch.target_of(out.device)
    if target is None or not out.shape.numel():
        return _Plan(out)
    return _Plan(out, plan_launches(m._replace(out=out), o, target))
