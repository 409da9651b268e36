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

    @classmethod
    def blank(cls, sequences: int, nodes: int, tree: bool, device: torch.device) -> "Drafts":
        """Valid even if nothing fills them, as nothing does while kernels compile ahead."""
        tokens = torch.zeros(sequences, nodes, dtype=torch.int32, device=device)
        return cls(tokens, tokens + 1 if tree else None)


class Memory(NamedTuple):
    """What a lookup drafts from."""

    history: torch.Tensor
    candidates: torch.Tensor


def propose(
    memory: Memory, page_table: torch.Tensor, last: torch.Tensor, lengths: torch.Tensor, out: Drafts
) -> Drafts:
    """The likeliest chain or tree from each sequence's `last` token, which follows `lengths` others."""
    drafts = Drafts(*(x if x is None else x[: len(last)] for x in out))  # type: ignore[arg-type]
    _run(ProposeArgs(*memory, page_table, last, lengths, *drafts), drafts.tokens.shape[1])
    return drafts


def learn(
    memory: Memory,
    page_table: torch.Tensor,
    seq_lens: torch.Tensor,
    tokens: torch.Tensor,
    paths: torch.Tensor | None,
    logits: torch.Tensor | None,
) -> None:
    """Add each path's tokens to the history, and take the candidates of all tokens [T] from logits [T, V]."""
    _run(LearnArgs(*memory, page_table, seq_lens, tokens, paths, logits), len(tokens) // len(seq_lens))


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


def _lookup(m: ProposeArgs | LearnArgs, pdl: bool) -> LookupConfig:
    return LookupConfig(m.history.shape[1], m.candidates.shape[0], pdl)


def _propose(m: ProposeArgs, pdl: bool) -> _Kernel:
    return _Kernel(propose_kernel, m.last.shape, _lookup(m, pdl), 4)


def _learn(m: LearnArgs, pdl: bool) -> _Kernel:
    return _Kernel(learn_kernel, m.tokens.shape, _lookup(m, pdl), 1 if m.logits is None else 16)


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
_BACK_ENDS: dict[type, tuple[Callable[[Any], None], Callable[[Any, bool], _Kernel]]] = {
    ProposeArgs: (cpu.propose, _propose),
    LearnArgs: (cpu.learn, _learn),
    BranchArgs: (cpu.branch, _branch),
    AcceptArgs: (cpu.accept, _accept),
    MoveArgs: (cpu.move, _move),
}


def _run(args: Any, nodes: int) -> None:
    kind: Any = type(args)
    _plan(kind, describe(args), nodes)(args)


@functools.lru_cache(PLANS_KEPT)
def _plan(kind: Any, key: tuple[Any, ...], nodes: int) -> Callable[[Any], None]:
    m, (on_cpu, plan_kernel) = kind(*restore(key)), _BACK_ENDS[kind]
    device = m[0].device
    if (target := launch.target_of(device)) is None:
        return on_cpu
    function, grid, config, warps = plan_kernel(m, target.overlaps("safe"))
    return Launch(function, grid, (strides_of(m), nodes, config), device, target, warps=warps)
