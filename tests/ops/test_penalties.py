"""The logits that penalties, biases and `min_tokens` leave, and the counts behind them."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

import samebits as sb
from samebits.grammar import Masks
from samebits.logit_bias import MAX_BIAS_VALUES
from samebits.ops.drafts import Drafts
from samebits.penalty_args import MAX_COUNT
from tests.oracle.penalties import processed
from tests.support.caches import ints
from tests.support.penalties import loaded, request_of, rows_of

VOCABULARY = 1100
LAST = VOCABULARY - 1
ALL = sb.SamplingParams(
    presence_penalty=0.7,
    frequency_penalty=-0.3,
    repetition_penalty=1.3,
    logit_bias={0: -100, 3: 2.5, 7: -4, LAST: 2.5},
    min_tokens=7,
    stop_token_ids=[3, 9],
)
PROMPT, OUTPUT = [1, 2, 3, 2, 1030], [2, 7, LAST, 7, 7]


def logits_after(request, logits, device):
    return loaded([request], VOCABULARY, device).process(rows_of([request], device), logits)[0]


@pytest.mark.parametrize(
    "params",
    [
        ALL,
        replace(ALL, min_tokens=len(OUTPUT)),
        sb.SamplingParams(presence_penalty=-2),
        sb.SamplingParams(frequency_penalty=2),
        sb.SamplingParams(repetition_penalty=0.5),
        sb.SamplingParams(min_tokens=len(OUTPUT) + 1, stop_token_ids=[0, LAST]),
        sb.SamplingParams(logit_bias={t: t % MAX_BIAS_VALUES / 11 for t in range(VOCABULARY)}),
    ],
)
def test_against_float64(params, device):
    logits = 3 * torch.randn(1, VOCABULARY, device=device)
    want = processed(logits[0], params, PROMPT, OUTPUT, params.stop_token_ids)
    assert not torch.equal(want, logits[0].double().cpu())
    got = logits_after(request_of(params, PROMPT, OUTPUT), logits, device)
    torch.testing.assert_close(got.double().cpu(), want, rtol=3e-7, atol=1e-6)


def test_a_row_has_the_same_bits_among_others_and_a_neutral_one_is_copied(device):
    requests = [
        request_of(sb.SamplingParams(frequency_penalty=1), [5], [6, 6], slot=3),
        request_of(sb.SamplingParams(), PROMPT, OUTPUT, slot=0),
        request_of(ALL, PROMPT, OUTPUT, slot=2),
    ]
    logits = torch.randn(3, VOCABULARY, device=device)
    got = loaded(requests, VOCABULARY, device).process(rows_of(requests, device), logits)
    assert torch.equal(got[1], logits[1])
    for row in (0, 2):
        assert torch.equal(got[row], logits_after(requests[row], logits[row : row + 1], device))


@pytest.mark.parametrize(("nodes", "tree"), [(4, False), (32, True)])
def test_each_node_has_the_bits_of_plain_decoding_along_its_path(nodes, tree, device):
    rng, paths = random.Random(0), [[0]]
    for node in range(1, nodes):
        paths.append([*(rng.choice(paths) if tree else paths[-1]), node])
    requests = [request_of(ALL, PROMPT, OUTPUT, slot=1), request_of(ALL, [4], [9], slot=0)]
    tokens = [[r.tokens[-1], *rng.choices([1, 7, 8, LAST], k=nodes - 1)] for r in requests]
    masks = torch.tensor([[sum(1 << node for node in path) for path in paths]] * 2).int().to(device)
    drafted = Drafts(ints(tokens, device), masks if tree else None)
    logits = torch.randn(2 * nodes, VOCABULARY, device=device)
    node_rows = rows_of(requests, device, behind=1).branched(drafted)
    got = loaded(requests, VOCABULARY, device).process(node_rows, logits, drafted)
    for row in range(2 * nodes):
        request, path = requests[row // nodes], paths[row % nodes]
        output = request.tokens + [tokens[row // nodes][node] for node in path[1:]]
        want = logits_after(request_of(ALL, request.prompt, output), logits[row : row + 1], device)
        assert torch.equal(got[row], want), row
    assert 0 < got[:, 9].isinf().sum() < len(got)


@pytest.mark.parametrize("earlier", [0, MAX_COUNT - 4])
def test_committed_tokens_count_as_if_the_slot_were_loaded_again(earlier, device):
    """The second request is neutral, so its tokens must not reach the slot that it names."""
    params, output, new = replace(ALL, min_tokens=0), OUTPUT + [7] * earlier, [7, 0, 7, LAST, 7]
    requests = [request_of(params, PROMPT, output), request_of(sb.SamplingParams(), [1])]
    slots, rows = loaded(requests, VOCABULARY, device), rows_of(requests, device)
    slots.commit(rows, ints([[*new, -1, -1], [8] * 7], device)[..., None])
    logits = torch.randn(2, VOCABULARY, device=device)
    want = logits_after(request_of(params, PROMPT, output + new), logits[:1], device)
    assert torch.equal(slots.process(rows, logits)[0], want)


def test_a_grammars_mask_bars_tokens_after_the_penalties_and_only_in_its_rows(device):
    requests = [request_of(p, PROMPT, OUTPUT, slot=i) for i, p in enumerate([ALL, ALL, sb.SamplingParams()])]
    slots, rows = loaded(requests, VOCABULARY, device), rows_of(requests, device)
    logits, allowed = torch.randn(3, VOCABULARY, device=device), torch.rand(2, 35 * 32) < 0.5
    words = np.packbits(allowed.numpy(), 1, bitorder="little").view(np.int32)
    free = slots.process(rows, logits).clone()
    slots.masks.load({2: Masks([0], words[:1]), 0: Masks([0], words[1:])})
    want = free.clone()
    want[[2, 0]] = free[[2, 0]].masked_fill(~allowed[:, :VOCABULARY].to(device), -torch.inf)
    assert torch.equal(slots.process(rows, logits, masked=True), want)
    slots.masks.load({})
    assert torch.equal(slots.process(rows, logits, masked=True), free)
