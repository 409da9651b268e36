"""`linear`."""

import functools
from typing import Any, NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from samebits.kernels.linear import MX_BLOCK, LinearArgs, LinearConfig, linear_kernel
from samebits.kernels.rows import GROUP, RowsArgs
from samebits.operands import FLOATS, FP8, HALVES, Fp8Weight, Mxfp4Weight, Norm, Scale, Temperature, Weight
from samebits.ops import launch, linear_rule
from samebits.ops.checks import (
    Meta,
    as_scale,
    describe,
    need_choice,
    need_one_scale,
    need_rows,
    need_tensor,
    plan_output,
    restore,
)
from samebits.ops.launch import LATENCY_REGISTERS, PDL_MODES, PLANS_KEPT, Launch, cdiv
from samebits.ops.linear_rule import Problem, Schedule
from samebits.ops.rows import DYNAMIC_SCALES, norm_parts, transform
from samebits.reference import linear as reference

ACTIVATIONS = ("swiglu", "geglu", "geglu_tanh", "swiglu_oss")


class Options(NamedTuple):
    """The arguments of `linear` that are not tensors or scales."""

    format: str = "plain"  # of the weight; or "fp8" or "mxfp4"
    block: tuple[int, int] | None = None
    eps: float | None = None
    dynamic: str | None = None  # "token" or "group"
    activation: str | None = None
    warmth: tuple[int, int, float] | None = None  # the temperature's columns, floor_scale and attn_scale
    out_dtype: torch.dtype | None = None
    pdl: str = "safe"
    schedule: Schedule | None = None  # the tuner's, in place of the rule's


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
    data: Any
    weight_scale: Any
    if isinstance(weight, Fp8Weight):
        form, data, weight_scale, block = "fp8", weight.data, as_scale(weight.scale), weight.block
    elif isinstance(weight, Mxfp4Weight):
        form, data, weight_scale, block = "mxfp4", weight.blocks, weight.scales, None
    else:
        form, data, weight_scale, block = "plain", weight, None, None
    norm_weight, eps = norm_parts(norm)
    dynamic, x_scale = (x_scale, None) if isinstance(x_scale, str) else (None, as_scale(x_scale))
    positions, warmth = None, None
    if temperature is not None:
        positions = temperature.positions
        warmth = (temperature.columns, temperature.floor_scale, temperature.attn_scale)
    args = LinearArgs(
        x, x_scale, norm_weight, data, weight_scale, bias, positions, residual, as_scale(out_scale), out
    )
    return run(args, Options(form, block, eps, dynamic, activation, warmth, out_dtype, pdl))


def run(args: LinearArgs, options: Options) -> torch.Tensor:
    plan = _plan(describe(args), options)
    out = args.out
    if out is None:
        out = plan.out.empty()
    elif out.data_ptr() == args.x.data_ptr() and out.numel():
        raise ValueError("out is x; it must be another tensor, since x is read while out is written")

    if plan.launch is not None:
        tiles: Any = (None, None)
        if plan.tilings is not None:
            tiles = (
                TensorDescriptor(args.weight, *plan.tilings[0]),
                TensorDescriptor(args.x, *plan.tilings[1]),
            )
        plan.launch(LinearArgs(*args[:-1], out), *tiles)
    elif plan.route == "prologue":
        rows = RowsArgs(args.x, args.norm_weight, args.x_scale, None)
        x, x_scale = transform(rows, options.eps, plan.quantize, options.pdl)
        prepared = args._replace(x=x, x_scale=x_scale, norm_weight=None, out=out)
        run(prepared, options._replace(eps=None, dynamic=None))
    elif plan.route == "compact":
        by_row = {name: getattr(args, name) for name in ("x", "x_scale", "positions", "residual")}
        compact = {name: t.contiguous() for name, t in by_row.items() if isinstance(t, torch.Tensor)}
        out.copy_(run(args._replace(out=None, **compact), options._replace(out_dtype=out.dtype)))
    elif plan.route == "reference":
        product = reference.product(args.x, args.x_scale, args.weight, args.weight_scale, options.block)
        temperature = options.warmth and Temperature(args.positions, *options.warmth)
        real = reference.epilogue(product, args.bias, temperature, options.activation, args.residual)
        out.copy_(reference.store(real, out.dtype, args.out_scale))
    return out


# A TMA descriptor's shape, strides and block shape.
_Tiling = tuple[list[int], list[int], list[int]]


class _Plan(NamedTuple):
    route: str
    out: Meta
    quantize: str | None = None
    launch: Launch | None = None
    tilings: tuple[_Tiling, _Tiling] | None = None


def _check_input_scale(m: LinearArgs, o: Options) -> tuple[str | None, str | None]:
    """How x is to be quantised, and whether its scales go by "row" or by "group"."""
    x, scale = m.x, m.x_scale
    groups = cdiv(x.shape[-1], GROUP.value)
    if x.dtype != FP8 and scale is None and o.dynamic is None:
        return None, None
    if o.format != "fp8":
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
    if o.format == "plain" and isinstance(m.weight, Meta) and FP8 in (m.weight.dtype, m.x.dtype):
        raise TypeError("x or weight is FP8, so weight must be a samebits.Fp8Weight(data, scale)")
    if o.format == "mxfp4":
        need_tensor("weight.blocks", m.weight, [torch.uint8], device=device)
        if m.weight.shape[1] * 2 != k:
            raise ValueError(f"weight has K = {m.weight.shape[1] * 2}; it must have x's K, {k}")
    else:
        need_tensor("weight", m.weight, [FP8 if o.format == "fp8" else m.x.dtype], ["N", k], device)
    if isinstance(m.weight_scale, Meta):
        need_tensor("weight.scale", m.weight_scale, [m.weight_scale.dtype], device=device)
    elif m.weight_scale is not None:
        need_one_scale("weight.scale", m.weight_scale, device)
    n = m.weight.shape[0]
    if o.activation and n % 2:
        raise ValueError(f"weight has {n} rows; activation needs an even number, gate rows then up rows")
    shape = [*leading, n // 2 if o.activation else n]

    if m.norm_weight is not None:
        need_tensor("norm.weight", m.norm_weight, FLOATS, [k], device)
    if m.bias is not None:
        need_tensor("bias", m.bias, FLOATS, [n], device)
    if m.residual is not None:
        need_tensor("residual", m.residual, FLOATS, shape, device)
    if o.warmth is not None:
        need_tensor("temperature.positions", m.positions, [torch.int32, torch.int64], leading, device)
        if o.activation:
            raise ValueError("temperature and activation are both given; they cannot be combined")
        if not 0 <= o.warmth[0] <= n:
            raise ValueError(f"temperature.columns is {o.warmth[0]}; it must be from 0 to N, {n}")
    usual = torch.bfloat16 if m.x.dtype == FP8 else m.x.dtype
    out = plan_output(
        m.out, o.out_dtype, usual if m.out_scale is None else FP8, (*FLOATS, FP8), shape, device
    )
    if m.out_scale is not None:
        need_one_scale("out_scale", m.out_scale, device)
        if out.dtype != FP8:
            raise TypeError(f"out_scale is given for a {out.dtype} output; it needs {FP8}")
    return out


def _strides(m: LinearArgs, blocked: bool) -> LinearArgs:
    """Strides with the leading dimensions as one, and 0 along which a scale repeats."""
    leading = len(m.x.shape) - 1

    def by_row(meta: Any) -> Any:
        return meta and (meta.row_stride(leading), *meta.strides[leading:])

    def repeats(scale: Any) -> bool:
        return not isinstance(scale, Meta) or (scale.shape.numel() == 1 and len(scale.shape) <= leading)

    per_row = isinstance(m.weight_scale, Meta) and m.weight_scale.shape.numel() > 1
    return LinearArgs(
        x=by_row(m.x),
        x_scale=(0, 0) if repeats(m.x_scale) else (*by_row(m.x_scale), 0)[:2],
        norm_weight=m.norm_weight and m.norm_weight.strides,
        weight=m.weight.strides,
        weight_scale=m.weight_scale.strides if blocked or per_row else (0, 0),
        bias=m.bias and m.bias.strides,
        positions=by_row(m.positions),
        residual=by_row(m.residual),
        out_scale=None,
        out=by_row(m.out),
    )


def _weight_scaling(m: LinearArgs, o: Options) -> tuple[str | None, tuple[int, int]]:
    if o.format == "mxfp4":
        # BF16 holds a scaled MXFP4 value exactly. FP16 lacks the range, so there the sums are scaled.
        return "mx" if m.x.dtype == torch.bfloat16 else "block", (1, MX_BLOCK.value)
    if o.block is not None:
        return "block", o.block
    return "row" if o.format == "fp8" else None, (0, 0)


@functools.lru_cache(PLANS_KEPT)
def _plan(key: tuple[Any, ...], o: Options) -> _Plan:
    m = LinearArgs(*restore(key))
    out = _check(m, o)
    quantize, x_scaling = _check_input_scale(m, o)
    if not out.shape.numel():
        return _Plan("empty", out)
    has_prologue = o.eps is not None or quantize is not None
    target = launch.target_of(out.device)
    if target is None:
        return _Plan("prologue" if has_prologue else "reference", out, quantize)

    weight_scaling, scale_block = _weight_scaling(m, o)
    strides = _strides(m._replace(out=out), weight_scaling in ("block", "mx"))
    if any(steps and None in steps for steps in strides):
        return _Plan("compact", out)
    scale_span = min(scale_block[1], GROUP.value) if weight_scaling == "block" else None
    problem = Problem(
        rows=out.shape[:-1].numel(),
        n=m.weight.shape[0],
        k=m.x.shape[-1],
        weight_bits={"plain": 16, "fp8": 8, "mxfp4": 4}[o.format],
        x_bits=8 if x_scaling else 16,
        gated=o.activation is not None,
        k_major=m.weight.strides[1] == 1 or m.weight.strides[0] != 1 or o.format == "mxfp4",
        scale_span=scale_span or (GROUP.value if x_scaling == "group" else None),
        prologue=has_prologue,
        tma=target.arch >= 90 and _fits_tma(m, strides, o),
    )
    schedule = o.schedule or linear_rule.choose(problem, target)
    if has_prologue and (not schedule.fused or quantize == "group"):
        return _Plan("prologue", out, quantize)

    warm_columns, floor_scale, attn_scale = o.warmth or (0, 1, 0.0)
    config = LinearConfig(
        n=problem.n,
        k=problem.k,
        columns=out.shape[-1],
        segments=schedule.segments,
        segment=linear_rule.segment_length(problem.k, schedule.segments),
        packing=2 if o.format == "mxfp4" else 1,
        weight_scaling=weight_scaling,
        scale_block=scale_block,
        x_scaling=x_scaling,
        eps=o.eps,
        quantize=quantize,
        activation=o.activation,
        warm_columns=warm_columns,
        floor_scale=floor_scale,
        attn_scale=float(attn_scale),
        split=schedule.split,
        block_n=schedule.block_n,
        block_m=schedule.block_m,
        block_k=schedule.block_k,
        threads=32 * schedule.warps,
        stages=schedule.stages,
        k_major=problem.k_major,
        pdl=target.overlaps(o.pdl),
        early=o.pdl == "early",
    )
    grid = (cdiv(problem.n, schedule.block_n) * cdiv(problem.rows, schedule.block_m),)
    prefetch = schedule.prefetch if 1 in strides.weight else 0
    constants = (strides, problem.rows, prefetch, config)
    main = Launch(
        linear_kernel,
        grid,
        constants,
        out.device,
        target,
        warps=schedule.warps,
        stages=schedule.stages,
        registers=LATENCY_REGISTERS if schedule.split == "resident" else None,
    )
    return _Plan(
        "kernel", out, launch=main, tilings=_tilings(config, problem.rows, strides) if schedule.tma else None
    )


def _fits_tma(m: LinearArgs, strides: LinearArgs, o: Options) -> bool:
    """Whether the copy engine can address x and the weight: aligned, with one contiguous dimension."""
    n = m.weight.shape[0]
    weight = strides.weight if strides.weight[1] == 1 or o.activation else strides.weight[::-1]
    return (
        o.format != "mxfp4"
        and not (o.activation and n % 16)
        and all(
            inner == 1 and outer > 0 and outer * meta.dtype.itemsize % 16 == 0 and not meta.misalignment
            for meta, (outer, inner) in ((m.x, strides.x), (m.weight, weight))
        )
    )


def _tilings(c: LinearConfig, rows: int, strides: LinearArgs) -> tuple[_Tiling, _Tiling]:
    row, column = strides.weight
    if c.activation is not None:
        weight = (
            [c.n // 16, 2, 8, c.k],
            [8 * row, c.columns * row, row, 1],
            [c.block_n // 16, 2, 8, c.block_k],
        )
    elif c.k_major:
        weight = ([c.n, c.k], [row, 1], [c.block_n, c.block_k])
    else:
        weight = ([c.k, c.n], [column, 1], [c.block_k, c.block_n])
    return weight, ([rows, c.k], list(strides.x), [c.block_m, c.block_k])
