"""The text models of Gemma 3's and Mistral 3's multimodal checkpoints."""

import pytest
import torch

from samebits.checkpoint import load
from tests.support.asserts import assert_as_accurate, assert_same_bits
from tests.support.checkpoints import CPU, TOKENS, edited_json, edited_tensors, our_logits, tiny_multimodal
from tests.support.fp8_checkpoints import CHANNEL, FORMATS, compressed, save_fp8

pytestmark = pytest.mark.large


def save(folder, family="ministral3", **overrides):
    tiny_multimodal(family, **overrides).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "tied"),
    [
        ("gemma3_text", True),
        ("gemma4_text", True),
        ("ministral3", True),
        ("ministral3", False),
        ("mistral", False),
        ("qwen3_5_text", False),
    ],
)
@torch.no_grad()
def test_text_matches_transformers_under_either_naming(tmp_path, family, tied):
    model = tiny_multimodal(family, tie_word_embeddings=tied)
    model.save_pretrained(tmp_path / "hub")
    model.save_pretrained(tmp_path / "held", save_original_format=False)
    # The Hub's configs leave it to the default, even if they have a head of their own.
    with edited_json(tmp_path / "hub" / "config.json") as config:
        del config["tie_word_embeddings"]
    hub, held = load(tmp_path / "hub", CPU), load(tmp_path / "held", CPU)
    assert hub.spec.tied == held.spec.tied == tied
    assert_same_bits(our_logits(hub), our_logits(held))
    peer, exact = (
        type(model).from_pretrained(tmp_path / "hub", dtype=dtype)(TOKENS[None]).logits[0]
        for dtype in (torch.bfloat16, torch.float32)
    )
    assert_as_accurate(our_logits(hub), peer, exact.double())


def test_a_tensor_under_both_its_names_is_refused(tmp_path):
    with edited_tensors(save(tmp_path)) as tensors:
        tensors["model.language_model.norm.weight"] = -tensors["language_model.model.norm.weight"]
    with pytest.raises(ValueError, match=r"norm\.weight is also stored as"):
        load(tmp_path, CPU)


@pytest.mark.parametrize("decoder", ["language_model.model", "model.language_model"])
@pytest.mark.parametrize("by", ["ignore", "targets"])
def test_a_quantisation_config_may_use_either_naming(tmp_path, decoder, by):
    config = compressed(CHANNEL)
    if by == "ignore":
        config["ignore"] += [f"re:{decoder}.layers.0"]
    else:
        config["config_groups"]["group_0"]["targets"] = [f"re:{decoder}.layers.1"]
    form = FORMATS["compressed weights"]._replace(config=config)
    folder = save_fp8(save(tmp_path / "plain"), tmp_path / "fp8", form, r"language_model.*\.1\..*_proj")
    layers = load(folder, CPU).weights.layers
    assert [type(layer.mlp.down.weight).__name__ for layer in layers] == ["Tensor", "Fp8Weight"]


def test_fp8_as_ministral_3_ships_it(tmp_path):
    form = FORMATS["fine-grained static"]
    exempt = {"modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"]}
    form = form._replace(config=form.config | exempt)
    folder = save_fp8(save(tmp_path / "plain"), tmp_path / "fp8", form, r"language_model.*_proj")
    checkpoint = load(folder, CPU)
    assert checkpoint.spec.tied
    assert all(p.x_scale.numel() == 1 for layer in checkpoint.weights.layers for p in layer.projections)
    want = our_logits(load(tmp_path / "plain", CPU))
    assert (our_logits(checkpoint) - want).norm() < 0.25 * want.norm()
