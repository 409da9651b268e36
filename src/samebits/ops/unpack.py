"""The BF16 values of a packed weight, or of some of its rows. It is not public, so it checks nothing."""

import functools
from typing import Any

import torch

from samebits.formats import FormatKey, PackedWeight, Parts, format_of
from samebits.ops import launch
from samebits.ops.checks import describe, restore
from samebits.ops.launch import PLANS_KEPT
from samebits.ops.linear.tiled import Unpacking, plan_unpacking


def unpack(weight: PackedWeight, rows: torch.Tensor | None = None) -> torch.Tensor:
    """All of `weight`, or the `rows` [T] of one matrix, which is how a packed embedding is looked up.

    On a GPU it is one kernel, and the rows of the result may have padding between them.
    """
    parts = weight.parts()
    args = (parts.data, parts.side, parts.table, rows)
    if unpacking := _plan(describe(args), parts.format):
        return unpacking.run(*args)
    if rows is None:
        return weight.unpack()
    stored_as, found = format_of(parts.format), rows.new_empty(len(rows), weight.shape[1], dtype=weight.dtype)
    for into, row in zip(found.split(1), rows.tolist(), strict=True):
        stored_as.dequantize(into, row, parts)
    return found


@functools.lru_cache(PLANS_KEPT)
def _plan(key: tuple[Any, ...], stored_as: FormatKey) -> Unpacking | None:
    data, side, table, rows = restore(key)
    if (target := launch.target_of(data.device)) is None:
        return None
    # A step's kernels load lengths early, so its first one must not overlap the kernels that write them.
    return plan_unpacking(Parts(stored_as, data, None, side, table), PackedWeight.dtype, "off", target, rows)
