"""A wrong draft whose keys or values are not finite costs time, and changes no result."""

import pytest
import torch

import samebits as sb
from samebits.checkpoint import load
from samebits.engine.draft_policy import DraftShape
from samebits.engine.drafters.lookup import Lookup
from samebits.models.decoder import Decoder
from tests.support.engines import always, assert_idle

POISON, PROMPTS = 300, [[5, 6, 7] * 10, [8]]
PARAMS = sb.SamplingParams(max_tokens=6, temperature=1.0, seed=0, logit_bias={POISON: -100}, top_logprobs=1)


@pytest.fixture
def engines(folder, device, on_kernels, monkeypatch):
    """A plain LLM, and one whose last draft is always a token with an embedding that is not finite."""
    draft, forward = Lookup.draft, Decoder.forward

    def poisoned(self, rows, form, out, warmup):
        draft(self, rows, form, out, warmup)
        out[:, -1].fill_(POISON)

    def spreading(self, tokens, batch, *rest):
        """The kernels multiply a hidden key's value by zero, where the CPU never reads it."""
        hidden = forward(self, tokens, batch, *rest)
        if batch.max_q_len == 4:
            chains = hidden.unflatten(0, (-1, 4))
            chains[chains.isnan().flatten(1).any(1)] = torch.nan
        return hidden

    monkeypatch.setattr(Lookup, "draft", poisoned)
    if not on_kernels:
        monkeypatch.setattr(Decoder, "forward", spreading)
    model = load(folder, device)
    model.weights.embedding[POISON] = torch.inf
    plain, llm = (sb.LLM(model, speculate=speculate, max_batch=32) for speculate in (False, "lookup"))
    return plain, always(llm, DraftShape(3), 2)


@pytest.mark.large
@pytest.mark.parametrize("lookahead", [0, 1])
def test_the_tokens_before_it_are_kept_and_a_real_overflow_is_still_an_error(engines, lookahead):
    plain, llm = engines
    llm.engine.loop.lookahead = lookahead
    want = plain.generate(PROMPTS, PARAMS)
    assert llm.generate(PROMPTS, PARAMS) == want and {done.finish_reason for done in want} == {"length"}
    assert llm.stats().preemptions > 0
    doomed = sb.SamplingParams(max_tokens=6, seed=0, logit_bias={POISON: 100})
    (done,) = llm.generate(PROMPTS[:1], doomed)
    assert [done] == plain.generate(PROMPTS[:1], doomed)
    assert (done.token_ids, done.finish_reason) == ([POISON], "error")
    assert_idle(llm)
