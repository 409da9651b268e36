"""Checkpoints that the formats' own libraries wrote."""

from types import SimpleNamespace

import pytest
import torch
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from samebits.checkpoint import load
from tests.support.checkpoints import (
    CPU,
    edited_tensors,
    layer_projections,
    read_tensors,
    save_tiny,
    stacked_projections,
    tiny_model,
)
from tests.support.fp8_checkpoints import real_values, set_quantization


def assert_rounded_from(weights, tensors):
    """e4m3 keeps 4 bits, and a library may round the quotient to bfloat16 on the way."""
    for got, want in zip(layer_projections(weights), stacked_projections(tensors), strict=True):
        assert got.weight.data.dtype == torch.float8_e4m3fn
        torch.testing.assert_close(real_values(got.weight), want.float(), rtol=2**-4 + 2**-8, atol=1e-5)


def test_transformers_fine_grained(tmp_path):
    # Its quantiser skips a matrix with partial blocks, so the keys need 128 rows.
    original = read_tensors(save_tiny(tmp_path, num_key_value_heads=4))
    config = FineGrainedFP8Config()
    quantiser = Fp8Quantize(SimpleNamespace(quantization_config=config))
    with edited_tensors(tmp_path) as tensors:
        tensors |= quantiser.convert({name: [t] for name, t in original.items() if "_proj" in name})
    set_quantization(tmp_path, config.to_dict())
    weights = load(tmp_path, CPU).weights
    assert_rounded_from(weights, original)
    assert weights.layers[0].mlp.down.x_scale == "group"


@pytest.mark.parametrize("stored_as", [torch.float8_e8m0fnu, torch.float32])
def test_ue8m0_scales(tmp_path, stored_as):
    original = read_tensors(save_tiny(tmp_path, num_key_value_heads=4))
    config = FineGrainedFP8Config(scale_fmt="ue8m0")
    quantiser = Fp8Quantize(SimpleNamespace(quantization_config=config))
    with edited_tensors(tmp_path) as tensors:
        tensors |= quantiser.convert({name: [t] for name, t in original.items() if "_proj" in name})
        tensors |= {name: t.to(stored_as) for name, t in tensors.items() if name.endswith("_scale_inv")}
    set_quantization(tmp_path, config.to_dict())
    assert_rounded_from(load(tmp_path, CPU).weights, original)


@pytest.mark.parametrize(
    ("preset", "x_scale"), [("FP8", 0.25), ("FP8_DYNAMIC", "token"), ("FP8_BLOCK", "group")]
)
def test_compressed_tensors(tmp_path, preset, x_scale):
    library = pytest.importorskip("compressed_tensors")
    model = tiny_model(intermediate_size=336)
    original = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    config = library.QuantizationConfig(
        config_groups={preset: ["Linear"]}, ignore=["lm_head"], kv_cache_scheme={"type": "float"}
    )
    library.quantization.apply_quantization_config(model, config)
    # Calibration belongs to another package. Any scales that do not clip the weights will do.
    for name, parameter in model.named_parameters():
        if name.endswith("weight_scale"):
            parameter.data.uniform_(0.002, 0.008)
        elif name.endswith("_scale"):
            parameter.data.fill_(0.25)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    weights = load(tmp_path, CPU).weights
    assert_rounded_from(weights, original)
    assert [projection.x_scale for projection in layer_projections(weights)] == [x_scale] * 8
