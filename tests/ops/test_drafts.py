"""Proposing, picking, accepting and learning drafts, and closing up the keys of a path."""

import random
from itertools import product

import pytest
import torch

import samebits as sb
from samebits.cpu import drafts as cpu
from samebits.draft_args import HISTORY, OUTCOME_WORDS, SHORTLIST, ProposeArgs
from samebits.engine.draft_policy import DraftShape
from samebits.engine.drafters.chain import Chain
from samebits.engine.request import Request
from samebits.engine.rows import Rows, noise_key
from samebits.formats import dequantize, join
from samebits.ops import drafts
from samebits.ops.rescore import rescore
from samebits.ops.round_int4 import round_int4
from tests.oracle.norm import rms_norm
from tests.support.caches import ints

PAGE, VOCABULARY = 32, 64


def remembered(sequences, device):
    """Shuffled pages that hold all but the last token of each."""
    width = max(map(len, sequences)) // PAGE + 2
    table = torch.randperm(len(sequences) * width).view(-1, width)
    history = torch.zeros(table.numel(), PAGE, dtype=torch.int64)
    for pages, tokens in zip(table, sequences, strict=True):
        at = torch.arange(len(tokens) - 1)
        history[pages[at // PAGE], at % PAGE] = torch.tensor(tokens[:-1], dtype=torch.int64)
    last, lengths = zip(*((tokens[-1], len(tokens) - 1) for tokens in sequences), strict=True)
    return history.int().to(device), table.int().to(device), ints(last, device), ints(lengths, device)


def proposed(sequences, nodes, device):
    out = ints([[-1] * nodes] * len(sequences), device)
    drafts.propose(*remembered(sequences, device), out, VOCABULARY)
    return out.tolist()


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
        ([10, 40, 10], [40, 10, 40]),  # a match of one token
        ([62], [63, 0, 1]),
        ([1, 2, 40, *[0] * (HISTORY - 3), 1, 2], [40, 0, 0]),
        ([1, 2, 40, *[0] * (HISTORY - 2), 1, 2], [3, 4, 5]),  # too long ago
    ],
)
def test_a_chain_copies_the_best_match(device, tokens, want):
    assert proposed([tokens], 4, device) == [[tokens[-1], *want]]


@pytest.mark.parametrize("nodes", [2, 16])
def test_random_histories_against_the_reference(device, nodes):
    rng = random.Random(nodes)
    sequences = [rng.choices(range(kinds), k=n) for kinds, n in ((2, 70), (9, 33), (60, 1100), (3, 2))]
    want = torch.zeros(4, nodes, dtype=torch.int32)
    cpu.propose(ProposeArgs(*remembered(sequences, "cpu"), want), VOCABULARY)
    assert proposed(sequences, nodes, device) == want.tolist()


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


def test_learn_stores_the_tokens_on_the_path(device):
    history = ints([[-1] * PAGE] * 3, device)
    table, tokens = ints([[2, 0], [1, 1]], device), ints([10, 11, 12, 13, 20, 21, 22, 23], device)
    drafts.learn(history, table, ints([34, 0], device), tokens, ints([[0, 1, 3, -1], [0, 1, 2, 3]], device))
    drafts.learn(history, table, ints([34, 0], device), tokens[4:6], None)
    assert history.tolist() == [[13, 20] + [-1] * 30, [-1] * 32, [-1] * 30 + [10, 11]]


@pytest.mark.parametrize("vocabulary", [100, 320])
def test_a_chain_picks_as_decoding_would_and_notes_each_runner_up(device, vocabulary):
    styles = [{}, {"temperature": 1.0}, {"temperature": 0.7, "top_k": 5}]
    requests = [Request([1, 2, 3], sb.SamplingParams(**style), 9, seed=7, index=1) for style in styles]
    rows, plain = (Rows.of(requests, [3, 3, 3, 0], 4, device) for _ in range(2))
    chain, picks, runners_up = Chain(device), [], []
    chain.begin(rows)
    for logits in torch.randn(3, 4, vocabulary, device=device):
        chain.extend(rows, logits)
        plain.lengthen()
        unfiltered = Rows(plain.words.clone())
        unfiltered.field("top_k").zero_()
        plain.sample(logits)
        picks.append(plain.field("token").clone())
        unfiltered.sample(logits.scatter(1, picks[-1].long()[:, None], -torch.inf))
        runners_up.append(unfiltered.field("token"))
    out = ints([[-1] * 7] * 4, device)
    chain.collect(rows, DraftShape(6, True), out)
    assert out[:3].tolist() == torch.stack([rows.field("token"), *picks, *runners_up], 1)[:3].tolist()
    assert out[3].tolist() == [0] * 7


@pytest.mark.parametrize(("vocabulary", "packed"), [(100, False), (320, True), (140000, False)])
def test_rescoring_corrects_the_best_logit_of_each_remainder(device, vocabulary, packed):
    head, hidden = (torch.randn(rows, 48).bfloat16().to(device) for rows in (vocabulary, 2))
    norm, rough = sb.Norm(torch.rand(48, device=device) + 1, 1e-5), torch.randn(2, vocabulary) + 1000
    logits, scratch = rough.to(device, copy=True), ints([0] * 3 * SHORTLIST, device)
    rescore(logits, hidden, norm, sb.pack(head) if packed else head, scratch)
    want, exact = rough.double(), rms_norm(hidden.cpu(), norm.weight.cpu(), 1e-5) @ head.cpu().double().T
    for row, place in product(range(2), range(min(SHORTLIST, vocabulary))):
        token = place + SHORTLIST * rough[row, place::SHORTLIST].argmax()
        want[row, token] = exact[row, token]
    assert (logits.cpu() - want).abs().max() < 0.1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(40, 384), (2, 16, 200)])
def test_a_draft_copy_is_rounded_as_well_as_int4_weights_are(device, dtype, shape):
    weight = torch.randn(shape).to(device, dtype) / 30
    weight[..., 3, :] = 0

    def error(rounded):
        matrices = [rounded.parts().expert(i) for i in range(2)] if len(shape) == 3 else [rounded.parts()]
        values = torch.stack([dequantize(join(parts)) for parts in matrices]).view(shape)
        assert not values[..., 3, :].any()
        return float((values - weight).square().mean())

    assert error(round_int4(weight)) == pytest.approx(error(sb.Int4Weight.quantize(weight)), rel=0.02)


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 80), (torch.int8, 16), (torch.float32, 1)])
def test_move_closes_up_the_keys_of_a_path(device, dtype, width):
    cache = torch.randint(-99, 99, (3, 3, 2, PAGE, width)).to(device, dtype)
    want, table = cache.clone(), ints([[2, 0], [1, 1]], device)
    for (page, new), (source, old) in {(2, 30): (2, 31), (2, 31): (0, 1), (0, 0): (0, 2)}.items():
        want[:, page, :, new] = cache[:, source, :, old]
    drafts.move(cache, table, ints([35, 0], device), ints([[0, 2, 4, 5, -1, -1]] * 2, device))
    assert torch.equal(cache, want)
