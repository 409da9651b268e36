"""The configs of the models that are timed with random weights."""

from typing import Any


def _dense(
    family: str,
    vocabulary: int,
    widths: tuple[int, int],
    layers: int,
    heads: tuple[int, int, int],
    tied: bool,
) -> dict[str, Any]:
    return {
        "model_type": family.lower(),
        "architectures": [f"{family}ForCausalLM"],
        "dtype": "bfloat16",
        "vocab_size": vocabulary,
        **dict(zip(("hidden_size", "intermediate_size"), widths, strict=True)),
        "num_hidden_layers": layers,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        "max_position_embeddings": 131072,
        "tie_word_embeddings": tied,
    }


_QWEN3_30B = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
}
_GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "quantization_config": {"quant_method": "mxfp4"},
}


def _qwen3_5(kind: str, hidden: int, layers: int, kv_heads: int, **mlp: int) -> dict[str, Any]:
    return {
        "model_type": f"qwen3_5{kind and '_moe'}_text",
        "architectures": [f"Qwen3_5{kind}ForCausalLM"],
        "dtype": "bfloat16",
        "vocab_size": 248320,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        **{"num_attention_heads": 16, "num_key_value_heads": kv_heads, "head_dim": 256},
        **{"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4},
        **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
        "max_position_embeddings": 262144,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "tie_word_embeddings": False,
        **mlp,
    }


def _gemma4(
    hidden: int, width: int, layers: int, heads: tuple[int, int, int], **mixture: int
) -> dict[str, Any]:
    """`heads` counts those of queries, of a window's keys, and of the other layers' keys."""
    return _dense("Gemma4", 262144, (hidden, width), layers, (*heads[:2], 256), True) | {
        "model_type": "gemma4_text",
        "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * (layers // 6),
        "sliding_window": 1024,
        "global_head_dim": 512,
        "num_global_key_value_heads": heads[2],
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
        **mixture,
    }


SHAPES = {
    "llama-3.2-1b": _dense("Llama", 128256, (2048, 8192), 16, (32, 8, 64), True),
    "llama-3.1-8b": _dense("Llama", 128256, (4096, 14336), 32, (32, 8, 128), False),
    "qwen3-30b-a3b": _QWEN3_30B,
    "gpt-oss-20b": _GPT_OSS_20B,
    "qwen3.5-9b": _qwen3_5("", 4096, 32, 4, intermediate_size=12288),
    "qwen3.5-35b-a3b": _qwen3_5(
        "Moe",
        2048,
        40,
        2,
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    ),
    "gemma-4-26b-a4b": _gemma4(
        2816,
        2112,
        30,
        (16, 8, 2),
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
    ),
    "gemma-4-31b": _gemma4(5376, 21504, 60, (32, 16, 4)),
    "qwen3-32b": _dense("Qwen3", 151936, (5120, 25600), 64, (64, 8, 128), False),
    "qwen3-4b": _dense("Qwen3", 151936, (2560, 9728), 36, (32, 8, 128), True),
    # Nothing was tuned on these.
    "qwen3-0.6b": _dense("Qwen3", 151936, (1024, 3072), 28, (16, 8, 128), True),
    "qwen2.5-7b": _dense("Qwen2", 152064, (3584, 18944), 28, (28, 4, 128), False),
    "qwen3-8b": _dense("Qwen3", 151936, (4096, 12288), 36, (32, 8, 128), False),
}
