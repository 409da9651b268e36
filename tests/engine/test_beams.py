"""Beam search against a search that rescores every path."""

import pytest

import samebits as sb
from tests.support.engines import VOCABULARY, assert_idle, tiny_llm

pytestmark = [pytest.mark.large, pytest.mark.xdist_group("tiny model")]
# Beams start in the prompt's last page and go on into the next.
PROMPT = list(range(100, 194))


def test_each_step_keeps_the_likeliest_paths(llm):
    paths, ranking = [([], [])], sb.SamplingParams(max_tokens=1, top_logprobs=4)
    for _ in range(6):
        ranked = llm.generate([PROMPT + tokens for tokens, _ in paths], ranking)
        longer = [
            ([*tokens, token], [*logprobs, logprob])
            for (tokens, logprobs), done in zip(paths, ranked, strict=True)
            for token, logprob in done.top_logprobs[0]
        ]
        paths = sorted(longer, key=lambda path: -sum(path[1]))[:4]
    beams = llm.beam_search(PROMPT, 4, 6)
    assert [(beam.token_ids, beam.logprobs) for beam in beams] == paths
    assert [beam.score for beam in beams] == pytest.approx([sum(logprobs) / 6 for _, logprobs in paths])
    assert_idle(llm)


def test_a_stop_token_ends_a_beam(llm):
    stop = llm.beam_search(PROMPT, 4, 6)[0].token_ids[1]
    best = llm.beam_search(PROMPT, 4, 6, stop_token_ids=[stop], length_penalty=0)[0]
    assert (best.finish_reason, best.token_ids[-1]) == ("stop", stop) and len(best.token_ids) <= 2
    assert best.score == pytest.approx(sum(best.logprobs))


def test_512_beams_hold_the_prompt_once(folder, device):
    """The cache has a page for each beam and three for the prompt, and the vocabulary is smaller than 512."""
    llm, prompt = tiny_llm(folder, device, cache_tokens=(512 + 3) * 32), [*PROMPT, 1, 2, 3, 4]
    beams = llm.beam_search(prompt, 512, 3)
    assert len({tuple(beam.token_ids) for beam in beams}) == 512 > VOCABULARY
    some = beams[::73]
    assert [s[-3:] for s in llm.score([prompt + b.token_ids for b in some])] == [b.logprobs for b in some]
    with pytest.raises(ValueError, match="need a cache of"):
        llm.beam_search(prompt, 512, 40)
    assert_idle(llm)


@pytest.mark.parametrize("wrong", [{"width": 0}, {"width": 513}, {"max_tokens": 0}, {"length_penalty": None}])
def test_bad_settings_are_named(llm, wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        llm.beam_search(PROMPT, **wrong)
