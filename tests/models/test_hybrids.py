"""Qwen3.5's checkpoints: quantised ones, their options, and their MTP head."""

import copy
import re
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

import samebits as sb
from samebits.checkpoint import load
from samebits.checkpoint.config import read_spec
from samebits.engine.drafters.mtp import MtpDrafter
from samebits.engine.rows import Rows
from tests.support import four_bit_checkpoints, fp8_checkpoints
from tests.support.asserts import assert_near
from tests.support.checkpoints import (
    CPU,
    TINY,
    TOKENS,
    edited_json,
    edited_tensors,
    our_logits,
    save_tiny,
    their_logits,
    tiny_config,
    tiny_multimodal,
)
from tests.support.engines import (
    assert_alone_batched_and_rescored_agree,
    assert_idle,
    running_ahead,
    tiny_llm,
)
from tests.support.moe_checkpoints import MIXTURES, assert_mixture_matches, save_mixture

pytestmark = pytest.mark.large
DENSE, ROUTED = "qwen3_5_text", "qwen3_5_moe_text"
# As in the released checkpoints, the rows of b and a stay in 16 bits.
WIDE = r".*(_proj|in_proj_qkv|in_proj_z)"
FP8_WEIGHTS = fp8_checkpoints.FORMATS["compressed weights"]
PARAMS = sb.SamplingParams(max_tokens=24, temperature=1.0, seed=0, ignore_eos=True)


def save_fp8(plain, folder, modules=WIDE, ignored=r"re:.*in_proj_[ab]"):
    with edited_json(fp8_checkpoints.save_fp8(plain, folder, FP8_WEIGHTS, modules) / "config.json") as config:
        config["quantization_config"]["ignore"] = ["lm_head", ignored]
    return folder


@pytest.mark.parametrize("form", ["fp8", "int4"])
def test_a_quantised_checkpoint_matches_its_real_values(tmp_path, form):
    plain = save_tiny(tmp_path / "plain", DENSE, eos_token_id=None)
    if form == "fp8":
        folder = save_fp8(plain, tmp_path / form)
    else:
        gptq = four_bit_checkpoints.FOUR_BIT["gptq"]
        folder = four_bit_checkpoints.save_four_bit(plain, tmp_path / form, gptq, WIDE)
    checkpoint = load(folder, CPU)
    mixer = checkpoint.weights.layers[0].mixer
    assert torch.is_tensor(mixer.rates.weight) and not torch.is_tensor(mixer.inputs.weight)
    assert_near(our_logits(checkpoint), their_logits(plain), 0.05)


@pytest.mark.parametrize("quantize", ["fp8", "int4-weights"])
def test_quantising_at_load_spares_the_rates_and_keeps_the_contract(tmp_path, quantize):
    folder, prompts = save_tiny(tmp_path, DENSE, eos_token_id=None), [TOKENS[:7].tolist() * 3]
    assert load(folder, CPU, quantize=quantize).weights.layers[0].mixer.rates.weight.dtype == torch.bfloat16
    assert_alone_batched_and_rescored_agree(folder, CPU, quantize=quantize)
    drafting = running_ahead(folder, CPU, "self", quantize=quantize)
    assert drafting.generate(prompts, PARAMS) == tiny_llm(folder, CPU, quantize=quantize).generate(
        prompts, PARAMS
    )
    assert drafting.stats().accepted_tokens


def test_a_shared_expert_that_is_stored_otherwise_keeps_its_gate(tmp_path):
    plain = save_mixture(tmp_path / "plain", ROUTED)
    folder = save_fp8(plain, tmp_path / "fp8", r".*\.experts\..*_proj", r"re:(?!.*\.experts\.)")
    checkpoint = load(folder, CPU)
    assert checkpoint.weights.layers[0].mlp.shared_mlp
    assert_mixture_matches(checkpoint, plain)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"linear_key_head_dim": 96}, "linear_key_head_dim is 96"),
        ({"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim is 1"),
        ({"linear_num_key_heads": 3}, "it must divide linear_num_value_heads, 4"),
        ({"layer_types": ["linear_attention"] * 3}, "has no 'full_attention' layer"),
        ({"attn_output_gate": False}, "attn_output_gate is False"),
        ({"shared_expert_intermediate_size": 64}, "shared_expert_intermediate_size is 64"),
    ],
)
def test_options_that_are_not_implemented_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        read_spec(tiny_config(ROUTED, **MIXTURES[ROUTED] | options))


def add_mtp(folder):
    """Its layer is a copy of the model's attention layer."""
    generator, hidden = torch.Generator().manual_seed(1), TINY["hidden_size"]
    with edited_tensors(folder) as tensors:
        for name in [name for name in tensors if ".layers.1." in name]:
            tensors[re.sub(r".*\.layers\.1\.", "mtp.layers.0.", name)] = tensors[name].clone()
        for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            tensors[f"mtp.{norm}.weight"] = (torch.randn(hidden, generator=generator) / 3).bfloat16()
        tensors["mtp.fc.weight"] = (torch.randn(hidden, 2 * hidden, generator=generator) / 16).bfloat16()
    return tensors


@torch.no_grad()
def mtp_logits(folder, tensors, tokens, drafts):
    """With transformers' layer, the head's logits after the last of `tokens` and after each of `drafts`."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    head = copy.deepcopy(model.model)
    head.layers, head.config.layer_types = head.layers[1:2], ["full_attention"]
    head.norm.weight.copy_(tensors["mtp.norm.weight"])

    def normed(x, name):
        return torch.rms_norm(x, x.shape[-1:], 1 + tensors[f"mtp.pre_fc_norm_{name}.weight"].float(), 1e-6)

    features, found = model.model(torch.tensor([tokens[:-1]])).last_hidden_state, []
    for count in range(len(drafts) + 1):
        embedded = model.model.embed_tokens(torch.tensor([tokens[1:] + drafts[:count]]))
        both = torch.cat([normed(embedded, "embedding"), normed(features, "hidden")], 2)
        out = head(inputs_embeds=both @ tensors["mtp.fc.weight"].float().T, use_cache=False).last_hidden_state
        features = torch.cat([features, out[:, -1:]], 1)
        found.append(model.lm_head(out[0, -1]))
    return torch.stack(found)


def test_the_mtp_head_computes_what_transformers_layers_do(tmp_path, monkeypatch):
    tensors, seen = add_mtp(save_tiny(tmp_path, DENSE, eos_token_id=None)), []
    llm, logits = running_ahead(tmp_path, CPU, "auto"), MtpDrafter.logits

    def recorded(drafter, hidden):
        seen.append((Rows(drafter.chain._words).field("token")[0].item(), logits(drafter, hidden)))
        return seen[-1][1]

    monkeypatch.setattr(MtpDrafter, "logits", recorded)
    llm.generate([TOKENS.tolist()], PARAMS)
    (first, *drafts), got = zip(*seen[:2], strict=True)
    assert_near(torch.cat(got), mtp_logits(tmp_path, tensors, [*TOKENS.tolist(), first], drafts), 0.05)


@pytest.mark.parametrize("form", ["multimodal", "routed", "fp8"])
def test_auto_drafts_with_the_mtp_head_and_changes_nothing(tmp_path, device, form):
    if form != "multimodal" and device.type == "cuda":
        pytest.skip("one form is enough for the kernels")
    folder = tmp_path / "plain"
    if form == "multimodal":
        tiny_multimodal(DENSE).save_pretrained(folder)
    else:
        (save_mixture if form == "routed" else save_tiny)(folder, ROUTED if form == "routed" else DENSE)
    add_mtp(folder)
    folder = save_fp8(folder, tmp_path / form) if form == "fp8" else folder
    prompts = [TOKENS.tolist() * 2, TOKENS[:3].tolist()]
    # At this temperature the noise decides, and the head has the model's noise.
    params = replace(PARAMS, temperature=8.0)
    with tiny_llm(folder, device, cache_tokens=1024) as plain:
        want = plain.generate(prompts, params)
    with running_ahead(folder, device, "auto", cache_tokens=1024) as llm:
        assert [type(drafter) for drafter in llm.engine.runner._drafters.values()] == [MtpDrafter]
        assert llm.generate(prompts, params) == llm.generate(prompts, params) == want
        assert llm.stats().cached_tokens and llm.stats().accepted_tokens
        assert_idle(llm)


def test_a_broken_mtp_head_is_named_and_the_model_still_runs(tmp_path):
    add_mtp(save_tiny(tmp_path, DENSE))
    with edited_tensors(tmp_path) as tensors:
        del tensors["mtp.fc.weight"]
    with pytest.warns(UserWarning, match=r"MTP head cannot be read.*fc\.weight"):
        assert len(sb.LLM(tmp_path, CPU).generate([[1, 2]], PARAMS)[0].token_ids) == PARAMS.max_tokens
