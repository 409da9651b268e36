"""Changing the weights, and releasing the cache, between requests."""

import weakref

import pytest
import torch

import samebits as sb
from samebits.checkpoint import load
from tests.support.checkpoints import (
    read_tensors,
    shuffle_tensors,
)
from tests.support.engines import VOCABULARY, assert_idle, running_ahead, save_model, tiny_llm
from tests.support.prompts import mixed_params, random_prompts

pytestmark = [pytest.mark.large, pytest.mark.xdist_group("tiny model")]
PROMPTS, PARAMS = random_prompts(3, VOCABULARY, 100), mixed_params(3, 6)
KEYS = "model.layers.1.self_attn.k_proj.weight"


@pytest.mark.parametrize("only", ["", KEYS], ids=["all", "one"])
def test_an_update_equals_a_fresh_load(folder, tmp_path, device, only):
    llm, new = tiny_llm(folder, device), shuffle_tensors(save_model(tmp_path), only)
    before, runner = llm.generate(PROMPTS, PARAMS), llm.engine.runner
    earlier = llm.submit(PROMPTS[0], PARAMS[0])
    llm.update_weights((name, torch.nn.Parameter(tensor.float().to(device))) for name, tensor in new.items())
    assert earlier.result() == before[:1] and llm.engine.runner is runner
    assert before != llm.generate(PROMPTS, PARAMS) == tiny_llm(tmp_path, device).generate(PROMPTS, PARAMS)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"model.layers.9.mlp.up_proj.weight": torch.zeros(1)}, "no place for: model.layers.9"),
        ({"model.layers.1.mlp.up_proj.bias": torch.zeros(256)}, "no place for: .*up_proj.bias"),
        ({KEYS: torch.zeros(128, 64)}, r"k_proj.weight has shape \[128, 64\]"),
        ({KEYS: torch.zeros(64, 128, dtype=torch.int32)}, "k_proj.weight has dtype"),
        ({KEYS: [0.0]}, "k_proj.weight is a list"),
        ({3: torch.zeros(1)}, "named_tensors must be"),
    ],
)
def test_a_wrong_tensor_changes_nothing(llm, folder, wrong, message):
    before = llm.score([[1, 2, 3]])
    with pytest.raises((TypeError, ValueError), match=message):
        llm.update_weights({name: -tensor for name, tensor in read_tensors(folder).items()} | wrong)
    assert llm.score([[1, 2, 3]]) == before


@pytest.mark.parametrize(
    "wrapped", ["_orig_mod.model.", "module._orig_mod.model.", "model._fsdp_wrapped_module."]
)
def test_the_names_of_a_wrapped_model_are_taken(folder, wrapped):
    llm, norm = sb.LLM(folder, "cpu"), read_tensors(folder)["model.norm.weight"]
    before = llm.score([[1, 2, 3]])
    llm.update_weights({f"{wrapped}norm.weight": -norm})
    assert llm.score([[1, 2, 3]]) != before
    llm.update_weights({"model.norm.weight": norm})
    assert llm.score([[1, 2, 3]]) == before


def test_weights_that_another_llm_runs_on_are_not_updated(folder):
    model, new = load(folder, torch.device("cpu")), {KEYS: torch.zeros(64, 128)}
    llm = sb.LLM(model)
    with sb.LLM(model) as other:
        before = other.generate(PROMPTS, PARAMS)
        with pytest.raises(RuntimeError, match="another LLM"):
            llm.update_weights(new)
        assert llm.generate(PROMPTS, PARAMS) == before
    llm.update_weights(new)
    assert llm.generate(PROMPTS, PARAMS) != before


def test_the_cache_can_be_released_and_retaken(folder, device):
    llm = tiny_llm(folder, device)
    want, keys = llm.generate(PROMPTS, PARAMS), weakref.ref(llm.engine.runner.decoder.cache.layers[0].k_cache)
    held = torch.cuda.memory_reserved() if device.type == "cuda" else None
    llm.release_cache()
    llm.release_cache()
    assert keys() is None and (held is None or held - torch.cuda.memory_reserved() >= llm.engine.cache_bytes)
    with pytest.raises(RuntimeError, match="retake_cache"):
        llm.submit([1], sb.SamplingParams())
    llm.update_weights(read_tensors(folder))
    llm.retake_cache()
    assert llm.generate(PROMPTS, PARAMS) == want and llm.stats().cached_tokens == 0
    assert_idle(llm)


def test_released_weights_come_back_with_a_whole_update(folder, tmp_path, device):
    llm, new = tiny_llm(folder, device), shuffle_tensors(save_model(tmp_path), "")
    want, earlier = llm.generate(PROMPTS[:1], PARAMS[0]), llm.submit(PROMPTS[0], PARAMS[0])
    weights = llm.engine.runner.decoder.weights
    held = [
        weakref.ref(x) for x in (weights.embedding, weights.head.weight, weights.layers[0].mlp.down.weight)
    ]
    held.append(weakref.ref(llm.engine.runner.decoder.cache.stores[0]))
    llm.release_weights()
    llm.release_weights()
    assert earlier.result() == want and [ref() for ref in held] == [None] * 4
    with pytest.raises(ValueError, match=f"{KEYS} is missing; after release_weights"):
        llm.update_weights({name: tensor for name, tensor in new.items() if name != KEYS})
    for refused in (llm.retake_cache, lambda: llm.generate(PROMPTS), lambda: llm.beam_search([1])):
        with pytest.raises(RuntimeError, match="weights have been released"):
            refused()
    llm.update_weights(new)
    assert llm.generate(PROMPTS, PARAMS) == tiny_llm(tmp_path, device).generate(PROMPTS, PARAMS)
    llm.update_weights(read_tensors(folder))
    assert llm.generate(PROMPTS[:1], PARAMS[0]) == want
    assert_idle(llm)


def test_shared_weights_are_not_released_and_released_ones_are_not_shared(folder):
    model = load(folder, torch.device("cpu"))
    llm = sb.LLM(model)
    with sb.LLM(model), pytest.raises(RuntimeError, match="another LLM"):
        llm.release_weights()
    llm.release_weights()
    with pytest.raises(RuntimeError, match="weights have been released"):
        sb.LLM(model)


def test_the_draft_copy_follows_updates_and_releases(folder, tmp_path, device):
    """A stale copy would change no token, so only the count of right drafts can show it."""

    def answers(llm):
        before = llm.stats().accepted_tokens
        return llm.generate(PROMPTS, mixed_params(3, 24)), llm.stats().accepted_tokens - before

    llm, new = running_ahead(folder, device, "self"), shuffle_tensors(save_model(tmp_path), "")
    before, after = answers(llm), answers(running_ahead(tmp_path, device, "self"))
    assert after[0] == tiny_llm(tmp_path, device).generate(PROMPTS, mixed_params(3, 24)) and after[1] > 10
    llm.update_weights(new)
    assert answers(llm) == after
    copied = weakref.ref(llm.engine.drafting.copy.weights().head.weight.parts().data)
    llm.release_weights()
    assert copied() is None
    llm.update_weights(read_tensors(folder))
    assert answers(llm) == before
