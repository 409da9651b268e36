"""`merge_states`."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from samebits.cpu import merge as cpu_merge
from samebits.kernels.attention.merge import MergeArgs, MergeConfig, merge_states_kernel
from samebits.operands import FLOATS
from samebits.ops import launch
from samebits.ops.bridge import Bridge, Results, describe_example, example
from samebits.ops.checks import Meta, describe, need_choice, need_tensor, plan_output, restore
from samebits.ops.dispatch import Op
from samebits.ops.launch import PDL_MODES, PLANS_KEPT, Launch, allocate, cdiv, next_power_of_2
from samebits.settings import as_python

# More tensors than this are stacked first, since each one is unrolled in the kernel.
MAX_TENSORS = 8
MAX_WIDTH = 4096
# Up to this many values, latency counts: blocks are small, and ask L2 for theirs ahead of the wait.
FEW_VALUES = 1 << 17
# A block's values and warps.
SMALL_BLOCK, LARGE_BLOCK = (256, 1), (2048, 4)

States = torch.Tensor | Sequence[torch.Tensor]


def merge_states(
    outs: States,
    lses: States,
    *,
    log_base: float = math.e,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    pdl: str = "safe",
) -> tuple[torch.Tensor, torch.Tensor]:
    """The attention over several sets of keys together, from the (out, lse) of each.

    `outs` lists tensors [..., H, D], and `lses` tensors [..., H] or [..., H, 1] in base `log_base`. Either
    may be one tensor with the states along its first dimension. A state whose lse is -inf counts for nothing,
    whatever its out holds. Returns out, and a float32 lse in the same base and shape. `out` may be in `outs`.
    """
    stacked = isinstance(outs, torch.Tensor) and isinstance(lses, torch.Tensor)
    first, second = ((outs,), (lses,)) if stacked else (tuple(outs), tuple(lses))
    args, options = first + second + (out,), (len(first), stacked, log_base, out_dtype, pdl)
    return _MERGE_STATES.call(args, options)


def _run(args: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    """`args` are the `count` tensors of `outs`, those of `lses`, and `out`."""
    plan, (count, stacked, log_base, _, pdl) = _plan(describe(args), options), options
    outs, lses, out = args[:count], args[count:-1], args[-1]
    if out is None:
        out = allocate(plan.out)
    if plan.launch is not None:
        lse = allocate(plan.lse)
        plan.launch((outs, lses, out, lse))
        return out, lse
    if stacked:
        outs, lses = outs[0], lses[0]
    flat = [part.reshape(out.shape[:-1]) for part in lses]
    if plan.restacks:
        stacks = (torch.stack(list(outs)), torch.stack(flat), None)
        real, lse = _run(stacks, (1, True, log_base, out.dtype, pdl))
    else:
        real, lse = cpu_merge.merge_states(list(outs), flat, as_python(log_base))
    return out.copy_(real), lse.view(plan.lse.shape)


def _results(args: tuple[Any, ...], options: tuple[Any, ...]) -> Results:
    options = example(options)
    plan, (count, stacked, *_) = _plan(describe_example(args), options), options
    return (args[0].shape[stacked:], plan.out), (args[count].shape[stacked:], plan.lse)


_BRIDGE = Bridge("merge_states", _run, _results, 2)
_MERGE_STATES = Op("merge_states", _run, _BRIDGE, ("outs", "lses", "log_base", "out_dtype", "pdl"), [-1])


class _Plan(NamedTuple):
    out: Meta
    lse: Meta
    launch: Launch | None = None
    restacks: bool = False  # the tensors are too many, or their rows are not evenly spaced


def _unstack(name: str, stack: Meta) -> tuple[Meta, int]:
    """Return the description of one state of a stack, and the stride to the next."""
    if len(stack.shape) < 2:
        raise ValueError(
            f"{name} has shape {list(stack.shape)}; it must have the states along its first dimension"
        )
    return stack._replace(shape=stack.shape[1:], strides=stack.strides[1:]), stack.strides[0]


def _check(outs: list[Any], lses: list[Any]) -> None:
    need_tensor("outs[0]", outs[0], FLOATS)
    shape, device = outs[0].shape, outs[0].device
    if len(shape) < 2 or not 0 < shape[-1] <= MAX_WIDTH:
        raise ValueError(
            f"outs[0] has shape {list(shape)}; it must be [..., H, D] with D from 1 to {MAX_WIDTH}"
        )
    for index, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        need_tensor(f"outs[{index}]", out, FLOATS, shape, device)
        kept = [1] * (isinstance(lse, Meta) and len(lse.shape) == len(shape))
        need_tensor(f"lses[{index}]", lse, FLOATS, [*shape[:-1], *kept], device)


@functools.lru_cache(PLANS_KEPT)
def _plan(key: tuple[Any, ...], options: tuple[Any, ...]) -> _Plan:
    count, stacked, log_base, out_dtype, pdl = as_python(options)
    need_choice("pdl", pdl, PDL_MODES)
    if not (isinstance(log_base, int | float) and 1 < log_base < math.inf):
        raise ValueError(f"log_base is {log_base!r}; it must be a number above 1, such as math.e or 2")
    outs, lses = restore(key[:count]), restore(key[count:-1])
    counts, steps = (len(outs), len(lses)), (0, 0)
    if stacked:
        (one_out, out_step), (one_lse, lse_step) = _unstack("outs", outs[0]), _unstack("lses", lses[0])
        counts, steps = (outs[0].shape[0], lses[0].shape[0]), (out_step, lse_step)
        outs, lses = [one_out], [one_lse]
    if counts[0] != counts[1] or not counts[0]:
        raise ValueError(
            f"outs has {counts[0]} states and lses {counts[1]}; they must have the same, at least 1"
        )
    _check(outs, lses)
    shape, device = outs[0].shape, outs[0].device
    out = plan_output(restore(key)[-1], out_dtype, outs[0].dtype, FLOATS, shape, device)
    lse = Meta.fresh(lses[0].shape, torch.float32, device)
    target = launch.target_of(device)
    rows, leading = shape[:-1].numel(), len(shape) - 2
    if target is None or not rows:
        return _Plan(out, lse)
    if len(outs) > MAX_TENSORS or any(meta.row_stride(leading) is None for meta in (*outs, *lses, out)):
        return _Plan(out, lse, restacks=True)
    strides = MergeArgs(
        tuple((steps[0], *meta.by_row(leading)) for meta in outs),
        tuple((steps[1], *meta.by_row(leading)[:2]) for meta in lses),
        out.by_row(leading),
        None,
    )
    few = rows * shape[-1] <= FEW_VALUES
    block, warps = SMALL_BLOCK if few and shape[-1] <= SMALL_BLOCK[0] else LARGE_BLOCK
    dense = all(steps[-1] == 1 for steps in (*strides.outs, *strides.lses))
    block_m = max(block // next_power_of_2(shape[-1]), 1)
    config = MergeConfig(
        shape[-2], shape[-1], math.log2(log_base), block_m, few and dense, target.overlaps(pdl)
    )
    constants = (strides, rows, counts[0] if stacked else 1, config)
    return _Plan(
        out, lse, Launch(merge_states_kernel, (cdiv(rows, block_m),), constants, device, target, warps=warps)
    )
