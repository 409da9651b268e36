"""From the checked arguments of `linear` to its kernel launches."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from samebits.kernels.linear.kernel import LinearArgs, LinearConfig, fold_kernel, linear_kernel
from samebits.kernels.linear.tiles import MX_BLOCK
from samebits.kernels.norm import GROUP
from samebits.ops.checks import Meta
from samebits.ops.launch import LATENCY_REGISTERS, Launch, Target, allocate, cdiv
from samebits.ops.linear import choice as linear_choice
from samebits.ops.linear import rule as linear_rule
from samebits.ops.linear.rule import Problem, Schedule

# A TMA descriptor's shape, strides and block shape.
_Tiling = tuple[list[int], list[int], list[int]]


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


class _Tiles(TensorDescriptor):
    def __post_init__(self) -> None:
        """`_fits_tma` has checked, once for the plan, what Triton would check on every call."""


class Launches(NamedTuple):
    main: Launch
    tilings: tuple[_Tiling, _Tiling] | None
    fold: tuple[Launch, Meta] | None  # with the segment sums that pass between the two

    def run(self, args: tuple[Any, ...]) -> None:
        """`args` are in the order of `LinearArgs`."""
        main, tilings, fold = self
        weight_tiles = x_tiles = None
        if tilings is not None:
            weight_tiles, x_tiles = _Tiles(args[3], *tilings[0]), _Tiles(args[0], *tilings[1])
        if fold is None:
            main(args, weight_tiles, x_tiles, None, None)
        else:
            sums = allocate(fold[1])
            main(args, weight_tiles, x_tiles, sums, None)
            fold[0](args, sums)


def flat_strides(m: LinearArgs, o: Options) -> LinearArgs:
    """Strides with the leading dimensions as one, and 0 along which a scale repeats."""
    blocked = _weight_scaling(m, o)[0] in ("block", "mx")
    leading = len(m.x.shape) - 1

    def by_row(meta: Any) -> Any:
        return meta and meta.by_row(leading)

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


def _can_pair(m: LinearArgs, p: Problem) -> bool:
    aligned = not (m.weight.strides[1] % 16 or m.weight.misalignment or m.out.shape[-1] % 16)
    return p.weight_bits == 8 and not p.k_major and not p.scale_span and aligned


def _shares_a_scale(m: LinearArgs, o: Options, block_n: int) -> bool:
    """Whether no tile crosses from one block of weight scales into the next."""
    if o.block is None:
        return True
    return o.block[0] % block_n == 0 and not (o.activation and m.out.shape[-1] % (block_n // 2))


def problem_of(m: LinearArgs, o: Options, quantize: str | None, x_scaling: str | None) -> Problem:
    weight_scaling, scale_block = _weight_scaling(m, o)
    scale_span = min(scale_block[1], GROUP.value) if weight_scaling == "block" else None
    p = Problem(
        rows=m.out.shape[:-1].numel(),
        n=m.weight.shape[0],
        k=m.x.shape[-1],
        weight_bits={"plain": 16, "fp8": 8, "mxfp4": 4}[o.format],
        x_bits=8 if x_scaling else 16,
        gated=o.activation is not None,
        k_major=m.weight.strides[1] == 1 or m.weight.strides[0] != 1 or o.format == "mxfp4",
        scale_span=scale_span or (GROUP.value if x_scaling == "group" else None),
        prologue=o.eps is not None or quantize is not None,
    )
    return p._replace(paired=_can_pair(m, p))


def config_of(
    m: LinearArgs,
    o: Options,
    p: Problem,
    schedule: Schedule,
    quantize: str | None,
    x_scaling: str | None,
    target: Target,
) -> LinearConfig:
    weight_scaling, scale_block = _weight_scaling(m, o)
    temperature_columns, floor_scale, attn_scale = o.warmth or (0, 1, 0.0)
    tall = schedule.split in linear_rule.UNSTACKED and schedule.block_m >= linear_rule.MIN_HEIGHT
    # With tokens as its rows, a thread needs only two group scales, and a gated tile that came by TMA
    # stays in shared memory.
    wanted = x_scaling == "group" or (p.gated and schedule.tma and p.weight_bits == p.x_bits)
    tokens_as_rows = target.arch == 90 and tall and wanted and _shares_a_scale(m, o, schedule.block_n)
    return LinearConfig(
        n=p.n,
        k=p.k,
        columns=m.out.shape[-1],
        segments=p.segments,
        segment=p.segment,
        packing=2 if o.format == "mxfp4" else 1,
        weight_scaling=weight_scaling,
        scale_block=scale_block,
        x_scaling=x_scaling,
        eps=o.eps,
        quantize=quantize,
        activation=o.activation,
        temperature_columns=temperature_columns,
        floor_scale=floor_scale,
        attn_scale=float(attn_scale),
        split=schedule.split,
        block_n=schedule.block_n,
        block_m=schedule.block_m,
        block_k=schedule.block_k,
        unroll=schedule.unroll,
        threads=32 * schedule.warps,
        stages=schedule.stages,
        k_major=p.k_major,
        paired=p.paired,
        in_words=m.weight.strides[1] == 1 and not (m.weight.strides[0] | m.weight.misalignment) % 2,
        tokens_as_rows=tokens_as_rows,
        pdl=target.overlaps(o.pdl),
        early=o.pdl == "early",
        late=schedule.late,
    )


def plan_launches(
    m: LinearArgs,
    strides: LinearArgs,
    o: Options,
    quantize: str | None,
    x_scaling: str | None,
    target: Target,
) -> Launches | None:
    """None if x is to be normalised or quantised by a kernel of its own first."""
    p = problem_of(m, o, quantize, x_scaling)
    p = p._replace(
        early=o.pdl == "early", tma=target.arch >= 90 and not p.paired and _fits_tma(m, strides, o)
    )
    schedule = o.schedule or linear_choice.choose(p, target)
    if p.prologue and schedule.split != "resident":
        return None
    config = config_of(m, o, p, schedule, quantize, x_scaling, target)
    tma = schedule.tma and (config.tokens_as_rows or not p.gated)

    def blocks(c: LinearConfig) -> int:
        return cdiv(p.n, c.block_n) * cdiv(p.rows, c.block_m)

    device, spread = m.out.device, schedule.split == "spread"
    main = Launch(
        linear_kernel,
        (blocks(config), config.segments if spread else 1),
        (strides, p.rows, schedule.prefetch if 1 in strides.weight else 0, config),
        device,
        target,
        warps=schedule.warps,
        stages=schedule.stages,
        registers=LATENCY_REGISTERS if schedule.split == "resident" else None,
    )
    tilings = _tilings(config, p.rows, strides) if tma else None
    if not spread:
        return Launches(main, tilings, None)
    config = replace(config, block_n=128, block_m=4, block_k=0, threads=128, stages=0, tokens_as_rows=False)
    fold = Launch(
        fold_kernel, (blocks(config),), (strides, p.rows, config), device, target, registers=LATENCY_REGISTERS
    )
    return Launches(main, tilings, (fold, Meta.fresh((config.segments, p.rows, p.n), torch.float32, device)))
