"""FP8 checkpoints with the names, shapes and configs that each format's own library writes."""

import json
import re
import shutil
from typing import NamedTuple

import torch

from samebits import Fp8Weight
from tests.support.checkpoints import edited_json, edited_tensors
from tests.support.weights import FP8

E4M3 = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False}
STATIC = {**E4M3, "strategy": "tensor"}
CHANNEL = {**E4M3, "strategy": "channel"}
BLOCK = {**E4M3, "strategy": "block", "block_structure": [128, 128]}
PER_TOKEN = {**E4M3, "strategy": "token", "dynamic": True}
PER_GROUP = {**E4M3, "strategy": "group", "group_size": 128, "dynamic": True}


def fine_grained(**options):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128], **options}


def compressed(weights, inputs=None, **options):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        **options,
    }


def modelopt(algorithm, **options):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"], **options}


def modelopt_file(algorithm, excluded=("lm_head",)):
    return {"quantization": {"quant_algo": algorithm, "exclude_modules": list(excluded)}}


class Format(NamedTuple):
    config: dict
    block: tuple[int | None, int | None]  # None spans the dimension
    x_scale: str | None
    scale_shape: tuple[str, ...] = ("rows", "columns")  # of the stored grid; other words stand for 1
    weight_scale: str = "weight_scale"
    input_scale: str = "input_scale"


WHOLE, ROW, SQUARE = (None, None), (1, None), (128, 128)
FORMATS = {
    "fine-grained": Format(fine_grained(), SQUARE, "group", weight_scale="weight_scale_inv"),
    "fine-grained static": Format(
        fine_grained(activation_scheme="static", weight_block_size=None),
        WHOLE,
        "static",
        (),
        "weight_scale_inv",
        "activation_scale",
    ),
    "compressed static": Format(compressed(STATIC, STATIC), WHOLE, "static", ("one",)),
    "compressed dynamic": Format(compressed(CHANNEL, PER_TOKEN), ROW, "token"),
    "compressed block": Format(compressed(BLOCK, PER_GROUP), SQUARE, "group"),
    "compressed weights": Format(compressed(CHANNEL), ROW, None),
    "compressed groups": Format(compressed({**PER_GROUP, "dynamic": False}), (1, 128), None),
    "modelopt": Format(modelopt("FP8"), WHOLE, "static", ()),
    "modelopt file": Format(modelopt_file("FP8"), WHOLE, "static", ()),
    "modelopt dynamic": Format(modelopt("FP8_PER_CHANNEL_PER_TOKEN"), ROW, "token", ("rows",)),
    "modelopt block": Format(modelopt("FP8_PB_WO"), SQUARE, None, ("rows", "one", "columns", "one")),
}


def set_quantization(folder, config):
    if "quantization" in config:
        (folder / "hf_quant_config.json").write_text(json.dumps(config))
    else:
        with edited_json(folder / "config.json") as content:
            content["quantization_config"] = config


def spread(grid, block, shape):
    """A grid of scales, as one scale to an element."""
    rows, columns = (torch.arange(size) // (span or size) for size, span in zip(shape, block, strict=True))
    return grid[rows][:, columns]


def real_values(weight):
    """A loaded weight, or those of all experts, in float32."""
    if isinstance(weight, torch.Tensor):
        return weight.float().cpu()
    if weight.data.dim() == 3:
        each = zip(weight.data, weight.scale, strict=True)
        return torch.stack([real_values(Fp8Weight(*pair, weight.block)) for pair in each])
    return weight.data.cpu().float() * spread(weight.scale.cpu(), weight.block or ROW, weight.shape)


def rounded(x, scale):
    return ((x.float() / scale).clamp(-448, 448).to(FP8).float() * scale).to(x.dtype)


def rounded_by_span(x, span=None):
    """x as FP8 holds it, with a scale for every `span` columns or for each row."""
    spans = x.unflatten(-1, (-1, span or x.shape[-1]))
    return rounded(spans, spans.abs().amax(-1, keepdim=True).float().clamp(min=1e-30) / 448).flatten(-2)


def save_fp8(plain, folder, form, modules=r".*_proj"):
    """Write the checkpoint in `plain` to `folder` as FP8, and leave its dequantised weights in `plain`."""
    shutil.copytree(plain, folder)
    set_quantization(folder, form.config)
    with edited_tensors(plain) as real, edited_tensors(folder) as stored:
        for module in [
            name.removesuffix(".weight") for name in real if re.fullmatch(rf"({modules})\.weight", name)
        ]:
            weight = real[f"{module}.weight"].float()
            rows, columns = (
                -(-size // (span or size)) for size, span in zip(weight.shape, form.block, strict=True)
            )
            # Scales differ widely, so that one in the wrong place shows.
            grid = weight.abs().max() / 448 * (1 + 7 * torch.rand(rows, columns))
            scales = spread(grid, form.block, weight.shape)
            stored[f"{module}.weight"] = (weight / scales).to(FP8)
            real[f"{module}.weight"] = stored[f"{module}.weight"].float() * scales
            shape = [{"rows": rows, "columns": columns}.get(word, 1) for word in form.scale_shape]
            stored[f"{module}.{form.weight_scale}"] = grid.view(shape)
            if form.x_scale == "static":
                stored[f"{module}.{form.input_scale}"] = (1 + torch.rand(shape)) / 16
    return folder
