"""Drafting and accepting, a sequence at a time. The kernels in `kernels/drafts` give the rules."""

import heapq

import torch

from samebits.draft_args import (
    CANDIDATES,
    HISTORY,
    KEY_FACTOR,
    SUFFIX,
    AcceptArgs,
    BranchArgs,
    LearnArgs,
    MoveArgs,
    ProposeArgs,
)


def _places(pages: torch.Tensor, at: torch.Tensor, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    return pages[at // size], at % size


def _best_match(known: torch.Tensor) -> tuple[int, int]:
    """How many tokens match, and how far back."""
    backwards = torch.cat([known.flip(0), known.new_full([SUFFIX], -1)])
    equal = backwards[1:].unfold(0, SUFFIX, 1)[:HISTORY] == backwards[:SUFFIX]
    matched, back = equal.cumprod(1).sum(1).max(0)
    return int(matched), int(back) + 1


def _children(candidates: list[int], copy: int, matched: int) -> list[tuple[int, int, int]]:
    """Each one's cost, rank and token."""
    guessed = [(24 - 34 // (r + 2) + matched * 3 // 2, r, token) for r, token in enumerate(candidates)]
    if not matched:
        return guessed
    return [*(child for child in guessed if child[2] != copy), (10 // matched, CANDIDATES, copy)]


def propose(a: ProposeArgs) -> None:
    for row, length in enumerate(a.lengths.tolist()):
        at = torch.arange(max(length - HISTORY - SUFFIX, 0), length)
        known = torch.cat([a.history[_places(a.page_table[row], at, a.history.shape[1])], a.last[row, None]])
        matched, period = _best_match(known)
        copies, tokens, masks = known[-period:].tolist(), [int(known[-1])], [1]
        cost, copying = 0, matched > 0
        offered: list[tuple[int, int, int, int]] = []
        for node in range(1, a.tokens.shape[1]):
            depth = masks[-1].bit_count() - 1
            candidates = a.candidates[tokens[-1]].tolist()
            if a.mask is None:
                offered.clear()
            for added, rank, token in _children(
                candidates, copies[depth % period], copying * (matched + depth)
            ):
                heapq.heappush(offered, (cost + added, node - 1, rank, token))
            cost, parent, rank, token = heapq.heappop(offered)
            tokens, masks, copying = [*tokens, token], [*masks, masks[parent] | 1 << node], rank == CANDIDATES
        a.tokens[row] = torch.tensor(tokens)
        if a.mask is not None:
            a.mask[row] = torch.tensor(masks)


def learn(a: LearnArgs) -> None:
    tokens = a.tokens.view(len(a.seq_lens), -1)
    nodes = tokens.shape[1]
    for row, length in enumerate(a.seq_lens.tolist()):
        if length:
            kept = tokens[row] if a.paths is None else tokens[row, a.paths[row][a.paths[row] >= 0]]
            at = length - nodes + torch.arange(len(kept))
            a.history[_places(a.page_table[row], at, a.history.shape[1])] = kept
            if a.logits is not None:
                best = a.logits[row * nodes : (row + 1) * nodes].topk(min(CANDIDATES, len(a.candidates)))
                a.candidates[tokens[row], : best.indices.shape[1]] = best.indices.int()


def _path(a: BranchArgs | AcceptArgs, row: int, node: int) -> list[int]:
    return [i for i in range(node + 1) if a.mask is None or int(a.mask[row, node]) >> i & 1]


def branch(a: BranchArgs) -> None:
    lengths, keys = (x.unflatten(0, a.tokens.shape) for x in (a.lengths, a.keys))
    for row, tokens in enumerate(a.tokens):
        for node in range(len(tokens)):
            path = _path(a, row, node)
            lengths[row, node] += len(path)
            for token in tokens[path].tolist():
                keys[row, node].mul_(KEY_FACTOR).add_(token)


def accept(a: AcceptArgs) -> None:
    a.outcomes[:] = torch.tensor([-1, 0, -1])
    for row, (tokens, picks) in enumerate(zip(a.tokens, a.picks.unflatten(0, a.tokens.shape), strict=True)):
        right = [[0]]
        for node in range(1, len(tokens)):
            path = _path(a, row, node)
            if path[:-1] in right and tokens[node] == picks[path[-2], 0]:
                right.append(path)
        path = max(reversed(right), key=len)
        a.outcomes[row, : len(path)] = torch.cat([picks[path], picks.new_tensor(path)[:, None]], 1)
        a.last[row], a.keys[row] = picks[path[-1], 0], a.node_keys[row * len(tokens) + path[-1]]
        a.lengths[row] += len(path) * bool(a.lengths[row])


def move(a: MoveArgs) -> None:
    by_place = a.cache.permute(1, 3, 0, 2, 4)
    for pages, length, path in zip(a.page_table, a.seq_lens.tolist(), a.paths, strict=True):
        if length:
            old = length - len(path) + path[path >= 0]
            new = old[0] + torch.arange(len(old))
            by_place[_places(pages, new, by_place.shape[1])] = by_place[
                _places(pages, old, by_place.shape[1])
            ]
