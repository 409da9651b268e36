"""int4 and NVFP4 checkpoints load with exactly the values that were stored."""

import json
import re

import pytest
import torch

from samebits import Int4Weight, Nvfp4Weight
from samebits.checkpoint import load, random_checkpoint, update
from samebits.formats import dequantize
from tests.support.asserts import assert_same_bits
from tests.support.checkpoints import (
    CPU,
    TOKENS,
    edited_tensors,
    layer_projections,
    our_logits,
    read_tensors,
    save_tiny,
    stacked_projections,
    tiny_config,
    tiny_model,
)
from tests.support.four_bit_checkpoints import (
    FOUR_BIT,
    LAYERS,
    NVFP4,
    Format,
    awq,
    gptq,
    gptq_tensors,
    packed_int4,
    packed_nvfp4,
    random_int4,
    save_four_bit,
)
from tests.support.fp8_checkpoints import PER_TOKEN, modelopt, modelopt_file, set_quantization
from tests.support.moe_checkpoints import save_mixture, split_llama4_experts
from tests.support.weights import FP8

pytestmark = pytest.mark.large
K_PROJ = "model.layers.0.self_attn.k_proj"


@pytest.fixture
def plain(tmp_path):
    return save_tiny(tmp_path / "plain", "qwen2")


@pytest.fixture
def folder(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "four bits"


def exact_dtype(form):
    """The CPU adds NVFP4's products in the order that it has for float16 weights, and not for bfloat16."""
    return torch.float16 if "nvfp4" in form else torch.bfloat16


def kinds(checkpoint):
    return [type(projection.weight) for projection in layer_projections(checkpoint.weights)]


def assert_same_model(checkpoint, plain):
    """The 16-bit model in `plain` holds the real values."""
    dtype = checkpoint.weights.embedding.dtype
    assert_same_bits(our_logits(checkpoint, TOKENS[:16]), our_logits(load(plain, CPU, dtype), TOKENS[:16]))


@pytest.mark.parametrize("form", FOUR_BIT)
def test_logits_are_those_of_the_real_values(tmp_path, folder, form):
    # The last group of `down_proj` is partial.
    plain = save_tiny(tmp_path / "plain", "qwen2", intermediate_size=336)
    checkpoint = load(save_four_bit(plain, folder, FOUR_BIT[form]), CPU, exact_dtype(form))
    assert kinds(checkpoint) == [Nvfp4Weight if "nvfp4" in form else Int4Weight] * 8
    assert_same_model(checkpoint, plain)


@pytest.mark.parametrize("form", ["gptq", "compressed int4"])
def test_float16(plain, folder, form):
    save_four_bit(plain, folder, FOUR_BIT[form], dtype=torch.float16)
    assert_same_model(load(folder, CPU, torch.float16), plain)


@pytest.mark.parametrize(
    ("family", "form"),
    [
        ("qwen3_moe", "gptq"),
        ("mixtral", "awq"),
        ("deepseek_v3", "compressed zeros"),
        ("deepseek_v3", "modelopt nvfp4"),
        ("llama4_text", "compressed nvfp4"),
    ],
)
def test_mixtures(tmp_path, folder, family, form):
    plain = split_llama4_experts(save_mixture(tmp_path / "plain", family))
    checkpoint = load(save_four_bit(plain, folder, FOUR_BIT[form]), CPU, exact_dtype(form))
    assert isinstance(checkpoint.weights.layers[1].mlp.down.weight, Int4Weight | Nvfp4Weight)
    assert_same_model(checkpoint, plain)


def test_fused_experts_are_read_only_in_16_bits(tmp_path, folder):
    plain = save_mixture(tmp_path / "plain", "llama4_text")
    save_four_bit(plain, folder, FOUR_BIT["compressed int4"], ".*self_attn.*")
    assert_same_model(load(folder, CPU), plain)
    with edited_tensors(folder) as tensors:
        tensors["model.layers.0.feed_forward.experts.gate_up_proj_weight_scale"] = torch.ones(1)
    with pytest.raises(ValueError, match="int4 experts that are fused"):
        load(folder, CPU)


@pytest.mark.parametrize(
    ("form", "options"),
    [("gptq", {"lm_head": True}), ("compressed int4", {"ignore": []}), ("modelopt nvfp4", {"ignore": []})],
)
def test_a_quantised_head(plain, folder, form, options):
    stored_as = FOUR_BIT[form]._replace(config=FOUR_BIT[form].config | options)
    checkpoint = load(save_four_bit(plain, folder, stored_as, f"{LAYERS}|lm_head"), CPU, exact_dtype(form))
    assert isinstance(checkpoint.weights.head.weight, Int4Weight | Nvfp4Weight)
    assert_same_model(checkpoint, plain)


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("gptq", {"dynamic": {"+:.*down_proj": {"bits": 8}, "-:.*mlp": {}}}),
        ("awq", {"modules_to_not_convert": ["gate_proj", "up_proj", "down_proj"]}),
        ("compressed int4", {"ignore": ["re:.*mlp"]}),
        ("modelopt nvfp4", {"ignore": ["*mlp*"]}),
    ],
)
def test_modules_are_left_in_16_bits_by_the_config_or_by_their_tensors(plain, folder, form, options):
    save_four_bit(plain, folder, FOUR_BIT[form], ".*self_attn.*")
    assert_same_model(load(folder, CPU, exact_dtype(form)), plain)
    config = tiny_config(quantization_config=FOUR_BIT[form].config | options)
    assert [kind is torch.Tensor for kind in kinds(random_checkpoint(config, CPU))] == [0, 0, 1, 1] * 2


def test_a_stack_that_is_partly_in_16_bits_is_refused(plain, folder):
    with pytest.raises(ValueError, match="must be quantised alike"):
        load(save_four_bit(plain, folder, FOUR_BIT["awq"], K_PROJ), CPU)


def test_gptq_rules_change_the_group_size(plain, folder):
    def write(shape, dtype):
        return random_int4(gptq_tensors, shape, dtype, size=32 if shape[1] == 256 else 128)

    form = Format(gptq(dynamic={"+:.*down_proj": {"group_size": 32}}), write)
    assert_same_model(load(save_four_bit(plain, folder, form), CPU), plain)


def test_biases_of_zero_are_accepted_where_the_model_has_none(plain, folder):
    with edited_tensors(save_four_bit(plain, folder, FOUR_BIT["gptq"])) as tensors:
        tensors["model.layers.0.mlp.up_proj.bias"] = torch.zeros(256, dtype=torch.float16)
    assert_same_model(load(folder, CPU), plain)
    with edited_tensors(folder) as tensors:
        tensors["model.layers.0.mlp.up_proj.bias"][7] = 1
    with pytest.raises(ValueError, match=r"up_proj\.bias is not zero"):
        load(folder, CPU)


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "NVFP4A16", "NVFP4"])
def test_what_compressed_tensors_wrote(folder, preset):
    library = pytest.importorskip("compressed_tensors")
    model, generator = tiny_model(), torch.Generator().manual_seed(0)
    config = library.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    library.quantization.apply_quantization_config(model, config)
    # Calibration belongs to another package, so the scales are drawn.
    for name, parameter in model.named_parameters():
        if name.endswith("global_scale"):
            parameter.data.uniform_(1000, 3000, generator=generator)
        elif name.endswith("weight_scale") and "NVFP4" in preset:
            parameter.data = torch.randint(60, 120, parameter.shape, generator=generator).to(FP8).float()
        elif name.endswith("weight_scale"):
            parameter.data.uniform_(0.02, 0.04, generator=generator)
        elif name.endswith("zero_point") and preset == "W4A16_ASYM":
            parameter.data.random_(-8, 8, generator=generator)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    projections = layer_projections(load(folder, CPU).weights)
    for got, want in zip(projections, stacked_projections(model.state_dict()), strict=True):
        # The library rounds NVFP4's values to bfloat16, where we keep the global scale apart.
        rtol = 2**-8 if "NVFP4" in preset else 0
        torch.testing.assert_close(dequantize(got.weight), want.float(), rtol=rtol, atol=0)
        assert got.x_scale is None


@pytest.mark.parametrize("form", ["gptq", "awq", "compressed zeros", "compressed nvfp4", "modelopt nvfp4"])
def test_the_device_unpacks_as_the_host_does(plain, folder, device, form):
    weights = load(save_four_bit(plain, folder, FOUR_BIT[form]), device).weights
    for got, want in zip(layer_projections(weights), stacked_projections(read_tensors(plain)), strict=True):
        assert torch.equal(dequantize(got.weight).cpu(), want.float())


@pytest.mark.parametrize("form", ["gptq", "compressed nvfp4"])
def test_updates_take_the_tensors_as_they_are_stored(tmp_path, plain, folder, form):
    checkpoint = load(save_four_bit(plain, folder, FOUR_BIT[form]), CPU, exact_dtype(form))
    with pytest.raises(ValueError, match=r"tensor .*_proj\.\w+ is missing"):
        update(checkpoint, read_tensors(plain))
    assert_same_model(checkpoint, plain)
    update(checkpoint, read_tensors(save_four_bit(plain, tmp_path / "new", FOUR_BIT[form])))
    assert_same_model(checkpoint, plain)


@pytest.mark.parametrize("form", ["gptq", "awq", "compressed int4", "compressed nvfp4", "modelopt nvfp4"])
def test_random_weights_keep_the_size_of_the_logits(form):
    checkpoint = random_checkpoint(tiny_config(quantization_config=FOUR_BIT[form].config), CPU)
    # They are scaled for the 4,096 columns of a large model.
    assert 0.5 < 64 * dequantize(checkpoint.weights.layers[0].mlp.down.weight).std() < 2
    assert 0.5 < our_logits(checkpoint, TOKENS[:4]).std() < 2


@pytest.mark.parametrize(
    ("form", "leaf", "value", "message"),
    [
        ("gptq", "g_idx", torch.ones(128, dtype=torch.int32), "does not put each 128 adjacent columns"),
        ("gptq", "scales", torch.full((1, 64), torch.inf), "has a scale that is not finite"),
        ("awq", "qweight", torch.zeros(64, 16, dtype=torch.int32), r"has shape \[64, 16\]"),
        ("compressed nvfp4", "weight_global_scale", torch.zeros(1), "has a scale that is not a positive"),
        ("modelopt nvfp4", "weight_scale", torch.full((64, 8), -1.0).to(FP8), "has a scale that is negative"),
    ],
)
def test_a_bad_tensor_is_named(plain, folder, form, leaf, value, message):
    with edited_tensors(save_four_bit(plain, folder, FOUR_BIT[form])) as tensors:
        tensors[f"{K_PROJ}.{leaf}"] = value
    with pytest.raises(ValueError, match=f"{K_PROJ}.{leaf} {message}"):
        load(folder, CPU)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (gptq(bits=8), "bits is 8"),
        (gptq(desc_act=True), "desc_act is True"),
        (gptq(group_size=16), "group_size is 16"),
        (gptq(checkpoint_format="marlin"), "checkpoint_format is 'marlin'"),
        (gptq(is_marlin_format=True), "is_marlin_format is True"),
        (gptq(pack_dtype="int16"), "pack_dtype is 'int16'"),
        (gptq(rotation="hadamard"), "rotation is 'hadamard'"),
        (gptq(dynamic={".*down_proj": {"bits": 3}}), "bits is 3"),
        (gptq(dynamic={"(": {}}), "malformed"),
        (awq(version="gemv"), "version is 'gemv'"),
        (awq(zero_point=False), "zero_point is False"),
        (awq(backend="llm-awq"), "backend is 'llm-awq'"),
        (packed_int4(num_bits=8), "weights.num_bits is 8"),
        (packed_int4(actorder="group"), "weights.actorder is 'group'"),
        (packed_int4(strategy="tensor"), "weights.strategy is 'tensor'"),
        (packed_int4(PER_TOKEN), "input_activations, with int4 weights"),
        (packed_int4() | {"format": "marlin-24"}, "format is 'marlin-24'"),
        (packed_int4() | {"format": "mxfp4-pack-quantized"}, "format is 'mxfp4-pack-quantized'"),
        (packed_nvfp4(group_size=32), "weights.group_size is 32"),
        (packed_nvfp4(NVFP4 | {"num_bits": 8}), "input_activations.num_bits is 8"),
        (modelopt("NVFP4", group_size=32), "group_size is 32"),
        (modelopt_file("NVFP4_AWQ"), "quant_algo is 'NVFP4_AWQ'"),
    ],
)
def test_other_schemes_are_refused_from_the_config_alone(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(tiny_config()))
    set_quantization(tmp_path, config)
    with pytest.raises(ValueError, match=message):
        load(tmp_path, CPU)


def test_quantize_is_refused_on_a_4_bit_checkpoint(plain):
    set_quantization(plain, awq())
    with pytest.raises(ValueError, match="quantize is 'int4-weights', but the checkpoint is already int4"):
        load(plain, CPU, quantize="int4-weights")


def test_quantize_rounds_the_layers_alone(plain):
    checkpoint = load(plain, CPU, quantize="int4-weights")
    assert kinds(checkpoint) == [Int4Weight] * 8
    with edited_tensors(plain) as tensors:
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors[name] = dequantize(Int4Weight.quantize(tensors[name])).bfloat16()
    assert_same_model(checkpoint, plain)


def test_quantize_rounds_experts_but_not_routers(tmp_path):
    checkpoint = load(save_mixture(tmp_path, "deepseek_v3"), CPU, quantize="int4-weights")
    with edited_tensors(tmp_path) as tensors:
        for name in [name for name in tensors if re.fullmatch(rf"{LAYERS}\.weight", name)]:
            if "kv_b_proj" not in name:
                tensors[name] = dequantize(Int4Weight.quantize(tensors[name])).bfloat16()
    assert_same_model(checkpoint, tmp_path)


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_quantize_beats_levels_that_span_the_whole_group(device, size):
    weight = (size * torch.randn(64, 128, generator=torch.Generator().manual_seed(0))).bfloat16()
    real = weight.double()
    low, step = real.amin(1, True), (real.amax(1, True) - real.amin(1, True)) / 15
    zeros = (-low / step).round()
    spanned = (((real / step).round() + zeros).clamp(0, 15) - zeros) * step
    got = dequantize(Int4Weight.quantize(weight.to(device))).cpu()
    assert (got - real).norm() < 0.97 * (spanned - real).norm()
    assert_same_bits(got, dequantize(Int4Weight.quantize(weight)))
