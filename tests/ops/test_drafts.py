"""Proposing, accepting and learning drafts, and closing up the keys of a path."""

import random

import pytest
import torch

from samebits.cpu import drafts as cpu
from samebits.draft_args import CANDIDATES, HISTORY, OUTCOME_WORDS, ProposeArgs
from samebits.engine.rows import noise_key
from samebits.ops import drafts
from tests.support.caches import ints

PAGE, VOCABULARY = 32, 64


def remembered(sequences, device):
    """Shuffled pages that hold all but the last token of each. Token t's candidates are t + 1, t + 2, ..."""
    width = max(map(len, sequences)) // PAGE + 2
    table = torch.randperm(len(sequences) * width).view(-1, width)
    history = torch.zeros(table.numel(), PAGE, dtype=torch.int64)
    for pages, tokens in zip(table, sequences, strict=True):
        at = torch.arange(len(tokens) - 1)
        history[pages[at // PAGE], at % PAGE] = torch.tensor(tokens[:-1], dtype=torch.int64)
    candidates = (torch.arange(VOCABULARY)[:, None] + 1 + torch.arange(CANDIDATES)) % VOCABULARY
    memory = drafts.Memory(history.int().to(device), candidates.int().to(device))
    last, lengths = zip(*((tokens[-1], len(tokens) - 1) for tokens in sequences), strict=True)
    return memory, table.int().to(device), ints(last, device), ints(lengths, device)


def proposed(sequences, nodes, tree, device):
    return drafts.propose(*remembered(sequences, device), drafts.Drafts.blank(4, nodes, tree, device))


def masks_of(parents):
    masks = [1]
    for node, parent in enumerate(parents, 1):
        masks.append(masks[parent] | 1 << node)
    return torch.tensor([masks]).int()


@pytest.mark.parametrize(
    ("tokens", "want"),
    [
        ([1, 2, 13, 4, 25, 6, 9, 2, 7, 1, 2], [13, 4, 25]),  # the longest match
        ([1, 2, 3, 4, 1, 2, 16, 7, 28, 9, 1, 2], [16, 7, 28]),  # the latest of equals
        ([9, 1, 5, 1, 5, 1], [5, 1, 5]),  # a loop
        ([*range(60, 20, -1), 0, 31, 30], [29, 28, 27]),  # across pages
        ([1, 2, 10], [11, 12, 13]),  # no match
        ([10, 40, 10], [11, 12, 13]),  # a match of one token, which is worth less than a candidate
        ([10], [11, 12, 13]),
        ([1, 2, 40, *[0] * (HISTORY - 3), 1, 2], [40, 0, 0]),
        ([1, 2, 40, *[0] * (HISTORY - 2), 1, 2], [3, 4, 5]),  # too long ago
    ],
)
def test_a_chain_copies_the_best_match_or_else_follows_the_candidates(device, tokens, want):
    drafted = proposed([tokens], 4, False, device)
    assert drafted.tokens.tolist() == [[tokens[-1], *want]]
    assert drafted.mask is None


def test_a_tree_is_a_long_copy_or_else_bushy(device):
    copied = [*range(60, 20, -1), *range(60, 50, -1)]
    drafted = proposed([copied, [10]], 6, True, device)
    assert drafted.tokens.tolist() == [[51, 50, 49, 48, 47, 46], [10, 11, 12, 12, 13, 14]]
    assert drafted.mask.tolist() == [*masks_of(range(5)).tolist(), *masks_of([0, 0, 1, 0, 0]).tolist()]


@pytest.mark.parametrize(("nodes", "tree"), [(2, False), (16, False), (16, True), (32, True)])
def test_random_histories_against_the_reference(device, nodes, tree):
    rng = random.Random(nodes)
    sequences = [rng.choices(range(kinds), k=n) for kinds, n in ((2, 70), (9, 33), (60, 1100), (3, 2))]
    memory, *state = remembered(sequences, device)
    got = drafts.propose(memory, *state, drafts.Drafts.blank(4, nodes, tree, device))
    want = [None if x is None else torch.zeros_like(x, device="cpu") for x in got]
    cpu.propose(ProposeArgs(*(x.cpu() for x in (*memory, *state)), *want))
    assert [x.tolist() for x in got if x is not None] == [x.tolist() for x in want if x is not None]


@pytest.mark.parametrize(
    ("parents", "tokens", "picks", "path"),
    [
        (None, [9, 1, 2, 3], [1, 2, 7, 8], [0, 1, 2]),
        (None, [9, 1, 2, 3], [5, 2, 3, 8], [0]),  # right drafts after a wrong one
        (None, [0] * 32, [0] * 32, [*range(32)]),
        ([0, 0, 1, 2, 2], [9, 1, 2, 4, 3, 4], [2, 4, 4, 0, 0, 6], [0, 2, 5]),
        ([0, 0, 1], [9, 1, 1, 5], [1, 5, 5, 6], [0, 1, 3]),  # twins
        ([0] * 31, [*range(32)], [31] * 32, [0, 31]),
    ],
)
def test_accept_keeps_the_path_that_the_picks_confirm(device, parents, tokens, picks, path):
    """The second sequence is padding."""
    nodes, mask = len(tokens), parents and masks_of(parents).repeat(2, 1).to(device)
    drafted = drafts.Drafts(ints([tokens] * 2, device), mask)
    picked = ints([[token, 100 + node, -7] for node, token in enumerate(picks)] * 2, device)[:, :2]
    state, outcomes = ints([[9, 40], [0, 0]], device), ints([[[5] * OUTCOME_WORDS] * nodes] * 2, device)
    node_keys, keys = torch.arange(2 * nodes, device=device) << 40, torch.zeros(2, device=device).long()
    drafts.accept(drafted, picked, node_keys, state[:, 0], state[:, 1], keys, outcomes)
    assert keys[0] == path[-1] << 40
    kept = [[picks[node], 100 + node, node] for node in path]
    assert outcomes[0].tolist() == kept + [[-1, 0, -1]] * (nodes - len(path))
    assert state[0].tolist() == [picks[path[-1]], 40 + len(path)] and state[1, 1] == 0


@pytest.mark.parametrize("parents", [None, [0, 0, 2, 1, 3], [*range(30), 0]])
def test_branch_advances_each_node_along_its_path(device, parents):
    nodes = len(parents) + 1 if parents else 32
    masks = masks_of(parents or range(nodes - 1)).repeat(2, 1)
    tokens, seeds = torch.randint(1 << 20, (2, nodes), dtype=torch.int32), [-(2**63), 12345]
    lengths, keys = (torch.tensor(x, device=device).repeat_interleave(nodes) for x in ([40, 7], seeds))
    lengths = lengths.int()
    drafts.branch(drafts.Drafts(tokens.to(device), parents and masks.to(device)), lengths, keys)
    paths = [
        [t for i, t in enumerate(row) if mask >> i & 1]
        for row in tokens.tolist()
        for mask in masks[0].tolist()
    ]
    assert lengths.tolist() == [[40, 7][i // nodes] + len(path) for i, path in enumerate(paths)]
    assert keys.tolist() == [noise_key(seeds[i // nodes], path) for i, path in enumerate(paths)]


@pytest.mark.parametrize("vocabulary", [64, 20000])
def test_learn_stores_the_path_and_each_tokens_best_successors(device, vocabulary):
    memory = drafts.Memory(ints([[-1] * PAGE] * 3, device), ints([[0] * CANDIDATES] * vocabulary, device))
    best = torch.stack([torch.randperm(min(vocabulary, 2000))[:CANDIDATES] for _ in range(8)])
    best[:, 2] += vocabulary > 64 and 8192
    logits = torch.rand(8, vocabulary).scatter_(1, best, torch.arange(9.0, 2, -1).expand(8, -1)) - 5
    table, tokens = ints([[2, 0], [1, 1]], device), ints([10, 11, 12, 13, 20, 21, 22, 23], device)
    paths = ints([[0, 1, 3, -1], [0, 1, 2, 3]], device)
    drafts.learn(memory, table, ints([34, 0], device), tokens, paths, logits.to(device))
    drafts.learn(memory, table, ints([34, 0], device), tokens[4:6], None, None)
    want = [[13, 20] + [-1] * 30, [-1] * 32, [-1] * 30 + [10, 11]]
    assert memory.history.tolist() == want
    assert memory.candidates[10:14].tolist() == best[:4].tolist() and not memory.candidates[14:].any()


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 80), (torch.int8, 16), (torch.float32, 1)])
def test_move_closes_up_the_keys_of_a_path(device, dtype, width):
    cache = torch.randint(-99, 99, (3, 3, 2, PAGE, width)).to(device, dtype)
    want, table = cache.clone(), ints([[2, 0], [1, 1]], device)
    for (page, new), (source, old) in {(2, 30): (2, 31), (2, 31): (0, 1), (0, 0): (0, 2)}.items():
        want[:, page, :, new] = cache[:, source, :, old]
    drafts.move(cache, table, ints([35, 0], device), ints([[0, 2, 4, 5, -1, -1]] * 2, device))
    assert torch.equal(cache, want)
