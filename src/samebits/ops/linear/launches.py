"""From the checked arguments of `linear` to its kernel launches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from samebits.formats import PLAIN, FormatKey, format_of
from samebits.kernels.linear.config import EpilogueConfig, LinearArgs, ProductConfig, TemperatureOptions
from samebits.kernels.linear.few_rows import FewRowsConfig, few_rows_kernel
from samebits.kernels.linear.many_rows import fold_kernel, many_rows_kernel
from samebits.ops.checks import Meta
from samebits.ops.launch import LATENCY_REGISTERS, Launch, Target, allocate, cdiv
from samebits.ops.linear import choice
from samebits.ops.linear.rule import MIN_HEIGHT, SUMS_A_WARP, UNSTACKED, Problem, Schedule


class Options(NamedTuple):
    """The arguments of `linear` that are not tensors or scales."""

    format: FormatKey = PLAIN  # of the weight
    eps: float | None = None
    dynamic: str | None = None  # "token" or "group"
    activation: str | None = None
    temperature: tuple[int, int, float] | None = None  # the fields of `TemperatureOptions`
    out_dtype: torch.dtype | None = None
    pdl: str = "safe"
    schedule: Any = None  # the tuner's, in place of the rule's


class TmaLayout(NamedTuple):
    shape: list[int]
    strides: list[int]
    block_shape: list[int]


class Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """`fits_tma` has checked, once for the plan, what Triton would check on every call."""


@dataclass(frozen=True)
class _ManyRows:
    main: Launch
    layouts: tuple[TmaLayout, TmaLayout] | None  # of the weight and of x, if they come by TMA
    fold: Launch | None = None
    sums: Meta | None = None  # which pass from spread segments to `fold`

    def __call__(self, args: tuple[Any, ...]) -> None:
        """`args` are in the order of `LinearArgs`."""
        weight_tiles = x_tiles = None
        if self.layouts is not None:
            a = LinearArgs(*args)
            weight_tiles, x_tiles = Descriptor(a.weight, *self.layouts[0]), Descriptor(a.x, *self.layouts[1])
        sums = None if self.sums is None else allocate(self.sums)
        self.main(args, weight_tiles, x_tiles, sums)
        if self.fold is not None:
            self.fold(args, sums)


def flat_strides(m: LinearArgs, p: Problem) -> LinearArgs:
    """Strides with the leading dimensions as one, and 0 along which a scale repeats."""
    leading = len(m.x.shape) - 1

    def by_row(meta: Any) -> Any:
        return meta and meta.by_row(leading)

    def repeats(scale: Any) -> bool:
        return not isinstance(scale, Meta) or (scale.shape.numel() == 1 and len(scale.shape) <= leading)

    scale = m.weight_scale
    one_scale = not isinstance(scale, Meta) or (p.loader.row_scales and scale.shape.numel() == 1)
    return LinearArgs(
        x=by_row(m.x),
        x_scale=(0, 0) if repeats(m.x_scale) else (*by_row(m.x_scale), 0)[:2],
        norm_weight=m.norm_weight and m.norm_weight.strides,
        weight=None if p.loader.tiled else m.weight.strides,
        weight_scale=(0, 0) if one_scale else scale.strides,
        weight_side=None,
        weight_table=None,
        bias=m.bias and m.bias.strides,
        positions=by_row(m.positions),
        residual=by_row(m.residual),
        out_scale=None,
        out=by_row(m.out),
    )


def problem_of(m: LinearArgs, o: Options, quantize: str | None, x_scaling: str | None) -> Problem:
    columns, gated = m.out.shape[-1], o.activation is not None
    return Problem(
        rows=m.out.shape[:-1].numel(),
        n=columns * (2 if gated else 1),
        k=m.x.shape[-1],
        loader=format_of(o.format).loader(m.weight, columns, x_scaling == "group"),
        x_scaling=x_scaling,
        gated=gated,
        prologue=o.eps is not None or quantize is not None,
        early=o.pdl == "early",
        rounds=m.residual is None and m.out.dtype.itemsize == 2,
    )


def is_aligned(meta: Meta, strides: tuple[int, ...]) -> bool:
    """Whether a matrix's rows are contiguous, and each starts on a multiple of 16 bytes."""
    outer, inner = strides
    return inner == 1 and outer > 0 and outer * meta.dtype.itemsize % 16 == 0 and not meta.misalignment


def fits_tma(m: LinearArgs, strides: LinearArgs, p: Problem) -> bool:
    """Whether the copy engine can address x and the weight: aligned, with one contiguous dimension."""
    weight = strides.weight if strides.weight[1] == 1 or p.gated else strides.weight[::-1]
    return (
        p.loader.tma
        and not (p.gated and p.n % 16)
        and is_aligned(m.x, strides.x)
        and is_aligned(m.weight, weight)
    )


def gated_layout(n: int, k: int, row_stride: int, height: int, depth: int) -> TmaLayout:
    """A gated weight as [N / 16, gate or up, 8, K], which is the order of a tile's rows."""
    strides = [8 * row_stride, n // 2 * row_stride, row_stride, 1]
    return TmaLayout([n // 16, 2, 8, k], strides, [height // 16, 2, 8, depth])


def _tma_layouts(c: ProductConfig, rows: int, strides: LinearArgs) -> tuple[TmaLayout, TmaLayout]:
    row, column = strides.weight
    if c.activation is not None:
        weight = gated_layout(c.n, c.k, row, c.block_n, c.block_k)
    elif c.loader.k_major:
        weight = TmaLayout([c.n, c.k], [row, 1], [c.block_n, c.block_k])
    else:
        weight = TmaLayout([c.k, c.n], [column, 1], [c.block_k, c.block_n])
    return weight, TmaLayout([rows, c.k], list(strides.x), [c.block_m, c.block_k])


def _tokens_as_rows(p: Problem, schedule: Schedule, target: Target) -> bool:
    """That way a thread needs only two group scales, and a gated tile from TMA stays in shared memory."""
    tall = schedule.split in UNSTACKED and schedule.block_m >= MIN_HEIGHT
    wanted = p.x_scaling == "group" or (p.gated and schedule.tma and p.loader.bits == p.x_bits)
    block, height = p.loader.scale_block, schedule.block_n
    # No tile may then cross from one block of weight scales into the next.
    crosses = block is not None and (block[0] % height or (p.gated and p.n % height))
    return target.arch == 90 and tall and wanted and not crosses


def epilogue_fields(p: Problem, o: Options, block_n: int, block_m: int, target: Target) -> dict[str, Any]:
    """The fields of an `EpilogueConfig`."""
    temperature = TemperatureOptions(*o.temperature or ())
    return {
        "n": p.n,
        "columns": p.n // (2 if p.gated else 1),
        "segments": p.segments,
        "loader": p.loader,
        "x_scaling": p.x_scaling,
        "activation": o.activation,
        "temperature_columns": temperature.columns,
        "floor_scale": temperature.floor_scale,
        "attn_scale": float(temperature.attn_scale),
        "block_n": block_n,
        "block_m": block_m,
        "pdl": target.overlaps(o.pdl),
    }


def product_fields(p: Problem, o: Options, schedule: Schedule, target: Target) -> dict[str, Any]:
    """The fields of a `ProductConfig`."""
    stack = 1 if schedule.split in UNSTACKED else p.segments
    return epilogue_fields(p, o, schedule.block_n, schedule.block_m, target) | {
        "k": p.k,
        "segment": p.segment,
        "stack": stack,
        "folds": schedule.split == "serial" and p.segments > 1,
        "block_k": schedule.block_k,
        "unroll": schedule.unroll,
        "stages": schedule.stages,
        "threads": 32 * schedule.warps,
        "tokens_as_rows": _tokens_as_rows(p, schedule, target),
        "lean_sums": stack**2 * schedule.block_n * schedule.block_m > SUMS_A_WARP * schedule.warps,
        "late": schedule.late,
    }


def _blocks(c: EpilogueConfig, rows: int) -> int:
    return cdiv(c.n, c.block_n) * cdiv(rows, c.block_m)


def plan_fold(
    m: LinearArgs, strides: LinearArgs, p: Problem, o: Options, target: Target
) -> tuple[Launch, Meta]:
    """The launch that adds up spread segments, and the sums that it reads."""
    config, device = EpilogueConfig(**epilogue_fields(p, o, 128, 4, target)), m.out.device
    grid, constants = (_blocks(config, p.rows),), (strides, p.rows, config)
    fold = Launch(fold_kernel, grid, constants, device, target, registers=LATENCY_REGISTERS)
    return fold, Meta.fresh((p.segments, p.rows, p.n), torch.float32, device)


def plan_launches(
    m: LinearArgs, strides: LinearArgs, p: Problem, o: Options, quantize: str | None, target: Target
) -> Callable[..., None] | None:
    """What to call with the arguments, or None if a kernel of its own is to normalise or quantise x first."""
    schedule = o.schedule or choice.choose(p, target)
    resident, device = schedule.split == "resident", m.out.device
    if p.prologue and not resident:
        return None
    fields = product_fields(p, o, schedule, target)

    def launch(kernel: Any, c: ProductConfig, segments: int = 1) -> Launch:
        return Launch(
            kernel,
            (_blocks(c, p.rows), segments),
            (strides, p.rows, schedule.prefetch if 1 in strides.weight else 0, c),
            device,
            target,
            warps=schedule.warps,
            stages=schedule.stages,
            registers=LATENCY_REGISTERS if resident else None,
        )

    if schedule.split not in UNSTACKED:
        fields |= {"resident": resident, "early": resident and p.early, "eps": o.eps, "quantize": quantize}
        return launch(few_rows_kernel, FewRowsConfig(**fields))
    config = ProductConfig(**fields)
    tma = schedule.tma and (config.tokens_as_rows or not p.gated)
    layouts = _tma_layouts(config, p.rows, strides) if tma else None
    if schedule.split == "serial":
        return _ManyRows(launch(many_rows_kernel, config), layouts)
    return _ManyRows(
        launch(many_rows_kernel, config, p.segments), layouts, *plan_fold(m, strides, p, o, target)
    )
