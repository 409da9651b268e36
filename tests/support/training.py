"""Tiny models of every family for training, with float32 master weights or LoRA adapters on request."""

import pytest
import torch

from tests.support.checkpoints import FAMILIES, tiny_model
from tests.support.moe_checkpoints import MIXTURES

EVERY_FAMILY = [*FAMILIES, *MIXTURES]
_OPTIONS = {"llama": {"tie_word_embeddings": True}, "mistral": {"sliding_window": 8}, **MIXTURES}


def trainable(family="llama", dtype=torch.bfloat16, **overrides):
    options = {"eos_token_id": None, "pad_token_id": None, **_OPTIONS.get(family, {}), **overrides}
    return tiny_model(family, dtype, **options).train()


def with_lora(model, **options):
    """Unlike new adapters, these change the model."""
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(**{"r": 8, "lora_alpha": 12, "target_modules": "all-linear"} | options)
    model, generator = peft.get_peft_model(model, config), torch.Generator().manual_seed(1)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.copy_(0.05 * torch.randn(parameter.shape, generator=generator))
    return model
