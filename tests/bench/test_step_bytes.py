"""The floor of a whole model's step."""

import pytest

from samebits.bench.models import step_bytes
from samebits.bench.shapes import SHAPES
from samebits.checkpoint import random_checkpoint
from samebits.checkpoint.config import read_spec
from tests.support.checkpoints import CPU
from tests.support.moe_checkpoints import mixture_config

HEAD, ATTENTION, ROUTER, EXPERT = 2 * 320 * 128, 2 * 384 * 128, 2 * 8 * 128, 3 * 256 * 128
TOKEN = 2 * 2 * 64  # in one layer's cache


def read(family, batch, **options):
    checkpoint = random_checkpoint(mixture_config(family, **options), CPU)
    return step_bytes(checkpoint.spec, checkpoint.weights, batch, 40)


@pytest.mark.parametrize(("batch", "visited"), [(1, 2), (2, 3.5), (256, 8)])
def test_only_the_expected_experts_count(batch, visited):
    assert read("mixtral", batch) == HEAD + 2 * (
        ATTENTION + ROUTER + visited * 2 * EXPERT + batch * 40 * TOKEN
    )


def test_windows_chunks_shared_experts_and_mxfp4():
    rest = HEAD + 2 * (ATTENTION + ROUTER) + (8 + 40) * TOKEN
    assert read("llama4_text", 1) == rest + 2 * 2 * 2 * EXPERT
    # Each of an expert's rows also has a float32 scale.
    mxfp4 = EXPERT * 17 / 32 + 4 * (2 * 256 + 128)
    assert read("gpt_oss", 1, quantization_config={"quant_method": "mxfp4"}) == rest + 2 * 2 * mxfp4


@pytest.mark.parametrize(("name", "billions"), [("qwen3-30b-a3b", 29.0), ("gpt-oss-20b", 19.1)])
def test_shapes_have_their_namesakes_experts(name, billions):
    spec = read_spec(SHAPES[name])
    routed = [layer.mlp for layer in spec.layers if layer.mlp.mixture]
    assert round(sum(3 * spec.hidden * mlp.width * mlp.experts for mlp in routed) / 1e9, 1) == billions
