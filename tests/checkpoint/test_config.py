"""What a config.json may say."""

import json

import pytest

from samebits.checkpoint import load
from samebits.checkpoint.config import read_spec
from tests.support.checkpoints import CPU, YARN, tiny_config
from tests.support.moe_checkpoints import MIXTURES, mixture_config

LONGROPE = {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.0] * 16, "long_factor": [2.0] * 16}


def assert_refused(folder, config, message):
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message) as raised:
        load(folder, CPU)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'.*'llama', 'mistral', 'qwen2', 'qwen3'"),
        ({"model_type": None}, "model_type is None"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"rope_interleaved": True}, "rope_interleaved is True"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type is 'dynamic'"),
        ({"rope_parameters": LONGROPE}, "rope_type is 'longrope'"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8.0}}, "low_freq_factor"),
        ({"rope_theta": 0}, "RoPE parameters"),
        ({"rope_theta": "large"}, "RoPE parameters"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"is_causal": False}, "is_causal is False"),
        ({"sliding_window": 8}, "sliding_window is 8"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window is 0"),
        ({"model_type": "mistral", "layer_types": ["full_attention"] * 2}, "layer_types is"),
        ({"model_type": "qwen3", "layer_types": ["chunked_attention"] * 2}, "'chunked_attention'"),
        ({"model_type": "qwen3", "layer_types": ["sliding_attention"] * 2}, "use_sliding_window"),
        ({"model_type": "qwen3", "layer_types": ["full_attention"]}, "layer_types"),
        ({"head_dim": 40}, "head_dim is 40"),
        ({"head_dim": 272}, "head_dim is 272"),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"model_type": "gemma3"}, "text_config is None"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "model_type is 'mistral4'"),
    ],
)
def test_refused_before_the_weights_are_looked_for(tmp_path, options, message):
    assert_refused(tmp_path, tiny_config(**options), message)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("smollm3", {"no_rope_layers": [1], "layer_types": ["full_attention"] * 2}, "no_rope_layers is"),
        ("smollm3", {"sliding_window": 8, "layer_types": ["sliding_attention"] * 2}, "use_sliding_window"),
        ("olmo2", {"sliding_window": 8}, "sliding_window is 8"),
        ("olmo3", {"rope_scaling": None, "rope_parameters": YARN}, "outside any layer type"),
        ("olmo3", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type is 'dynamic'"),
        ("phi3", {"rope_scaling": None, "partial_rotary_factor": 0.1}, "partial_rotary_factor must"),
        ("phi3", {"rope_scaling": None, "partial_rotary_factor": 2.0}, "partial_rotary_factor must"),
        ("phi3", {"partial_rotary_factor": 0.5}, "short_factor"),
        (
            "ministral3",
            {"rope_parameters": {"llama_4_scaling_beta": 0.1}},
            "original_max_position_embeddings",
        ),
        ("ministral3", {"rope_parameters": {**YARN, "llama_4_scaling_beta": "low"}}, "beta is 'low'"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping is 30"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is 50"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention is True"),
        ("gemma3_text", {"hidden_activation": "relu"}, "hidden_activation is 'relu'"),
        ("gemma3_text", {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar is 0"),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}, "'mamba' layers"),
        ("granitemoehybrid", {"num_local_experts": 8}, "num_local_experts is 8"),
        ("granitemoehybrid", {"position_embedding_type": "nope"}, "position_embedding_type is 'nope'"),
    ],
)
def test_a_familys_own_option_is_refused(tmp_path, family, options, message):
    assert_refused(tmp_path, tiny_config(family, **options), message)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok is 9"),
        ("mixtral", {"num_local_experts": 4096}, "has 4096 experts"),
        ("mixtral", {"num_local_experts": 0}, "num_local_experts is 0"),
        ("mixtral", {"attention_chunk_size": 8}, "attention_chunk_size is 8"),
        ("mixtral", {"quantization_config": {"quant_method": "mxfp4"}}, "quant_method is 'mxfp4'"),
        ("granitemoe", {"residual_multiplier": 0}, "residual_multiplier is 0"),
        ("granitemoe", {"logits_scaling": None}, "logits_scaling is None"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step is 0"),
        ("gpt_oss", {"swiglu_limit": 10.0}, "swiglu_limit is 10.0"),
        ("llama4_text", {"no_rope_layers": [1], "layer_types": ["full_attention"] * 2}, "no_rope_layers"),
        (
            "llama4_text",
            {"rope_parameters": MIXTURES["gpt_oss"]["rope_parameters"]},
            "use_qk_norm, is 'yarn'",
        ),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method is 'greedy'"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        ("deepseek_v3", {"n_group": 3}, "n_group is 3"),
        ("deepseek_v3", {"num_experts_per_tok": 5}, "only 4 to choose from"),
        ("deepseek_v3", {"kv_lora_rank": 72}, "kv_lora_rank"),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}, "mlp_layer_types is"),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense", "hash"]}, "mlp_layer_types is 'hash'"),
    ],
)
def test_a_mixture_is_refused_before_the_weights_are_looked_for(tmp_path, family, options, message):
    assert_refused(tmp_path, mixture_config(family, **options), message)


def test_harmless_extra_options_change_nothing():
    extras = {
        "rope_interleaved": False,
        "pretraining_tp": 2,
        "attention_dropout": 0.1,
        "is_llama_config": True,
    }
    assert read_spec(tiny_config(**extras)) == read_spec(tiny_config())


def test_yarn_extends_the_context_and_leaves_the_config_alone():
    config = tiny_config("qwen3", rope_scaling={"type": "yarn", "factor": 4.0})
    assert read_spec(config).context == 4 * config["max_position_embeddings"]
    assert config["rope_scaling"] == {"type": "yarn", "factor": 4.0}


@pytest.mark.parametrize(
    ("name", "activation"),
    [("silu", "swiglu"), ("gelu", "geglu"), ("gelu_new", "geglu_tanh"), ("gelu_pytorch_tanh", "geglu_tanh")],
)
def test_hidden_act_picks_the_activation(name, activation):
    """The two GELUs are too close for 16-bit logits to tell apart."""
    assert read_spec(tiny_config(hidden_act=name)).layers[0].mlp.activation == activation
