"""Drafting and accepting, a sequence at a time. The kernels in `kernels/drafts` give the rules."""

import torch

from samebits.cpu.norm import rms_norm
from samebits.cpu.sample import pick
from samebits.draft_args import (
    HISTORY,
    KEY_FACTOR,
    MAX_NODES,
    SHORTLIST,
    SUFFIX,
    AcceptArgs,
    AdvanceArgs,
    BranchArgs,
    LearnArgs,
    MoveArgs,
    ProposeArgs,
    RescoreArgs,
    ShortlistArgs,
)


def _places(pages: torch.Tensor, at: torch.Tensor, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    return pages[at // size], at % size


def _best_match(known: torch.Tensor) -> tuple[int, int]:
    """How many tokens match, and how far back."""
    backwards = torch.cat([known.flip(0), known.new_full([SUFFIX], -1)])
    equal = backwards[1:].unfold(0, SUFFIX, 1)[:HISTORY] == backwards[:SUFFIX]
    matched, back = equal.cumprod(1).sum(1).max(0)
    return int(matched), int(back) + 1


def propose(a: ProposeArgs, vocabulary: int) -> None:
    nodes = torch.arange(a.tokens.shape[1])
    for row, length in enumerate(a.lengths.tolist()):
        at = torch.arange(max(length - HISTORY - SUFFIX, 0), length)
        known = torch.cat([a.history[_places(a.page_table[row], at, a.history.shape[1])], a.last[row, None]])
        matched, period = _best_match(known)
        a.tokens[row] = known[-period:][(nodes - 1) % period] if matched else (known[-1] + nodes) % vocabulary


def learn(a: LearnArgs) -> None:
    tokens = a.tokens.view(len(a.seq_lens), -1)
    nodes = tokens.shape[1]
    for row, length in enumerate(a.seq_lens.tolist()):
        if length:
            kept = tokens[row] if a.paths is None else tokens[row, a.paths[row][a.paths[row] >= 0]]
            at = length - nodes + torch.arange(len(kept))
            a.history[_places(a.page_table[row], at, a.history.shape[1])] = kept


def shortlist(a: ShortlistArgs) -> None:
    padded = torch.nn.functional.pad(a.logits, (0, -a.logits.shape[1] % SHORTLIST), value=-torch.inf)
    tokens = padded.unflatten(1, (-1, SHORTLIST)).argmax(1) * SHORTLIST + torch.arange(SHORTLIST)
    a.tokens.copy_(tokens.masked_fill_(tokens >= a.logits.shape[1], 0).flatten())


def rescore(a: RescoreArgs, eps: float) -> None:
    x = rms_norm(a.hidden, a.norm_weight, eps).float()
    found = (a.head_rows.unflatten(0, (-1, SHORTLIST)).float() * x[:, None]).sum(2)
    a.logits.scatter_(1, a.tokens.view_as(found).long(), found)


def advance(a: AdvanceArgs) -> None:
    others = a.logits.scatter(1, a.tokens.long()[:, None], -torch.inf)
    noise = {"seed": a.keys, "sample_index": a.sample_index, "position": a.lengths}
    runners_up = pick(others, temperature=a.temperature, **noise)
    for row, level in enumerate((a.lengths - a.starts - 1).tolist()):
        if 0 <= level < MAX_NODES:
            a.picks[row, level], a.runners_up[row, level] = a.tokens[row], runners_up[row]
            a.keys[row].mul_(KEY_FACTOR).add_(a.tokens[row])
            a.lengths[row] += 1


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
