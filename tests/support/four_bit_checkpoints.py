"""int4 and NVFP4 checkpoints with random codes, in the names, shapes and configs of each format's library."""

import re
import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tests.support.checkpoints import edited_tensors
from tests.support.fp8_checkpoints import compressed, modelopt, modelopt_file, set_quantization
from tests.support.weights import FP8

INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
LAYERS = r".*(_proj|_mqa|\.w\d)"


def gptq(**options):
    return {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": False, **options}


def awq(**options):
    return {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", **options}


def packed_int4(inputs=None, **weights):
    return compressed(INT4 | weights, inputs, format="pack-quantized")


def packed_nvfp4(inputs=None, **weights):
    return compressed(NVFP4 | weights, inputs, format="nvfp4-pack-quantized")


def words(codes, order=range(8)):
    """Each eight of a row summed into an int32, in which nibble i holds the one at `order[i]`."""
    eights = F.pad(codes, (0, -codes.shape[1] % 8)).unflatten(1, (-1, 8))[..., list(order)]
    return (eights * 16 ** torch.arange(8)).sum(2).int().contiguous()


def gptq_tensors(codes, scales, zeros, groups, less=1):
    stored = {"qweight": words(codes).T, "qzeros": words(zeros.T - less), "scales": scales.T}
    return stored | {"g_idx": groups.int()}


def awq_tensors(codes, scales, zeros, groups):
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order), "scales": scales.T}


def compressed_tensors(codes, scales, zeros, groups):
    stored = {
        "weight_packed": words(codes),
        "weight_scale": scales,
        "weight_shape": torch.tensor(codes.shape),
    }
    return stored if (zeros == 8).all() else stored | {"weight_zero_point": words(zeros.T).T}


def random_int4(layout, shape, dtype, size=128, symmetric=False, scale_dtype=torch.float16):
    """The tensors of a module, and its values in a model of `dtype`."""
    groups = torch.arange(shape[1]) // (size or shape[1])
    codes, zeros = torch.randint(16, shape), torch.randint(16, (shape[0], groups[-1] + 1))
    scales = ((0.5 + torch.rand(zeros.shape)) / 6 / shape[1] ** 0.5).to(scale_dtype)
    zeros = torch.full_like(zeros, 8) if symmetric else zeros
    return layout(codes, scales, zeros, groups), (codes - zeros[:, groups]) * scales.to(dtype)[:, groups]


def random_nvfp4(library, shape, dtype):
    """Each module has its own global scale. It is a power of two, so that the values are exact in 16 bits."""
    codes = torch.randint(16, shape)
    scales = (1 + 3 * torch.rand(shape[0], shape[1] // 16)).to(FP8)
    scale = 2.0 ** torch.randint(-8, -5, ())
    blocks = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    real = E2M1[codes % 8] * (1 - codes // 8 * 2) * scales.float().repeat_interleave(16, 1) * scale
    if library == "modelopt":
        stored = {"weight": blocks, "weight_scale_2": scale, "input_scale": torch.rand(())}
    else:
        stored = {"weight_packed": blocks, "weight_global_scale": 1 / scale[None]}
        stored["input_global_scale"] = torch.rand(1)
    return stored | {"weight_scale": scales}, real.to(dtype)


class Format(NamedTuple):
    config: dict
    write: Callable  # from a module's shape and the model's dtype to its tensors and values


_compressed = partial(random_int4, compressed_tensors, scale_dtype=torch.bfloat16)
FOUR_BIT = {
    "gptq": Format(gptq(), partial(random_int4, gptq_tensors)),
    "gptq v2": Format(
        gptq(checkpoint_format="gptq_v2", group_size=32),
        partial(random_int4, partial(gptq_tensors, less=0), size=32),
    ),
    "gptq rows": Format(gptq(group_size=-1, desc_act=True), partial(random_int4, gptq_tensors, size=None)),
    "gptq static": Format(
        gptq(group_size=96, desc_act=True, static_groups=True), partial(random_int4, gptq_tensors, size=96)
    ),
    "awq": Format(
        awq(group_size=64, version="GEMM", zero_point=True), partial(random_int4, awq_tensors, size=64)
    ),
    "compressed int4": Format(packed_int4(actorder="weight"), partial(_compressed, symmetric=True)),
    "compressed zeros": Format(packed_int4(symmetric=False, group_size=256), partial(_compressed, size=256)),
    "compressed nvfp4": Format(packed_nvfp4(NVFP4), partial(random_nvfp4, "compressed")),
    "modelopt nvfp4": Format(modelopt("W4A16_NVFP4"), partial(random_nvfp4, "modelopt")),
    "modelopt nvfp4 file": Format(modelopt_file("NVFP4"), partial(random_nvfp4, "modelopt")),
}


def save_four_bit(plain, folder, form, modules=LAYERS, dtype=torch.bfloat16):
    """Write the checkpoint in `plain` to `folder` in 4 bits, and leave its real values in `plain`."""
    shutil.copytree(plain, folder, dirs_exist_ok=True)
    set_quantization(folder, form.config)
    with edited_tensors(plain) as real, edited_tensors(folder) as stored:
        for name in [name for name in real if re.fullmatch(rf"({modules})\.weight", name)]:
            tensors, real[name] = form.write(stored.pop(name).shape, dtype)
            stored |= {name.removesuffix("weight") + leaf: t.contiguous() for leaf, t in tensors.items()}
    return folder
