"""Tiny mixtures of experts, and a comparison with transformers that near ties in a router cannot upset."""

import shutil
from unittest import mock

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import samebits as sb
from samebits.models.layers import mixture
from tests.support.asserts import assert_as_accurate
from tests.support.checkpoints import (
    GRANITE,
    HYBRID,
    TINY,
    TOKENS,
    YARN,
    edited_tensors,
    our_logits,
    save_tiny,
    tiny_config,
    tiny_model,
)
from tests.support.fp8_checkpoints import set_quantization

EXPERTS, WIDTH = 8, TINY["intermediate_size"]
_LOCAL = {"num_local_experts": EXPERTS, "num_experts_per_tok": 2}
_LATENT = {
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": WIDTH,
    "num_key_value_heads": TINY["num_attention_heads"],
    "q_lora_rank": 128,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
}
# Every option that is easy to miss is set so that missing it shows in 48 tokens.
MIXTURES = {
    "granitemoe": _LOCAL | GRANITE,
    "mixtral": _LOCAL,
    "qwen3_moe": {
        "num_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": WIDTH,
        "norm_topk_prob": True,
    },
    "qwen3_5_moe_text": {
        **HYBRID,
        "num_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": WIDTH,
        "shared_expert_intermediate_size": WIDTH,
    },
    "gpt_oss": {
        **_LOCAL,
        "head_dim": 32,
        "sliding_window": 8,
        "rope_parameters": {**YARN, "truncate": False},
    },
    "llama4_text": {
        **_LOCAL,
        "num_experts_per_tok": 1,
        "head_dim": 32,
        "intermediate_size_mlp": WIDTH,
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 32,
        "floor_scale": 8,
        "attn_scale": 0.5,
    },
    "deepseek_v3": {
        **_LATENT,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "rope_parameters": {**YARN, "mscale": 0.7, "mscale_all_dim": 1.3},
    },
    "glm4_moe_lite": _LATENT,
}


def mixture_config(family, **overrides):
    return tiny_config(family, **MIXTURES[family] | overrides)


def save_mixture(folder, family, **overrides):
    return save_tiny(folder, family, **MIXTURES[family] | overrides)


def save_unconverted(folder, family, **overrides):
    """With the names and shapes that transformers holds in memory, where experts are always fused."""
    tiny_model(family, **MIXTURES[family] | overrides).save_pretrained(folder, save_original_format=False)
    return folder


def split_llama4_experts(folder):
    """As compressed-tensors stores them: a module to an expert."""
    with edited_tensors(folder) as tensors:
        for root in [
            name.removesuffix(".gate_up_proj") for name in tensors if name.endswith(".gate_up_proj")
        ]:
            stacks = (*tensors.pop(f"{root}.gate_up_proj").chunk(2, 2), tensors.pop(f"{root}.down_proj"))
            for part, stack in zip(("gate", "up", "down"), stacks, strict=True):
                tensors |= {f"{root}.{i}.{part}_proj.weight": m.T.contiguous() for i, m in enumerate(stack)}
    return folder


def fuse_llama4_experts(folder):
    def stack(root, part):
        return torch.stack([tensors.pop(f"{root}.{i}.{part}_proj.weight").T for i in range(EXPERTS)])

    with edited_tensors(folder) as tensors:
        for root in {name.split(".experts.")[0] + ".experts" for name in tensors if ".experts." in name}:
            tensors[f"{root}.gate_up_proj"] = torch.cat([stack(root, "gate"), stack(root, "up")], 2)
            tensors[f"{root}.down_proj"] = stack(root, "down")
    return folder


def save_mxfp4(plain, folder):
    """Write the gpt-oss in `plain` to `folder` with MXFP4 experts, and leave their real values in `plain`."""
    shutil.copytree(plain, folder)
    exempt = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    set_quantization(folder, {"quant_method": "mxfp4", "modules_to_not_convert": exempt})
    with edited_tensors(plain) as real, edited_tensors(folder) as stored:
        for name in [name for name in real if name.endswith("_proj")]:
            count, columns, rows = stored.pop(name).shape
            blocks = torch.randint(256, (count, rows, columns // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            real[name] = convert_moe_packed_tensors(blocks, scales)
    return folder


def logits_and_routes(checkpoint, tokens=TOKENS):
    """Our logits, and the experts that each routed layer chose."""
    routes = []

    def route(*args, **options):
        weights, ids = sb.route(*args, **options)
        routes.append(ids.long().cpu())
        return weights, ids

    with mock.patch.object(mixture, "route", route):
        return our_logits(checkpoint, tokens), routes


class Rerouted(TorchFunctionMode):
    """Sends transformers' tokens to the given experts, and notes where it would have chosen the same.

    A near tie may fall either way under any rounding, and then moves the logits far more than rounding does.
    """

    def __init__(self, routes, experts):
        super().__init__()
        self.routes, self.experts, self.agreed = iter(routes), experts, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, torch.Tensor.topk) or args[0].shape[1:] != (self.experts,):
            return result
        # A gated shared expert follows those that were chosen.
        ids = next(self.routes)[:, : result.indices.shape[1]]
        self.agreed.append((ids.sort().values == result.indices.sort().values).all(1))
        return args[0].gather(1, ids), ids


class RoundedInputs(TorchFunctionMode):
    """Applies `rounding` to whatever is multiplied by a part of one of `weights`."""

    def __init__(self, weights, rounding):
        super().__init__()
        self.storages, self.rounding = {w.untyped_storage().data_ptr() for w in weights}, rounding

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_product = function in (F.linear, torch.bmm, torch.Tensor.matmul)
        if is_product and args[1].untyped_storage().data_ptr() in self.storages:
            args = (self.rounding(args[0]), *args[1:])
        return function(*args, **kwargs or {})


@torch.no_grad()
def assert_mixture_matches(checkpoint, folder, rounding=None, tokens=TOKENS):
    """The peer is transformers in 16 bits, with `rounding` on the inputs of the layers' projections."""
    got, routes = logits_and_routes(checkpoint, tokens)
    count = next(layer.mlp.mixture.experts for layer in checkpoint.spec.layers if layer.mlp.mixture)

    def theirs(dtype, rounding=None):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, experts_implementation="eager")
        weights = [weight for name, weight in model.named_parameters() if rounding and "_proj" in name]
        with Rerouted(routes, count) as rerouted, RoundedInputs(weights, rounding):
            logits = model(tokens[None]).logits[0]
        return logits, torch.cat(rerouted.agreed).float().mean()

    exact, agreement = theirs(torch.float32)
    assert_as_accurate(got, theirs(checkpoint.weights.embedding.dtype, rounding)[0], exact.double())
    # Only near ties may differ. FP8 inputs are 16 times as coarse, so more of the choices are near.
    assert agreement > (0.75 if rounding else 0.9)
