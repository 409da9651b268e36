"""The decoder's layers and its cache."""

import pytest
import torch

from samebits.checkpoint import random_checkpoint
from samebits.models.cache import PAGE_SIZE, page_bytes
from tests.support.checkpoints import CPU, new_decoder
from tests.support.moe_checkpoints import (
    mixture_config,
)

pytestmark = pytest.mark.large


def decoder_of(family, **options):
    checkpoint = random_checkpoint(mixture_config(family, **options), CPU)
    return new_decoder(checkpoint, 1)


@pytest.mark.parametrize(
    ("family", "options", "want"),
    [
        ("mixtral", {}, [3]),
        ("gpt_oss", {}, [2, 3]),
        ("deepseek_v3", {}, [0, 3]),
        ("llama4_text", {"no_rope_layers": [1, 1, 1, 0], "interleave_moe_layer_step": 2}, [1, 2, 3]),
    ],
)
def test_distinct_layers_has_one_layer_of_each_kind(family, options, want):
    assert decoder_of(family, num_hidden_layers=4, **options).distinct_layers() == want


def test_the_latent_cache_holds_one_head_once():
    decoder = decoder_of("deepseek_v3")
    storages = {
        t.untyped_storage().data_ptr(): t.untyped_storage().nbytes()
        for c in decoder.cache.layers.values()
        for t in c[:2]
    }
    assert sum(storages.values()) == page_bytes(decoder.spec, torch.bfloat16) == 2 * PAGE_SIZE * (64 + 16) * 2
