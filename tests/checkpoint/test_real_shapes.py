"""Released models' configs call for just the tensors that transformers makes from them."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from samebits.bench.shapes import SHAPES
from samebits.checkpoint.assembly import Assembly
from samebits.checkpoint.config import read_names
from samebits.checkpoint.loader import check_leftovers
from samebits.checkpoint.projections import Reader
from samebits.checkpoint.tensors import GivenTensors

META = torch.device("meta")


def sized(family, hidden, width, heads, kv_heads, vocabulary, positions, **options):
    """Six layers are enough for one of each type."""
    return {
        "model_type": family,
        "num_hidden_layers": 6,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": positions,
        **options,
    }


def yarn(factor, original, **options):
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original, **options}


PHI4_MINI = {
    "partial_rotary_factor": 0.75,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48},
    "sliding_window": 262144,
    "tie_word_embeddings": True,
}
MINISTRAL = yarn(16.0, 16384, rope_theta=1e6, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1)
GEMMA = {"head_dim": 256, "sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GLM = {
    "topk_method": "noaux_tc",
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 1,
    "partial_rotary_factor": 1.0,
    "rope_theta": 1000000,
}
# Each config, and the context that it gets.
MODELS = {
    "Olmo-3-7B": (sized("olmo3", 4096, 11008, 32, 32, 100278, 65536, rope_scaling=yarn(8.0, 8192)), 65536),
    "Phi-3-mini-4k": (sized("phi3", 3072, 8192, 32, 32, 32064, 4096, sliding_window=2047), 4096),
    "Phi-4-mini": (sized("phi3", 3072, 8192, 24, 8, 200064, 131072, **PHI4_MINI), 4096),
    "Ministral-3-8B": (
        {
            "model_type": "mistral3",
            "text_config": sized("ministral3", 4096, 14336, 32, 8, 131072, 262144, rope_parameters=MINISTRAL),
            "vision_config": {"num_hidden_layers": 1},
        },
        262144,
    ),
    "gemma-3-270m": (sized("gemma3_text", 640, 2048, 4, 1, 262144, 32768, sliding_window=512), 32768),
    "gemma-3-12b": (
        {
            "model_type": "gemma3",
            "text_config": sized("gemma3_text", 3840, 15360, 16, 8, 262208, 131072, **GEMMA),
            "vision_config": {"num_hidden_layers": 1},
        },
        131072,
    ),
    "Qwen3.5-9B": (
        {"model_type": "qwen3_5", "text_config": SHAPES["qwen3.5-9b"], "vision_config": {"depth": 1}},
        262144,
    ),
    "Qwen3.5-35B-A3B": (SHAPES["qwen3.5-35b-a3b"] | {"num_hidden_layers": 4, "layer_types": None}, 262144),
    "gemma-4-26B-A4B": (SHAPES["gemma-4-26b-a4b"] | {"num_hidden_layers": 6, "layer_types": None}, 131072),
    "gemma-4-E2B": (
        sized(
            "gemma4_text",
            1536,
            6144,
            8,
            1,
            262144,
            131072,
            num_hidden_layers=12,
            num_kv_shared_layers=6,
            use_double_wide_mlp=True,
        ),
        131072,
    ),
    "GLM-4.7-Flash": (sized("glm4_moe_lite", 2048, 10240, 20, 20, 154880, 202752, **GLM), 202752),
}


@pytest.mark.parametrize(("config", "context"), MODELS.values(), ids=MODELS)
def test_every_tensor_has_its_place(config, context):
    names = read_names(config)
    auto = AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM
    with META:
        held = auto.from_config(AutoConfig.for_model(**copy.deepcopy(config))).state_dict()
    if names.spec.tied:
        del held["lm_head.weight"]
    tensors = GivenTensors({names.nesting.as_stored(name): tensor for name, tensor in held.items()}, {})
    Assembly(names, {}, Reader(tensors, META, torch.bfloat16, None)).weights()
    check_leftovers(names, tensors)
    assert names.spec.context == context
