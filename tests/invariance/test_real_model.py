"""The whole contract on real weights."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

import samebits as sb
from samebits.checkpoint import load
from tests.support.asserts import errors
from tests.support.engines import assert_rescoring_agrees
from tests.support.prompts import MODEL, mixed_params

pytestmark = [pytest.mark.large, pytest.mark.real_model, pytest.mark.xdist_group("real model")]


TEXT = (
    "A lighthouse keeper rowed to the mainland every second Tuesday for lamp oil, flour and news. In the "
    "winter of the great storm he missed three trips in a row, and the village began to worry. When a boat "
    "finally reached the rock, they found him in good health, teaching a seal to fetch driftwood.\n\n"
    "def mean(values):\n    if not values:\n        raise ValueError('no values')\n"
    "    return sum(values) / len(values)\n\n"
    "Floating-point addition is not associative: (0.1 + 0.2) + 0.3 differs from 0.1 + (0.2 + 0.3) in the "
    "last place. A matrix product that changes its order of summation with the size of the batch will "
    "therefore change its result, and a language model may then pick another word."
)


@pytest.fixture(scope="module")
def llm(device):
    return sb.LLM(MODEL, device, max_batch=64, cache_tokens=32768, speculate=False)


@pytest.fixture(scope="module")
def crowd(llm, device):
    """64 requests, and what each gets when all run at once. The CPU gets shorter ones."""
    longest, most = (140, 150) if device.type == "cuda" else (6, 5)
    ids = llm.tokenizer.encode(TEXT)
    prompts = [ids[i : i + 1 + i * 37 % longest] for i in range(64)]
    prompts[0] = ids[:62]
    params = [replace(p, ignore_eos=True) for p in mixed_params(64, most)]
    return prompts, params, llm.generate(prompts, params)


def test_it_answers_sensibly_and_stops(llm):
    (done,) = llm.chat([{"role": "user", "content": "What is the capital of France?"}])
    assert "Paris" in done.text and "<|" not in done.text
    assert (done.finish_reason, done.token_ids[-1]) == ("stop", llm.tokenizer.eos_token_id)
    assert llm.generate("One, two, three, four,", sb.SamplingParams(max_tokens=1))[0].text == " five"


def test_chat_uses_the_template_and_refuses_bad_text(llm):
    messages = [{"role": "user", "content": "Hi"}]
    want = llm.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert llm.chat([messages], sb.SamplingParams(max_tokens=1))[0].prompt_token_ids == want
    for content, message in (("word " * 10**7, "far past the context"), ("\udcff", "surrogate")):
        with pytest.raises(ValueError, match=message):
            llm.chat([{"role": "user", "content": content}])
    with pytest.raises(ValueError, match=r"conversations\[0\]"):
        llm.chat(["Hi"])


def test_log_probabilities_are_as_close_to_float32_as_bf16_transformers(llm, device):
    ids = torch.tensor(llm.tokenizer.encode(TEXT), device=device)

    @torch.no_grad()
    def theirs(dtype):
        logits = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(device)(ids[None]).logits[0, :-1]
        return logits.double().log_softmax(-1).gather(1, ids[1:, None])[:, 0]

    exact, ours = theirs(torch.float32), torch.tensor(llm.score([ids])[0], device=device)
    assert errors(ours, exact)[0] <= errors(theirs(torch.bfloat16), exact)[0]


def test_a_stop_string_cuts_the_text_and_the_stream(llm):
    prompt, params = "One, two, three, four,", sb.SamplingParams(max_tokens=8, seed=0, stop=["e, si"])
    updates, (done,) = list(llm.stream(prompt, params)), llm.generate(prompt, params)
    assert (done.text, done.finish_reason, len(done.token_ids)) == (" fiv", "stop", 3)
    assert "".join(update.text for update in updates) == done.text and updates[-1].completion == done


def test_beams_are_those_of_transformers_but_for_near_ties(llm, device):
    """Theirs are in float32, so beams may trade places where their scores are within BF16's error."""
    prompt = llm.chat_prompt([{"role": "user", "content": "What is the capital of France?"}])
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    options = {"do_sample": False, "output_scores": True, "return_dict_in_generate": True}
    theirs = model.generate(
        torch.tensor([prompt], device=device),
        num_beams=4,
        num_return_sequences=4,
        max_new_tokens=10,
        **options,
    )
    texts = llm.tokenizer.batch_decode(theirs.sequences[:, len(prompt) :], skip_special_tokens=True)
    ours = llm.beam_search(prompt, 4, 10)
    assert ours[0].text == texts[0] and ours[0].finish_reason == "stop"
    assert [beam.score for beam in ours] == pytest.approx(theirs.sequences_scores.tolist(), abs=0.03)
    assert {beam.text for beam in ours if beam.score > ours[-1].score + 0.03} <= set(texts)


@pytest.mark.slow
def test_a_real_draft_model_changes_no_bit(device):
    larger = load("HuggingFaceTB/SmolLM2-360M-Instruct", device)
    plain, fast = (sb.LLM(larger, speculate=s, max_batch=1, cache_tokens=256) for s in (False, MODEL))
    fast.engine.scheduler.policy = fast.engine.scheduler.policy.free()
    prompts = [TEXT[:100], "def mean(values):"]
    params = [sb.SamplingParams(max_tokens=12, temperature=t, seed=1) for t in (0.8, 0)]
    assert fast.generate(prompts, params) == plain.generate(prompts, params)
    assert fast.stats().accepted_tokens > 0


def test_any_batch_gives_the_same_tokens_and_bits(llm, crowd, device):
    prompts, params, together = crowd
    for size in range(1, 64) if device.type == "cuda" else (1, 2, 3, 9, 17):
        picked = [*range(64 - size + 1, 64), 0]
        assert llm.generate([prompts[i] for i in picked], [params[i] for i in picked]) == [
            together[i] for i in picked
        ]
    for i in range(1, 64 if device.type == "cuda" else 5):
        assert llm.generate([prompts[i]], params[i]) == [together[i]]


def test_rescoring_gives_the_same_bits(llm, crowd):
    *_, together = crowd
    assert_rescoring_agrees(llm, together)


@pytest.mark.gpu
def test_eager_steps_give_the_same_bits_as_graphs(crowd, device):
    if device.type != "cuda":
        pytest.skip("the CPU has no graphs")
    prompts, params, together = crowd
    assert (
        sb.LLM(MODEL, device, cache_tokens=8192, graphs=False, speculate=False).generate(prompts, params)
        == together
    )
