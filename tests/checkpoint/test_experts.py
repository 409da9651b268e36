"""Every way in which a checkpoint may hold a mixture of experts."""

import pytest
import torch
from transformers import Llama4Config, Llama4ForConditionalGeneration

from samebits import Fp8Weight
from samebits.checkpoint import load
from tests.support.asserts import assert_same_bits
from tests.support.checkpoints import CPU, edited_json, edited_tensors, read_tensors
from tests.support.fp8_checkpoints import FORMATS, SQUARE, real_values, save_fp8, set_quantization, spread
from tests.support.moe_checkpoints import (
    EXPERTS,
    mixture_config,
    save_mixture,
    save_mxfp4,
    save_unconverted,
    split_llama4_experts,
)
from tests.support.weights import FP8

# Ends inside a block of scales.
WIDTH = 144


def assert_same_experts(folder, other, dtype=torch.float32):
    """The last layer's weights are the same once rounded to `dtype`. Returns those of `folder`."""
    got, want = (load(f, CPU).weights.layers[-1].mlp for f in (folder, other))
    for field in ("router", "gate_up", "down"):
        assert_same_bits(*(real_values(getattr(x, field).weight).to(dtype) for x in (got, want)), field)
    return got


@pytest.mark.parametrize(
    ("family", "on_the_hub"),
    [
        ("granitemoe", "block_sparse_moe.input_linear.weight"),
        ("mixtral", "block_sparse_moe.experts.7.w3.weight"),
        ("qwen3_moe", "mlp.experts.7.up_proj.weight"),
        ("deepseek_v3", "mlp.experts.7.up_proj.weight"),
    ],
)
def test_the_hubs_names_and_those_in_memory_load_alike(tmp_path, family, on_the_hub):
    hub, memory = save_mixture(tmp_path / "hub", family), save_unconverted(tmp_path / "memory", family)
    assert f"model.layers.1.{on_the_hub}" in read_tensors(hub).keys() - read_tensors(memory).keys()
    assert_same_experts(hub, memory)


def test_llama4_loads_alike_fused_or_split(tmp_path):
    fused, split = (save_mixture(tmp_path / name, "llama4_text") for name in ("fused", "split"))
    experts = assert_same_experts(fused, split_llama4_experts(split))
    assert experts.shared == 1 and experts.gate_up.weight.is_contiguous()


def test_text_model_of_a_multimodal_llama4(tmp_path):
    sizes = (
        "hidden_size",
        "intermediate_size",
        "vision_output_dim",
        "projector_input_dim",
        "projector_output_dim",
    )
    vision = {**dict.fromkeys(sizes, 16), "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    config = Llama4Config(
        text_config=mixture_config("llama4_text", eos_token_id=[5, 6]), vision_config=vision
    )
    model = Llama4ForConditionalGeneration(config).bfloat16()
    model.save_pretrained(tmp_path / "whole")
    model.language_model.save_pretrained(tmp_path / "text")
    assert_same_experts(tmp_path / "whole", tmp_path / "text")
    (tmp_path / "whole" / "generation_config.json").unlink()
    assert load(tmp_path / "whole", CPU).stop_tokens == {5, 6}


def test_only_the_stated_prediction_layers_are_skipped(tmp_path):
    with edited_tensors(save_mixture(tmp_path, "deepseek_v3")) as tensors:
        tensors["model.layers.2.eh_proj.weight"] = torch.ones(1)
    with edited_json(tmp_path / "config.json") as config:
        config.pop("num_mtp_layers", None)
        config["num_nextn_predict_layers"] = 1
    assert len(load(tmp_path, CPU).weights.layers) == 2
    with edited_json(tmp_path / "config.json") as config:
        config["num_nextn_predict_layers"] = 0
    with pytest.raises(ValueError, match=r"no place for: model\.layers\.2\.eh_proj"):
        load(tmp_path, CPU)


@pytest.mark.parametrize(
    ("family", "name", "value", "message"),
    [
        ("mixtral", "block_sparse_moe.experts.0.w1.weight", None, "no tensor {}"),
        ("mixtral", "block_sparse_moe.experts.8.w1.weight", torch.ones(1), "no place for: {}"),
        ("gpt_oss", "self_attn.sinks", None, "no tensor {}"),
        ("gpt_oss", "mlp.experts.down_proj", torch.ones(8, 128, 256), r"{} has shape \[8, 128, 256\]"),
        ("deepseek_v3", "mlp.gate.e_score_correction_bias", None, "no tensor {}"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, family, name, value, message):
    name = f"model.layers.1.{name}"
    with edited_tensors(save_mixture(tmp_path, family)) as tensors:
        tensors[name] = value
        if value is None:
            del tensors[name]
    with pytest.raises(ValueError, match=message.format(name)):
        load(tmp_path, CPU)


@pytest.mark.parametrize(
    ("form", "x_scale"),
    [
        ("fine-grained", "group"),
        ("fine-grained static", "token"),
        ("compressed weights", None),
        ("compressed static", "token"),
        ("modelopt", "token"),
    ],
)
def test_fp8_experts_hold_the_stored_values(tmp_path, form, x_scale):
    plain = save_mixture(tmp_path / "plain", "deepseek_v3", moe_intermediate_size=WIDTH)
    folder = save_fp8(plain, tmp_path / "fp8", FORMATS[form], ".*(_proj|_mqa)")
    experts, real = load(folder, CPU).weights.layers[1].mlp, read_tensors(plain)
    modules = [*(f"experts.{index}" for index in range(EXPERTS)), "shared_experts"]
    for projection, parts in ((experts.gate_up, ("gate", "up")), (experts.down, ("down",))):
        want = [torch.cat([real[f"model.layers.1.mlp.{m}.{p}_proj.weight"] for p in parts]) for m in modules]
        assert_same_bits(real_values(projection.weight), torch.stack(want))
        assert projection.x_scale == x_scale
    assert experts.router.weight.dtype == torch.bfloat16


def test_wide_fp8_shared_expert_runs_apart(tmp_path):
    plain = save_mixture(tmp_path / "plain", "deepseek_v3", moe_intermediate_size=WIDTH, n_shared_experts=2)
    layer = load(
        save_fp8(plain, tmp_path / "fp8", FORMATS["fine-grained"], ".*(_proj|_mqa)"), CPU
    ).weights.layers[1]
    assert (layer.mlp.shared, len(layer.mlp.down.weight.data)) == (0, EXPERTS)
    want = read_tensors(plain)["model.layers.1.mlp.shared_experts.down_proj.weight"]
    assert_same_bits(real_values(layer.mlp.shared_mlp.down.weight), want)


def fine_grained_blocks(name, shape):
    grids = torch.rand(EXPERTS, *(-(-size // 128) for size in shape[1:]))
    return {f"{name}_scale_inv": grids}, torch.stack([spread(grid, SQUARE, shape[1:]) for grid in grids])


def fine_grained_tensors(name, shape):
    scales = torch.rand(EXPERTS, 2 if "gate" in name else 1, 1)
    stored = {f"{name}_scale_inv": scales, f"{name}_activation_scale": torch.ones(EXPERTS)}
    return stored, scales.repeat_interleave(shape[1] // scales.shape[1], 1)


def modelopt_tensor(name, shape):
    scale = torch.rand(())
    return {f"{name}_weight_scale": scale, f"{name}_input_scale": torch.ones(())}, scale


def modelopt_columns(name, shape):
    scales = torch.rand(EXPERTS, 1, shape[2])
    return {f"{name}_weight_scale": scales}, scales


@pytest.mark.parametrize(
    ("family", "form", "scaling"),
    [
        ("mixtral", "fine-grained", fine_grained_blocks),
        ("mixtral", "fine-grained static", fine_grained_tensors),
        ("llama4_text", "modelopt", modelopt_tensor),
        ("gpt_oss", "modelopt dynamic", modelopt_columns),
    ],
)
def test_fused_fp8_experts_hold_the_stored_values(tmp_path, family, form, scaling):
    plain = save_unconverted(tmp_path / "plain", family, intermediate_size=WIDTH)
    folder = save_fp8(plain, tmp_path / "fp8", FORMATS[form])
    with edited_tensors(plain) as real, edited_tensors(folder) as stored:
        for name in [name for name in real if name.endswith("_proj")]:
            scales, factors = scaling(name, real[name].shape)
            stored |= {name: torch.randn(real[name].shape).to(FP8), **scales}
            real[name] = stored[name].float() * factors
    assert isinstance(assert_same_experts(folder, plain, torch.bfloat16).down.weight, Fp8Weight)


def test_fused_experts_that_a_writer_passed_over_stay_16_bit(tmp_path):
    plain = save_mixture(tmp_path / "plain", "granitemoe")
    experts = assert_same_experts(save_fp8(plain, tmp_path / "fp8", FORMATS["compressed dynamic"]), plain)
    assert (experts.down.weight.dtype, experts.down.x_scale) == (torch.bfloat16, None)


def test_quantize_leaves_the_router_alone(tmp_path):
    layer = load(
        save_mixture(tmp_path, "deepseek_v3", n_shared_experts=2), CPU, quantize="fp8"
    ).weights.layers[1]
    assert layer.mlp.router.weight.dtype == torch.bfloat16
    for projection in (layer.mixer.query, layer.mixer.out, layer.mlp.gate_up, layer.mlp.down):
        assert (projection.weight.scale.shape, projection.x_scale) == (
            (*projection.weight.shape[:-1], 1),
            "token",
        )


def test_mxfp4_is_not_quantised_again_or_read_without_its_config(tmp_path):
    folder = save_mxfp4(save_mixture(tmp_path / "plain", "gpt_oss"), tmp_path / "mxfp4")
    with pytest.raises(ValueError, match="already MXFP4"):
        load(folder, CPU, quantize="fp8")
    set_quantization(folder, {})
    with pytest.raises(ValueError, match=r"no tensor model\.layers\.0\.mlp\.experts\.gate_up_proj,"):
        load(folder, CPU)
