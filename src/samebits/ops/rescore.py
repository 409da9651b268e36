"""Correcting the largest logits of a 4-bit head. Only the engine calls it, so it checks nothing."""

import functools
from typing import Any

import torch

from samebits.cpu import drafts as cpu
from samebits.draft_args import SHORTLIST, RescoreArgs, ShortlistArgs
from samebits.formats import PackedWeight
from samebits.kernels.drafts.rescoring import PLACES, RescoreConfig, rescore_kernel, shortlist_kernel
from samebits.operands import Norm
from samebits.ops import launch
from samebits.ops.checks import describe, restore, strides_of
from samebits.ops.launch import PLANS_KEPT, Launch
from samebits.ops.unpack import unpack


def rescore(
    logits: torch.Tensor,
    hidden: torch.Tensor,
    norm: Norm,
    head: torch.Tensor | PackedWeight,
    scratch: torch.Tensor,
) -> None:
    """Overwrite each row's shortlisted logits with those of `head`, for `hidden` [S, K] under `norm`.

    `scratch` is int32, and starts as zeros, since it must hold tokens even while kernels compile ahead.
    """
    tokens = scratch[: len(logits) * SHORTLIST]
    listing = ShortlistArgs(logits, tokens)
    _plan(describe(listing), None)(listing)
    rows = unpack(head, tokens) if isinstance(head, PackedWeight) else head[tokens]
    scoring = RescoreArgs(logits, tokens, hidden, norm.weight, rows)
    _plan(describe(scoring), norm.eps)(scoring)


@functools.lru_cache(PLANS_KEPT)
def _plan(key: tuple[Any, ...], eps: float | None) -> Any:
    """With no `eps` it is the shortlist's."""
    m: Any = (ShortlistArgs if eps is None else RescoreArgs)(*restore(key))
    (rows, vocabulary), device = m.logits.shape, m.logits.device
    if (target := launch.target_of(device)) is None:
        return cpu.shortlist if eps is None else functools.partial(cpu.rescore, eps=eps)
    pdl = target.overlaps("safe")
    if eps is None:
        grid, config = (rows, SHORTLIST // PLACES.value), RescoreConfig(vocabulary, pdl)
        return Launch(shortlist_kernel, grid, (strides_of(m), config), device, target, warps=8)
    config = RescoreConfig(m.hidden.shape[1], pdl, eps)
    return Launch(rescore_kernel, (rows * SHORTLIST,), (strides_of(m), config), device, target, warps=8)
