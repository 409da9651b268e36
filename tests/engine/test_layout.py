"""What fits in a cache of a given size, for the shapes of real models."""

import pytest
import torch

from samebits.bench.shapes import SHAPES
from samebits.checkpoint import random_checkpoint
from samebits.checkpoint.config import read_spec
from samebits.engine.drafters.lookup import Lookup
from samebits.engine.layout import CachePlan
from samebits.engine.request import Request, SamplingParams
from samebits.engine.scheduler import Decode, Scheduler
from samebits.models.cache import PAGE_SIZE, layer_groups, store_spec
from tests.support.checkpoints import CPU, tiny_config
from tests.support.engines import assert_alone_batched_and_rescored_agree

GPT_OSS, LLAMA = SHAPES["gpt-oss-20b"], SHAPES["llama-3.1-8b"]
MISTRAL = {
    **LLAMA,
    "model_type": "mistral",
    "architectures": ["MistralForCausalLM"],
    "sliding_window": 4096,
    "max_position_embeddings": 32768,
}


def lay_out(config, nbytes, lookup=False):
    spec = read_spec(config)
    drafter = Lookup.store if lookup else None
    plan = CachePlan(store_spec(spec, torch.bfloat16), drafter, spec.context, 256)
    layout = plan.lay_out(nbytes // plan.unit_bytes)
    assert layout.nbytes <= nbytes
    return layout


def sequences_that_fit(pool, length):
    """How many sequences of one caller the scheduler prefills before it has to decode."""
    scheduler = Scheduler(pool, 256, 8192)
    for token in range(256):
        scheduler.add(Request([token] * (length - 8), SamplingParams(), 8))
    while not isinstance(step := scheduler.next_step(), Decode):
        pass
    return len(step.requests)


@pytest.mark.parametrize("lookup", [False, True])
@pytest.mark.parametrize(("config", "context", "sequences"), [(GPT_OSS, 86000, 2), (MISTRAL, 32768, 3)])
def test_windows_let_more_fit_in_2_gib(config, context, sequences, lookup):
    layout = lay_out(config, 2 << 30, lookup)
    assert layout.pool.pages * PAGE_SIZE < 0.51 * context
    assert layout.context >= context
    assert sequences_that_fit(layout.pool, 32768) == sequences


@pytest.mark.parametrize("lookup", [False, True])
def test_a_model_with_full_attention_has_one_table(lookup):
    layout = lay_out(LLAMA, 1 << 28, lookup)
    assert len(layout.pool.groups) == 1 and not layout.pool.windowed
    assert layout.context == layout.pool.pages * PAGE_SIZE


@pytest.mark.parametrize(("layers", "sizes"), [(34, [5] * 5 + [4, 5]), (26, [4] * 5 + [2, 4]), (48, [8] * 6)])
def test_a_few_unused_layers_spare_gemma_a_table_for_each_layer(layers, sizes):
    config = tiny_config("gemma3_text", num_hidden_layers=layers, layer_types=None)
    assert [len(group.layers) for group in layer_groups(read_spec(config))] == sizes
    if layers == 26:
        assert_alone_batched_and_rescored_agree(random_checkpoint(config, CPU), None)
