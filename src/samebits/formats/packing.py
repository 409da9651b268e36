"""From BF16 weights to the format of `packed.py`: by two kernels on a GPU, and by torch on the CPU."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from samebits.formats import tiled
from samebits.formats.base import Parts
from samebits.formats.packed import ENTRY_RUNS, HEADROOM, KEPT_PAIR, NIBBLES, Packed, PackedWeight
from samebits.formats.packing_kernels import PackingArgs, PackingConfig, marks_kernel, planes_kernel
from samebits.kernels.linear.fragments import PLANE_WORDS, RUN, UNIT
from samebits.operands import need_field
from samebits.ops import launch
from samebits.ops.checks import describe, restore, strides_of
from samebits.ops.launch import PLANS_KEPT, Launch, Target, cdiv, next_power_of_2


class _Survey(NamedTuple):
    """What is known of a weight before its planes and table have anywhere to go."""

    side: torch.Tensor  # [units, words]
    listed: int  # entries of the table
    write: Callable[[torch.Tensor, torch.Tensor], None]  # fills `data` and `table`


def pack(weight: torch.Tensor) -> PackedWeight:
    """A BF16 matrix [N, K] for `linear`, or [E, N, K] for `experts`, in about three quarters of its bytes.

    Results have the bits that `weight` gives. It is not kept, so later changes to it have no effect.
    """
    need_field("weight", weight, (torch.bfloat16,), 2, 3)
    if not weight.numel():
        raise ValueError(f"weight has shape {list(weight.shape)}; no size may be 0")
    stored_as, survey = Packed(*weight.shape[-2:]), _survey(weight)
    side = tiled.stacked_like([survey.side], weight)
    data = side.new_empty(*side.shape[:-1], stored_as.runs * 3 * UNIT.value * PLANE_WORDS.value)
    table = _new_table(survey.listed, data)
    survey.write(data, table)
    return PackedWeight(Parts(stored_as.key, data, None, side, table))


def repack(packed: PackedWeight, weight: torch.Tensor, may_move: bool = True) -> bool:
    """Give `packed` the values of a BF16 tensor of its shape, in the memory that it has.

    Its table moves if they do not fit there, and then any CUDA graph that reads it must be captured again.
    Unless it `may_move`, nothing changes in that case and the result is False. Nothing is written until all
    memory has been allocated.
    """
    parts, survey = packed.parts(), _survey(weight)
    if survey.listed > len(parts.table):
        if not may_move:
            return False
        parts = parts._replace(table=_new_table(survey.listed, parts.data))
    survey.write(parts.data, parts.table)
    parts.side.view_as(survey.side).copy_(survey.side)
    packed._parts = parts
    return True


def _new_table(listed: int, data: torch.Tensor) -> torch.Tensor:
    """With some room to spare, a table seldom has to move when new values are packed in its place.

    Its length is part of a plan's key, so it is rounded to one that a model's layers are likely to share.
    """
    runs = data.numel() // (3 * PLANE_WORDS.value)
    return data.new_zeros(min(next_power_of_2(max(listed + listed // 8, 16)), runs), PLANE_WORDS.value)


def _survey(weight: torch.Tensor) -> _Survey:
    bits, target = weight.detach().view(torch.int16), launch.target_of(weight.device)
    return _survey_on_cpu(bits) if target is None else _survey_by_kernel(bits, target)


def _survey_by_kernel(bits: torch.Tensor, target: Target) -> _Survey:
    """It waits for the device once, to learn the length of the table."""
    bits = bits if bits.dim() == 3 else bits[None]
    experts, n, k = bits.shape
    shape = experts * cdiv(n, 2 * UNIT.value) * 2 * UNIT.value, cdiv(k, ENTRY_RUNS.value * RUN.value)
    args = PackingArgs(bits, *(bits.new_empty(shape, dtype=torch.int32) for _ in range(2)))
    _plan(describe(args), target)(args)
    ends = args.counts.flatten().cumsum(0, dtype=torch.int32).view(shape)

    def write(data: torch.Tensor, table: torch.Tensor) -> None:
        whole = PackingArgs(bits, args.heads, ends, data, table)
        _plan(describe(whole), target)(whole)

    return _Survey(tiled.by_unit(torch.stack([args.heads, ends - args.counts], 2)), int(ends[-1, -1]), write)


@functools.lru_cache(PLANS_KEPT)
def _plan(key: tuple[Any, ...], target: Target) -> Launch:
    m = PackingArgs(*restore(key))
    rows, entries = m.heads.shape
    kernel, blocks = (marks_kernel, rows) if m.data is None else (planes_kernel, rows * entries)
    strides = strides_of(PackingArgs(m.bits, None, None))
    return Launch(kernel, (blocks,), (strides, *m.bits.shape[1:], PackingConfig()), m.bits.device, target)


def _survey_on_cpu(bits: torch.Tensor) -> _Survey:
    k, units, side, listed = bits.shape[-1], [], [], list[torch.Tensor]()
    for rows in tiled.chunks(bits, cdiv(k, RUN.value) * RUN.value):
        planes, words, entries = _pack_rows(rows, k, sum(map(len, listed)))
        units.append(tiled.by_unit(planes))
        side.append(tiled.by_unit(words))
        listed.append(entries)
    count = sum(map(len, listed))

    def write(data: torch.Tensor, table: torch.Tensor) -> None:
        torch.cat(units, out=data.flatten(0, -2))
        torch.cat(listed, out=table[:count])

    return _Survey(torch.cat(side), count, write)


def _bases(bits: torch.Tensor) -> torch.Tensor:
    """For int16 rows, the bits of the least magnitude that needs no table: [R, 1]."""
    exponents = (bits >> 7).to(torch.uint8)
    mean = exponents.sum(1, keepdim=True, dtype=torch.int32) // exponents.count_nonzero(1)[:, None].clamp(
        min=1
    )
    top = torch.minimum(exponents.amax(1, keepdim=True), mean + HEADROOM)
    return ((top - 15).clamp(0, 239) << 7).int()


def _pack_rows(bits: torch.Tensor, k: int, listed: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The planes, side words and table entries of padded rows. `listed` entries come before theirs."""
    bases = _bases(bits[:, :k])
    if k < bits.shape[1]:
        bits = torch.cat([bits[:, :k], bases.short().expand(-1, bits.shape[1] - k)], 1)
    residuals = tiled.to_planes(bits.contiguous().view(torch.int32)) - (bases * 0x10001)[:, :, None, None]
    first, second, third, last = residuals.unbind(2)
    gaps = [
        (last & NIBBLES) << 11,
        (last & NIBBLES << 4) << 7,
        (last & 0x07000700) << 3 | last >> 1 & 0x40004000,
    ]
    planes = torch.stack(
        [x & KEPT_PAIR | gap for x, gap in zip((first, second, third), gaps, strict=True)], 2
    )

    rare = ((first | second | third | last) & ~KEPT_PAIR).any(2)
    tops = (residuals[rare] >> 11 & NIBBLES).unbind(1)
    table = tops[0] | tops[1] << 4 | tops[2] << 8 | tops[3] << 12
    marks = F.pad(rare, (0, -rare.shape[1] % ENTRY_RUNS.value)).unflatten(1, (-1, ENTRY_RUNS.value)).int()
    masks, counts = (marks << torch.arange(ENTRY_RUNS.value, device=marks.device)).sum(2), marks.sum(2)
    places = counts.flatten().cumsum(0).view_as(counts) - counts + listed
    return planes, torch.stack([bases << 16 | masks, places], 2).int(), table
