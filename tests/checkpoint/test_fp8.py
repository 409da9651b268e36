"""FP8 checkpoints load with exactly the values that were stored."""

import pytest
import torch

from samebits import Fp8Weight
from samebits.checkpoint import load
from tests.support.asserts import assert_same_bits
from tests.support.checkpoints import (
    CPU,
    edited_tensors,
    layer_projections,
    read_tensors,
    save_tiny,
    stacked_projections,
)
from tests.support.fp8_checkpoints import (
    BLOCK,
    CHANNEL,
    FORMATS,
    PER_GROUP,
    PER_TOKEN,
    ROW,
    STATIC,
    Format,
    compressed,
    fine_grained,
    modelopt,
    modelopt_file,
    real_values,
    save_fp8,
    set_quantization,
)

K_PROJ = "model.layers.1.self_attn.k_proj"


@pytest.fixture
def plain(tmp_path):
    # The keys' 64 rows and the MLP's 336 end inside a block, and so do the down projection's columns.
    return save_tiny(tmp_path / "plain", intermediate_size=336)


def assert_holds(weights, plain):
    for got, want in zip(layer_projections(weights), stacked_projections(read_tensors(plain)), strict=True):
        assert_same_bits(real_values(got.weight), want.float())


def quantised(weights):
    return [isinstance(projection.weight, Fp8Weight) for projection in layer_projections(weights)]


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_values_and_input_scaling(plain, tmp_path, form):
    weights = load(save_fp8(plain, tmp_path / "fp8", form), CPU).weights
    assert_holds(weights, plain)
    assert weights.head.weight.dtype == torch.bfloat16
    for projection in layer_projections(weights):
        assert projection.weight.data.is_contiguous()
        assert projection.weight.scale.dtype == torch.float32
        if form.x_scale == "static":
            assert (projection.x_scale.shape, projection.x_scale.dtype) == ((), torch.float32)
        else:
            assert projection.x_scale == form.x_scale


def test_blocks_are_only_as_low_as_the_parts_need(plain, tmp_path):
    weights = load(save_fp8(plain, tmp_path / "fp8", FORMATS["fine-grained"]), CPU).weights
    assert [p.weight.block for p in layer_projections(weights)[:4]] == [
        (64, 128),
        (128, 128),
        (16, 128),
        (128, 128),
    ]


def test_stacked_parts_take_the_largest_input_scale(plain, tmp_path):
    folder = save_fp8(plain, tmp_path / "fp8", FORMATS["modelopt"])
    with edited_tensors(folder) as tensors:
        tensors[f"{K_PROJ}.input_scale"].fill_(3)
    assert load(folder, CPU).weights.layers[1].mixer.qkv.x_scale == 3


@pytest.mark.parametrize(
    ("form", "config"),
    [
        ("fine-grained", fine_grained(modules_to_not_convert=["model.layers.1.mlp"])),
        ("fine-grained", fine_grained(ignored_layers=["model.layers.1.mlp"])),
        (
            "compressed weights",
            compressed(CHANNEL, ignore=[r"re:.*\.1\.mlp\.[gu]", "model.layers.1.mlp.down_proj"]),
        ),
        ("modelopt", modelopt("FP8", ignore=["model.layers.1.mlp*"])),
        ("modelopt", modelopt_file("FP8", ["model.layers.1.mlp*"])),
    ],
)
def test_exempt_modules_stay_16_bit(plain, tmp_path, form, config):
    folder = save_fp8(
        plain, tmp_path / "fp8", FORMATS[form]._replace(config=config), r".*(\.0\.|attn).*_proj"
    )
    weights = load(folder, CPU).weights
    assert quantised(weights) == [True] * 6 + [False] * 2
    assert weights.layers[1].mlp.down.x_scale is None
    assert_holds(weights, plain)


def test_the_most_specific_target_wins(plain, tmp_path):
    config = compressed(CHANNEL)
    config["config_groups"] |= {
        "pattern": {"targets": ["re:.*down_proj"], "weights": CHANNEL, "input_activations": PER_TOKEN},
        "name": {
            "targets": ["model.layers.1.mlp.down_proj"],
            "weights": CHANNEL,
            "input_activations": PER_GROUP,
        },
    }
    weights = load(save_fp8(plain, tmp_path / "fp8", Format(config, ROW, None)), CPU).weights
    assert [p.x_scale for p in layer_projections(weights)] == [
        None,
        None,
        None,
        "token",
        None,
        None,
        None,
        "group",
    ]


def test_a_quantised_head_holds_the_stored_values(plain, tmp_path):
    form = Format(compressed(CHANNEL, ignore=[]), ROW, None)
    head = load(save_fp8(plain, tmp_path / "fp8", form, ".*_proj|lm_head"), CPU).weights.head
    assert_same_bits(real_values(head.weight), read_tensors(plain)["lm_head.weight"])


@pytest.mark.parametrize("leaf", ["k_scale", "v_scale", "kv_scale", "k_proj.k_scale", "v_proj.v_scale"])
def test_cache_scales_are_accepted(plain, tmp_path, leaf):
    folder = save_fp8(plain, tmp_path / "fp8", FORMATS["modelopt"])
    with edited_tensors(folder) as tensors:
        tensors[f"model.layers.0.self_attn.{leaf}"] = torch.tensor(0.5)
    assert_holds(load(folder, CPU).weights, plain)


@pytest.mark.parametrize(
    ("leaf", "value", "message"),
    [
        ("weight_scale", torch.ones(64, 1), r"has shape \[64, 1\]; the config calls for \[1, 1\]"),
        ("weight_scale", torch.tensor(torch.nan), "has a scale that is not"),
        ("weight_scale", torch.tensor(1, dtype=torch.uint8), "has dtype torch.uint8"),
        ("input_scale", torch.tensor(0.0), "has a scale that is not"),
        ("weight", torch.ones(64, 128).to(torch.float8_e5m2), "has dtype torch.float8_e5m2"),
    ],
)
def test_a_bad_tensor_is_named(plain, tmp_path, leaf, value, message):
    folder = save_fp8(plain, tmp_path / "fp8", FORMATS["modelopt"])
    with edited_tensors(folder) as tensors:
        tensors[f"{K_PROJ}.{leaf}"] = value
    with pytest.raises(ValueError, match=f"{K_PROJ}.{leaf} {message}"):
        load(folder, CPU)


def test_fp8_values_are_not_read_without_their_config(plain, tmp_path):
    folder = save_fp8(plain, tmp_path / "fp8", FORMATS["modelopt file"])
    (folder / "hf_quant_config.json").unlink()
    with pytest.raises(ValueError, match=r"q_proj\.weight has dtype torch\.float8_e4m3fn"):
        load(folder, CPU)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        (fine_grained(fmt="e5m2"), "fmt is 'e5m2'"),
        (fine_grained(scale_fmt="ue4m3"), "scale_fmt is 'ue4m3'"),
        (fine_grained(weight_block_size=[128, 64]), "with dynamic inputs, is 64"),
        (fine_grained(weight_block_size=[0, 128]), r"weight_block_size is \[0, 128\]"),
        (compressed(CHANNEL, format="int-quantized"), "format is 'int-quantized'"),
        (compressed({**CHANNEL, "type": "int"}), "weights.type is 'int'"),
        (compressed({**CHANNEL, "num_bits": 4}), "weights.num_bits is 4"),
        (compressed({**CHANNEL, "symmetric": False}), "weights.symmetric is False"),
        (compressed({**BLOCK, "block_structure": [16, 16]}), "block_structure width is 16"),
        (compressed(CHANNEL, {**STATIC, "dynamic": True}), "dynamic input_activations.strategy is 'tensor'"),
        (compressed(CHANNEL, {**PER_GROUP, "group_size": 64}), "group_size is 64"),
        (compressed(CHANNEL, sparsity_config={"format": "sparse-24-bitmask"}), "'sparse-24-bitmask'"),
        (compressed(CHANNEL, transform_config={"config_groups": {"u": {}}}), "transform_config is"),
        (compressed(CHANNEL, ignore=[K_PROJ]), f"{K_PROJ}.* must be quantised alike"),
        (compressed(CHANNEL, ignore=["re:("]), "malformed"),
        (modelopt("MXFP8"), "quant_algo is 'MXFP8'"),
        (modelopt_file("W4A8_AWQ"), "quant_algo is 'W4A8_AWQ'"),
    ],
)
def test_other_schemes_are_refused_from_the_config_alone(plain, config, message):
    (plain / "model.safetensors").unlink()
    set_quantization(plain, config)
    with pytest.raises(ValueError, match=message):
        load(plain, CPU)


@pytest.mark.parametrize(("mode", "x_scale"), [("fp8", "token"), ("fp8-weights", None)])
def test_quantize_covers_the_layers_alone(plain, mode, x_scale):
    weights = load(plain, CPU, quantize=mode).weights
    assert weights.embedding.dtype == weights.head.weight.dtype == torch.bfloat16
    for projection in layer_projections(weights):
        assert projection.weight.scale.shape == (projection.weight.shape[0], 1)
        assert projection.x_scale == x_scale


def test_quantize_is_refused_on_an_fp8_checkpoint(plain):
    set_quantization(plain, fine_grained())
    with pytest.raises(ValueError, match="quantize is 'fp8', but the checkpoint is already FP8"):
        load(plain, CPU, quantize="fp8")
