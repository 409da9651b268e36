"""Gemma 4: its mixture, its heads of 512, and layers of different shapes in one cache."""

import pytest
import torch

import samebits as sb
from samebits.bench.shapes import SHAPES
from samebits.checkpoint import from_model, load, update
from samebits.checkpoint.config import read_spec
from samebits.integrations.transformers import patch, token_logprobs
from samebits.models.cache import layer_groups, page_bytes, store_spec
from samebits.verify import Verifier
from tests.support.asserts import assert_same_bits
from tests.support.checkpoints import (
    CPU,
    TOKENS,
    edited_tensors,
    our_logits,
    save_tiny,
    shuffle_tensors,
    tiny_config,
    tiny_model,
)
from tests.support.engines import assert_alone_batched_and_rescored_agree
from tests.support.moe_checkpoints import EXPERTS, WIDTH, assert_mixture_matches

pytestmark = pytest.mark.large
FAMILY = "gemma4_text"
# As the 26B model is built.
ROUTED = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": EXPERTS,
    "top_k_experts": 2,
    "moe_intermediate_size": WIDTH,
    "eos_token_id": None,
}


@pytest.mark.parametrize("head_dim", [32, 512])
def test_the_mixture_matches_transformers(tmp_path, device, head_dim):
    if head_dim == 32 and device.type == "cuda":
        pytest.skip("the wider heads cover it")
    folder = save_tiny(tmp_path, FAMILY, **ROUTED, global_head_dim=head_dim)
    assert_mixture_matches(load(folder, device), folder)
    assert_alone_batched_and_rescored_agree(folder, device)


@pytest.mark.parametrize(
    ("options", "kv_dtype"),
    [pytest.param({"eos_token_id": None}, "fp8", marks=pytest.mark.slow), (ROUTED, None)],
)
def test_every_check_of_verify_passes(tmp_path, options, kv_dtype):
    """The model's own drafts are trees, whose keys move within pages of either shape."""
    folder = save_tiny(tmp_path, FAMILY, **options)
    checks = Verifier(str(folder), "cpu", speculate="self", requests=5, kv_dtype=kv_dtype).checks()
    outcomes = {name: check() for name, check in checks.items()}
    assert not [pair for pair in outcomes.items() if pair[1].result == "fail"]
    assert {outcomes[name].result for name in ("Speculation: self", "Prefix cache", "Beam search")} == {
        "pass"
    }


def test_the_mixture_trains_with_the_engines_bits():
    model = patch(tiny_model(FAMILY, **ROUTED)).train()
    got = token_logprobs(model, TOKENS[None])
    assert got[0].tolist() == sb.LLM(from_model(model, CPU), speculate=False).score([TOKENS.tolist()])[0]
    got.sum().backward()
    peer = tiny_model(FAMILY, **ROUTED).double()
    peer.set_experts_implementation("eager")
    peer(TOKENS[None]).logits[0, :-1].log_softmax(1).gather(1, TOKENS[1:, None]).sum().backward()
    for (name, ours), theirs in zip(model.named_parameters(), peer.parameters(), strict=True):
        assert torch.cosine_similarity(ours.grad.flatten().double(), theirs.grad.flatten(), 0) > 0.9, name
    with torch.no_grad():
        assert_same_bits(model.eval()(TOKENS[None]).logits[0], our_logits(from_model(model, CPU)))


def test_checkpointing_keeps_the_gradients_of_shared_keys_or_is_refused():
    def gradient(**checkpointing):
        model = patch(tiny_model(FAMILY)).train()
        if checkpointing:
            model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=checkpointing)
        token_logprobs(model, TOKENS[None]).sum().backward()
        return model.model.layers[1].self_attn.k_proj.weight.grad

    assert_same_bits(gradient(use_reentrant=False), gradient())
    with pytest.raises(ValueError, match="use_reentrant=False"):
        gradient(use_reentrant=True)


@pytest.mark.parametrize("only", ["router.proj", "router.scale", "experts", "layer_scalar", "per_layer"])
def test_one_part_can_be_updated_alone(tmp_path, only):
    folder = save_tiny(tmp_path, FAMILY, **ROUTED | {"hidden_size_per_layer_input": 32})
    checkpoint = load(folder, CPU)
    update(checkpoint, shuffle_tensors(folder, only))
    assert_same_bits(our_logits(checkpoint), our_logits(load(folder, CPU)))


def test_key_weights_in_a_layer_that_reads_anothers_cache_are_passed_over(tmp_path):
    want = our_logits(load(save_tiny(tmp_path, FAMILY), CPU))
    with edited_tensors(tmp_path) as tensors:
        tensors["model.layers.4.self_attn.k_proj.weight"] = torch.ones(128, 128)
    assert_same_bits(our_logits(load(tmp_path, CPU)), want)


@pytest.mark.parametrize(
    ("shape", "tables", "unused"), [("gemma-4-31b", 11, 0), ("gemma-4-26b-a4b", 10, 0.1)]
)
def test_narrower_layers_share_a_page(shape, tables, unused):
    spec = read_spec(SHAPES[shape])
    assert len(layer_groups(spec)) == tables
    needed = page_bytes(spec, torch.bfloat16)
    assert needed <= tables * store_spec(spec, torch.bfloat16).page_bytes <= (1 + unused) * needed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_kv_shared_layers": 4}, "it must leave a layer of each type"),
        ({"global_head_dim": 384}, "head_dim is 384"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention is 'all'"),
        ({"per_layer_config": {"1": {"intermediate_size": 64}}}, "per_layer_config is 'intermediate_size'"),
    ],
)
def test_options_that_are_not_implemented_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        read_spec(tiny_config(FAMILY, **options))
