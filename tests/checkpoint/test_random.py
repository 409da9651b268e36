"""`random_checkpoint`."""

import pytest
import torch

from samebits.checkpoint import random_checkpoint
from tests.support.asserts import assert_same_bits
from tests.support.checkpoints import CPU, TOKENS, our_logits, tiny_config
from tests.support.fp8_checkpoints import FORMATS
from tests.support.moe_checkpoints import EXPERTS, MIXTURES, logits_and_routes, mixture_config


@pytest.mark.large
@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({}, {"dtype": torch.float16}),
        ({}, {"quantize": "fp8"}),
        ({"quantization_config": FORMATS["fine-grained"].config}, {}),
        ({"quantization_config": FORMATS["modelopt"].config}, {}),
    ],
    ids=["float16", "quantize", "fine-grained", "modelopt"],
)
def test_logits_keep_their_size_through_32_layers(device, options, arguments):
    checkpoint = random_checkpoint(tiny_config("qwen2", num_hidden_layers=32, **options), device, **arguments)
    assert 0.5 < our_logits(checkpoint, TOKENS[:4]).std() < 2


@pytest.mark.large
@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in MIXTURES),
        ("qwen3_moe", {"quantization_config": FORMATS["fine-grained"].config}),
        ("gpt_oss", {"quantization_config": {"quant_method": "mxfp4"}}),
    ],
    ids=[*MIXTURES, "fine-grained", "mxfp4"],
)
def test_tokens_still_spread_over_the_experts_after_12_layers(family, options):
    config = mixture_config(family, num_hidden_layers=12, no_rope_layers=None, **options)
    config.pop("layer_types", None)
    logits, routes = logits_and_routes(random_checkpoint(config, CPU))
    chosen = routes[-1][:, : config["num_experts_per_tok"]]
    shares = chosen.flatten().bincount() / chosen.numel()
    assert logits.isfinite().all()
    assert 1 / shares.square().sum() > 0.7 * EXPERTS


@pytest.mark.large
def test_a_mixtures_capped_logits_do_not_tie_at_the_cap():
    """Greedy sequences would all come to the same token, and so to the same experts."""
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    config = tiny_config("gemma4_text", tie_word_embeddings=True, **experts)
    logits = our_logits(random_checkpoint(config | {"final_logit_softcapping": 5.0}, CPU), TOKENS[:8])
    best, second = logits.topk(2).values.T
    assert (best > second).all()


def test_seeded_apart_from_the_global_generator():
    state = torch.get_rng_state()
    first, second = (random_checkpoint(tiny_config(), CPU) for _ in range(2))
    assert torch.equal(torch.get_rng_state(), state)
    assert_same_bits(first.weights.layers[1].mlp.down.weight, second.weights.layers[1].mlp.down.weight)
    assert not torch.equal(first.weights.layers[0].mlp.down.weight, first.weights.layers[1].mlp.down.weight)


def test_follows_the_config():
    checkpoint = random_checkpoint(tiny_config(tie_word_embeddings=True, torch_dtype="float16"), CPU)
    assert checkpoint.weights.head.weight is checkpoint.weights.embedding
    assert checkpoint.weights.embedding.dtype == torch.float16
    assert (checkpoint.tokenizer, checkpoint.stop_tokens) == (None, frozenset())
