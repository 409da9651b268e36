"""Picking one draft for each sequence. Only the engine calls it, so it checks nothing."""

import functools
from typing import Any

import torch

from samebits.cpu import drafts as cpu
from samebits.draft_args import AdvanceArgs
from samebits.kernels.drafts.pick import advance_kernel
from samebits.kernels.sample.kernel import SampleArgs
from samebits.ops import launch
from samebits.ops.checks import describe, restore, strides_of
from samebits.ops.launch import PLANS_KEPT, Launch
from samebits.ops.sample import sample_config, sample_with_scratch

# The picks' settings and the sequences' state are written by the kernels just ahead.
_PDL = "safe"


def pick_draft(
    logits: torch.Tensor,
    args: SampleArgs,
    starts: torch.Tensor,
    picks: torch.Tensor,
    runners_up: torch.Tensor,
) -> None:
    """Sample from logits [S, V] as `args` say, and advance past the picks: see `AdvanceArgs`."""
    blocks = sample_with_scratch(args._replace(logits=logits), _PDL)
    state = (args.tokens, args.position, args.seed, starts)
    advance = AdvanceArgs(logits, blocks, args.temperature, args.sample_index, *state, picks, runners_up)
    _plan(describe(advance))(advance)


@functools.lru_cache(PLANS_KEPT)
def _plan(key: tuple[Any, ...]) -> Any:
    m = AdvanceArgs(*restore(key))
    (rows, vocabulary), device = m.logits.shape, m.logits.device
    if (target := launch.target_of(device)) is None:
        return cpu.advance
    return Launch(
        advance_kernel, (rows,), (strides_of(m), sample_config(vocabulary, target, _PDL)), device, target
    )
