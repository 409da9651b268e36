"""The ops of a step with drafts: see `draft_args`. Only the engine calls them, so they check nothing."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from samebits.cpu import drafts as cpu
from samebits.draft_args import AcceptArgs, BranchArgs, LearnArgs, MoveArgs, ProposeArgs
from samebits.kernels.drafts.lookup import LookupConfig, learn_kernel, propose_kernel
from samebits.kernels.drafts.paths import PathsConfig, accept_kernel, branch_kernel, move_kernel
from samebits.ops import launch
from samebits.ops.checks import describe, restore, strides_of
from samebits.ops.launch import PLANS_KEPT, Launch


class Drafts(NamedTuple):
    """int32 [S, nodes] each."""

    tokens: torch.Tensor
    mask: torch.Tensor | None = None  # of each node and its ancestors, unless the nodes are a chain


def propose(
    history: torch.Tensor,
    page_table: torch.Tensor,
    last: torch.Tensor,
    lengths: torch.Tensor,
    out: torch.Tensor,
    vocabulary: int,
) -> None:
    """Fill `out` [S, nodes] with a chain from each `last` token, which follows `lengths` others."""
    _run(ProposeArgs(history, page_table, last, lengths, out), out.shape[1], vocabulary)


def learn(
    history: torch.Tensor,
    page_table: torch.Tensor,
    seq_lens: torch.Tensor,
    tokens: torch.Tensor,
    paths: torch.Tensor | None,
) -> None:
    """Add the tokens on each sequence's path to its history."""
    _run(LearnArgs(history, page_table, seq_lens, tokens, paths), len(tokens) // len(seq_lens))


def branch(drafts: Drafts, lengths: torch.Tensor, keys: torch.Tensor) -> None:
    """Advance each node's copy of its sequence's length and noise key by the tokens on its path."""
    _run(BranchArgs(*drafts, lengths, keys), drafts.tokens.shape[1])


def accept(
    drafts: Drafts,
    picks: torch.Tensor,
    node_keys: torch.Tensor,
    last: torch.Tensor,
    lengths: torch.Tensor,
    keys: torch.Tensor,
    outcomes: torch.Tensor,
) -> None:
    """Advance each sequence along its longest path on which every draft is what its parent picked."""
    _run(AcceptArgs(*drafts, picks, node_keys, last, lengths, keys, outcomes), drafts.tokens.shape[1])


def move(cache: torch.Tensor, page_table: torch.Tensor, seq_lens: torch.Tensor, paths: torch.Tensor) -> None:
    """In a cache [planes, pages, heads, page size, D] whose sequences end in trees, close up their paths."""
    _run(MoveArgs(cache.view(torch.int32), page_table, seq_lens, paths), paths.shape[1])


class _Kernel(NamedTuple):
    function: Any
    grid: tuple[int, ...]
    config: Any
    warps: int


def _propose(m: ProposeArgs, pdl: bool, vocabulary: int) -> _Kernel:
    return _Kernel(propose_kernel, m.last.shape, LookupConfig(m.history.shape[1], pdl, vocabulary), 4)


def _learn(m: LearnArgs, pdl: bool) -> _Kernel:
    return _Kernel(learn_kernel, m.seq_lens.shape, LookupConfig(m.history.shape[1], pdl), 1)


def _branch(m: BranchArgs, pdl: bool) -> _Kernel:
    return _Kernel(branch_kernel, m.tokens.shape[:1], PathsConfig(pdl), 1)


def _accept(m: AcceptArgs, pdl: bool) -> _Kernel:
    return _Kernel(accept_kernel, m.last.shape, PathsConfig(pdl), 1)


def _move(m: MoveArgs, pdl: bool) -> _Kernel:
    planes, _, heads, page_size, words = m.cache.shape
    return _Kernel(
        move_kernel, (planes * heads, *m.seq_lens.shape), PathsConfig(pdl, heads, page_size, words), 4
    )


# By the type of an op's arguments: what runs it on the CPU, and what plans it for a GPU.
_BACK_ENDS: dict[type, tuple[Callable[..., None], Callable[..., _Kernel]]] = {
    ProposeArgs: (cpu.propose, _propose),
    LearnArgs: (cpu.learn, _learn),
    BranchArgs: (cpu.branch, _branch),
    AcceptArgs: (cpu.accept, _accept),
    MoveArgs: (cpu.move, _move),
}


def _run(args: Any, nodes: int, *sizes: int) -> None:
    kind: Any = type(args)
    _plan(kind, describe(args), nodes, *sizes)(args)


@functools.lru_cache(PLANS_KEPT)
def _plan(kind: Any, key: tuple[Any, ...], nodes: int, *sizes: int) -> Callable[[Any], None]:
    m, (on_cpu, plan_kernel) = kind(*restore(key)), _BACK_ENDS[kind]
    device = m[0].device
    if (target := launch.target_of(device)) is None:
        return lambda args: on_cpu(args, *sizes)
    function, grid, config, warps = plan_kernel(m, target.overlaps("safe"), *sizes)
    return Launch(function, grid, (strides_of(m), nodes, config), device, target, warps=warps)
