"""New values for the weights of a loaded checkpoint."""

import pytest
import torch

from samebits.checkpoint import load, update
from tests.support.checkpoints import (
    CPU,
    FAMILIES,
    TOKENS,
    our_logits,
    read_tensors,
    save_tiny,
    shuffle_tensors,
)
from tests.support.fp8_checkpoints import FORMATS, save_fp8
from tests.support.moe_checkpoints import MIXTURES, save_mixture, save_mxfp4

pytestmark = pytest.mark.large
KEYS = "model.layers.1.self_attn.k_proj.weight"


@pytest.mark.parametrize("form", [*MIXTURES, "tied", "biases", "fp8", "int4-weights", "mxfp4", *FORMATS])
def test_every_form_of_checkpoint_updates(tmp_path, form):
    if form in MIXTURES:
        folder = save_mixture(tmp_path, form)
    elif form in FORMATS:
        save_fp8(save_tiny(tmp_path / "plain"), folder := tmp_path / "fp8", FORMATS[form])
    elif form == "mxfp4":
        folder = save_mxfp4(save_mixture(tmp_path / "plain", "gpt_oss"), tmp_path / form)
    else:
        folder = save_tiny(
            tmp_path, "qwen2" if form == "biases" else "llama", tie_word_embeddings=form == "tied"
        )
    quantize = form if form in ("fp8", "int4-weights") else None
    checkpoint = load(folder, CPU, quantize=quantize)
    before = our_logits(checkpoint)
    update(checkpoint, shuffle_tensors(folder))
    after = our_logits(checkpoint)
    assert torch.equal(after, our_logits(load(folder, CPU, quantize=quantize))) and not torch.equal(
        after, before
    )


@pytest.mark.parametrize("quantize", [None, "fp8", "int4-weights"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_updates_its_norms_and_then_the_rest(tmp_path, family, quantize):
    checkpoint = load(save_tiny(tmp_path, family), CPU, quantize=quantize)
    seen = [our_logits(checkpoint, TOKENS[:4])]
    for only in ("norm", ""):
        update(checkpoint, shuffle_tensors(tmp_path, only))
        seen.append(our_logits(checkpoint, TOKENS[:4]))
        assert torch.equal(seen[-1], our_logits(load(tmp_path, CPU, quantize=quantize), TOKENS[:4]))
        assert not torch.equal(seen[-1], seen[-2])


def test_tensors_that_are_stored_as_one_must_come_together(tmp_path):
    checkpoint = load(save_tiny(tmp_path, tie_word_embeddings=True), CPU, quantize="fp8")
    tensors = read_tensors(tmp_path)
    with pytest.raises(ValueError, match=r"q_proj\.weight is missing"):
        update(checkpoint, {KEYS: tensors[KEYS]})
    with pytest.raises(ValueError, match="lm_head differs"):
        update(checkpoint, tensors | {"lm_head.weight": -tensors["model.embed_tokens.weight"]})
    update(checkpoint, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
