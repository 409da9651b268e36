"""The ops that apply penalties: see `penalty_args`. Only the engine calls them, so they check nothing."""

import functools
from collections.abc import Callable
from typing import Any

from samebits.cpu import penalties as cpu_penalties
from samebits.kernels.sample.penalties import BLOCK, PenaltyConfig, count_kernel, process_kernel
from samebits.ops import launch
from samebits.ops.checks import describe, restore, strides_of
from samebits.ops.launch import PLANS_KEPT, Launch, cdiv
from samebits.penalty_args import CountArgs, ProcessArgs


def process(args: ProcessArgs) -> None:
    """Write to `out` the logits that decide each row's pick.

    The bias is added first. The repetition, frequency and presence penalties follow, and then the bans.
    """
    _plan(ProcessArgs, describe(args))(args)


def count(args: CountArgs) -> None:
    """Add each sequence's new tokens to the counts in its slot."""
    _plan(CountArgs, describe(args))(args)


@functools.lru_cache(PLANS_KEPT)
def _plan(kind: Any, key: tuple[Any, ...]) -> Callable[[Any], None]:
    m = kind(*restore(key))
    device, vocabulary, rows = m.words.device, m.words.shape[1], m.slot.shape[0]
    if (target := launch.target_of(device)) is None:
        return cpu_penalties.process if kind is ProcessArgs else cpu_penalties.count
    nodes = 1 if m.tokens is None else m.tokens.shape[1]
    constants = (strides_of(m), nodes, PenaltyConfig(vocabulary, target.overlaps("safe")))
    if kind is ProcessArgs:
        return Launch(process_kernel, (rows, cdiv(vocabulary, BLOCK.value)), constants, device, target)
    return Launch(count_kernel, (rows,), constants, device, target, warps=1)
