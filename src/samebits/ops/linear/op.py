"""`linear`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from samebits.cpu import linear as cpu
from samebits.cpu.quantize import store
from samebits.formats import PLAIN, Weight, format_of, parts_of
from samebits.kernels.linear.config import LinearArgs, TemperatureOptions
from samebits.kernels.norm import GROUP
from samebits.operands import FLOATS, FP8, HALVES, Norm, Scale, Temperature
from samebits.ops import launch
from samebits.ops.autograd import Run
from samebits.ops.bridge import Bridge, Results, describe_example, example
from samebits.ops.checks import (
    Meta,
    as_scale,
    describe,
    need_choice,
    need_one_scale,
    need_record,
    need_rows,
    need_tensor,
    norm_parts,
    plan_output,
    restore,
)
from samebits.ops.dispatch import Op
from samebits.ops.gradients.linear import PlainWeight, differentiable_linear
from samebits.ops.launch import PDL_MODES, PLANS_KEPT, allocate, cdiv
from samebits.ops.linear.launches import Options, flat_strides, problem_of
from samebits.ops.linear.products import plan_product, weight_parts
from samebits.ops.norm_quantize import DYNAMIC_SCALES, NormQuantizePlan, plan_norm_quantize

ACTIVATIONS = ("swiglu", "geglu", "geglu_tanh", "swiglu_oss")


def linear(
    x: torch.Tensor,
    weight: Weight,
    bias: torch.Tensor | None = None,
    *,
    x_scale: Scale | str | None = None,
    norm: Norm | None = None,
    activation: str | None = None,
    residual: torch.Tensor | None = None,
    temperature: Temperature | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: Scale | None = None,
    pdl: str = "safe",
) -> torch.Tensor:
    """`x @ weight.T` for x [..., K] and weight [N, K] at any strides. A row's bits depend on that row alone.

    In order: `norm`, quantising x (`x_scale`, if x is 16-bit), the product, `bias`, `temperature`, a gated
    `activation` (gate rows first, N / 2 columns out), `residual`, and division by `out_scale`.
    `out` may be `residual`, but must not overlap x.
    """
    key, data, weight_scale, side, table = parts_of(weight)
    norm_weight, eps = norm_parts(norm)
    dynamic = None
    if isinstance(x_scale, str):
        dynamic, x_scale = x_scale, None
    elif x_scale is not None:
        x_scale = as_scale(x_scale)
    if out_scale is not None:
        out_scale = as_scale(out_scale)
    positions, scaling = None, None
    if temperature is not None:
        need_record("temperature", temperature, Temperature)
        positions = temperature.positions
        scaling = (temperature.columns, temperature.floor_scale, temperature.attn_scale)
    args = (
        x,
        x_scale,
        norm_weight,
        data,
        weight_scale,
        side,
        table,
        bias,
        positions,
        residual,
        out_scale,
        out,
    )
    options = (key, eps, dynamic, activation, scaling, out_dtype, pdl)
    return _LINEAR.call(args, options)


def run(args: tuple[Any, ...], options: tuple[Any, ...]) -> torch.Tensor:
    """Takes a `LinearArgs` and an `Options`, or bare tuples in their order, which cost less to make."""
    plan = _plan(describe(args), options)
    x, out = args[0], args[-1]
    if out is None:
        out = allocate(plan.out)
        args = (*args[:-1], out)
    elif out.data_ptr() == x.data_ptr() and out.numel():
        raise ValueError("out is x; it must be another tensor, since x is read while out is written")
    if plan.prologue is not None:
        _, x_scale, norm_weight, *rest = args
        args = (*plan.prologue.run(x, norm_weight, x_scale, None), None, *rest)
    if plan.product is not None:
        plan.product(args)
    return out


class _Plan(NamedTuple):
    out: Meta
    product: Callable[[tuple[Any, ...]], None] | None = None
    prologue: NormQuantizePlan | None = None  # where x is normalised or quantised apart


def _run_compact(o: Options, args: tuple[Any, ...]) -> None:
    """For rows that are not evenly spaced."""
    a = LinearArgs(*args)
    by_row = {name: getattr(a, name) for name in ("x", "x_scale", "positions", "residual")}
    compact = {name: t.contiguous() for name, t in by_row.items() if isinstance(t, torch.Tensor)}
    a.out.copy_(run(a._replace(out=None, **compact), o._replace(out_dtype=a.out.dtype)))


def _run_on_cpu(o: Options, args: tuple[Any, ...]) -> None:
    a = LinearArgs(*args)
    product = cpu.product(a.x, a.x_scale, weight_parts(a, o))
    temperature = o.temperature and Temperature(a.positions, *o.temperature)
    real = cpu.epilogue(product, a.bias, temperature, o.activation, a.residual)
    a.out.copy_(store(real, a.out.dtype, a.out_scale))


def _results(args: tuple[Any, ...], options: tuple[Any, ...]) -> Results:
    plan = _plan(describe_example(args), example(options))
    return [(_out_shape(LinearArgs(*args), Options(*options)), plan.out)]


def _record(_: Run, args: tuple[Any, ...], options: tuple[Any, ...]) -> torch.Tensor | None:
    a, o, dtype = LinearArgs(*args), Options(*options), _plan(describe(args), options).out.dtype
    if o.format != PLAIN or a.out is not None or dtype == FP8:
        return None
    return differentiable_linear(
        functools.partial(linear, pdl=o.pdl),
        a.x,
        PlainWeight(),
        [a.weight],
        a.bias,
        norm=None if o.eps is None else Norm(a.norm_weight, o.eps),
        activation=o.activation,
        residual=a.residual,
        temperature=o.temperature and Temperature(a.positions, *o.temperature),
        out_dtype=dtype,
    )


_OPTIONS = ("weight", "norm.eps", "x_scale", "activation", "temperature", "out_dtype", "pdl")
_LINEAR = Op("linear", run, Bridge("linear", run, _results), _OPTIONS, [-1], differentiate=_record)


def _out_shape(m: LinearArgs, o: Options) -> list[int]:
    return [*m.x.shape[:-1], format_of(o.format).rows(m.weight) // (2 if o.activation else 1)]


def _check_input_scale(m: LinearArgs, o: Options) -> tuple[str | None, str | None]:
    """How x is to be quantised, and whether its scales go by "row" or by "group"."""
    x, scale = m.x, m.x_scale
    groups = cdiv(x.shape[-1], GROUP.value)
    if x.dtype != FP8 and scale is None and o.dynamic is None:
        return None, None
    if not format_of(o.format).takes_fp8_inputs:
        raise TypeError("x is FP8 or has an x_scale, so weight must be a samebits.Fp8Weight")
    if x.dtype != FP8:
        if o.dynamic is None:
            need_one_scale('x_scale, which for a 16-bit x may also be "token" or "group",', scale, x.device)
            return "static", "row"
        need_choice("x_scale", o.dynamic, DYNAMIC_SCALES)
        return ("group", "group") if o.dynamic == "group" and groups > 1 else ("token", "row")

    if o.eps is not None:
        raise TypeError("norm is given with an FP8 x; it needs a 16-bit x")
    shape = list(scale.shape) if isinstance(scale, Meta) else None
    per_token, per_group = [*x.shape[:-1], 1], [*x.shape[:-1], groups]
    if shape in (per_token, per_group):
        need_tensor("x_scale", scale, FLOATS, device=x.device)
        return None, "row" if shape == per_token else "group"
    if scale is None or (shape is not None and scale.shape.numel() != 1):
        got = f"is {o.dynamic!r}" if shape is None else f"has shape {shape}"
        raise ValueError(
            f"x_scale {got}; an FP8 x of shape {list(x.shape)} takes a float or [] (per tensor), "
            f"{per_token} (per token) or {per_group} (per 128 columns)"
        )
    need_one_scale("x_scale", scale, x.device)
    return None, "row"


def _check(m: LinearArgs, o: Options) -> Meta:
    """Check all but the input's scale, and describe the output."""
    need_choice("pdl", o.pdl, PDL_MODES)
    need_choice("activation", o.activation, (None, *ACTIVATIONS))
    need_rows("x", m.x, (*HALVES, FP8))
    *leading, k = m.x.shape
    device = m.x.device
    if o.format != PLAIN and len(m.weight.shape) == 3:
        raise ValueError(
            f"weight holds {m.weight.shape[0]} experts; it must be one matrix, or go to samebits.experts"
        )
    n, _ = format_of(o.format).check("weight", weight_parts(m, o), m.x, ["N", k])
    if o.activation and n % 2:
        raise ValueError(f"weight has {n} rows; activation needs an even number, gate rows then up rows")
    shape = _out_shape(m, o)

    if m.norm_weight is not None:
        need_tensor("norm.weight", m.norm_weight, FLOATS, [k], device)
    if m.bias is not None:
        need_tensor("bias", m.bias, FLOATS, [n], device)
    if m.residual is not None:
        need_tensor("residual", m.residual, FLOATS, shape, device)
    if o.temperature is not None:
        need_tensor("temperature.positions", m.positions, [torch.int32, torch.int64], leading, device)
        if o.activation:
            raise ValueError("temperature and activation are both given; they cannot be combined")
        if not 0 <= (columns := TemperatureOptions(*o.temperature).columns) <= n:
            raise ValueError(f"temperature.columns is {columns}; it must be from 0 to N, {n}")
    usual = torch.bfloat16 if m.x.dtype == FP8 else m.x.dtype
    out = plan_output(
        m.out, o.out_dtype, usual if m.out_scale is None else FP8, (*FLOATS, FP8), shape, device
    )
    if m.out_scale is not None:
        need_one_scale("out_scale", m.out_scale, device)
        if out.dtype != FP8:
            raise TypeError(f"out_scale is given for a {out.dtype} output; it needs {FP8}")
    return out


@functools.lru_cache(PLANS_KEPT)
def _plan(key: tuple[Any, ...], options: tuple[Any, ...]) -> _Plan:
    m, o = LinearArgs(*restore(key)), Options(*options)
    out = _check(m, o)
    quantize, x_scaling = _check_input_scale(m, o)
    if not out.shape.numel():
        return _Plan(out)
    m, target = m._replace(out=out), launch.target_of(out.device)
    if target is not None:
        problem = problem_of(m, o, quantize, x_scaling)
        strides = flat_strides(m, problem)
        if any(steps and None in steps for steps in strides):
            return _Plan(out, functools.partial(_run_compact, o))
        if launches := plan_product(m, strides, problem, o, quantize, target):
            return _Plan(out, launches)
    elif o.eps is None and not quantize:
        return _Plan(out, functools.partial(_run_on_cpu, o))

    rows = plan_norm_quantize(m.x, m.norm_weight, m.x_scale, (o.eps, quantize, o.pdl))
    prepared = m._replace(x=rows.out, x_scale=rows.scales or m.x_scale, norm_weight=None)
    return _Plan(out, _plan(prepared, o._replace(eps=None, dynamic=None)).product, rows)
