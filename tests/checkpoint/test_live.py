"""A model in memory gives the weights that its saved folder would."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoModelForCausalLM

import samebits as sb
from samebits.checkpoint import from_model, load, update
from tests.support.asserts import assert_near, assert_same_bits
from tests.support.checkpoints import CPU, TOKENS, our_logits
from tests.support.talker import save_talker
from tests.support.training import EVERY_FAMILY, trainable, with_lora

pytestmark = pytest.mark.large


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_master_weights_load_and_update_as_their_folder_does(tmp_path, family):
    model = trainable(family, torch.float32)
    checkpoint = from_model(model, CPU)
    for step in range(2):
        model.save_pretrained(tmp_path / str(step))
        assert_same_bits(our_logits(checkpoint), our_logits(load(tmp_path / str(step), CPU)))
        for parameter in model.parameters():
            parameter.data.mul_(1.01)
        update(checkpoint, model)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {"modules_to_save": ["norm"]}),
        ("mixtral", {}),
        ("gpt_oss", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj", "router.weight"]}),
    ],
)
def test_adapters_are_merged_as_peft_merges_them(family, options):
    model = with_lora(trainable(family, torch.float32), **options)
    got, merged = from_model(model, CPU), from_model(copy.deepcopy(model).merge_and_unload(), CPU)
    for field in ("gate_up", "down"):
        assert_near(*(getattr(x.weights.layers[1].mlp, field).weight for x in (got, merged)), 0.01)
    assert_near(*(x.weights.layers[1].mixer.qkv.weight for x in (got, merged)), 0.01)
    with model.disable_adapter():
        update(got, model)
    assert_same_bits(our_logits(got), our_logits(from_model(trainable(family, torch.float32), CPU)))


def test_an_llm_from_a_wrapped_model_has_its_tokenizer_and_a_copy_of_its_weights(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_talker(tmp_path))
    model.model.layers[1] = checkpoint_wrapper(model.model.layers[1])
    wrapped, params = nn.DataParallel(model).cpu(), sb.SamplingParams(max_tokens=4)
    llm = sb.LLM(wrapped, speculate=False)
    want = sb.LLM(tmp_path, "cpu", speculate=False).generate("the fox", params)[0]
    model.lm_head.weight.data.neg_()
    (got,) = llm.generate("the fox", params)
    assert (got.text, got.logprobs) == (want.text, want.logprobs)
    llm.release_weights()
    llm.update_weights(wrapped)
    assert llm.score([TOKENS.tolist()]) == sb.LLM(model, speculate=False).score([TOKENS.tolist()])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(2, 2), "must be a transformers model"),
        (lambda: trainable().model, "has no lm_head"),
        (lambda: with_lora(trainable(), use_dora=True), "uses DoraLinearVariant"),
        (lambda: with_lora(trainable("qwen2"), target_modules=["embed_tokens"]), r"lora\.layer\.Embedding"),
    ],
)
def test_a_model_that_cannot_be_read_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_model(make(), CPU)
