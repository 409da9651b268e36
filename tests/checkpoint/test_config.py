"""What a config.json may say."""

import json

import pytest

from samebits.checkpoint import load
from samebits.checkpoint.config import read_spec
from tests.support.checkpoints import CPU, tiny_config

LONGROPE = {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.0] * 16, "long_factor": [2.0] * 16}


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
    ],
)
def test_refused_before_the_weights_are_looked_for(tmp_path, options, message):
    (tmp_path / "config.json").write_text(json.dumps(tiny_config(**options)))
    with pytest.raises(ValueError, match=message) as raised:
        load(tmp_path, CPU)
    assert "\n" not in str(raised.value)


def test_harmless_extras():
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
def test_activation(name, activation):
    """The two GELUs are too close for 16-bit logits to tell apart."""
    assert read_spec(tiny_config(hidden_act=name)).activation == activation
