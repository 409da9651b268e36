"""What `patch` and a patched model refuse, and that a refusal changes nothing."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, DynamicCache, StaticCache

from samebits.integrations.transformers import patch
from tests.support.checkpoints import TOKENS, save_tiny, tiny_model
from tests.support.moe_checkpoints import MIXTURES

pytestmark = pytest.mark.large

PROMPT = TOKENS[None, :4]
LONGROPE = {"short_factor": [1.0] * 16, "long_factor": [2.0] * 16, "original_max_position_embeddings": 128}


class Adapted(nn.Linear):
    pass


class Packed(nn.Parameter):
    pass


def last_mlp(model):
    return model.model.layers[-1].mlp


def adapt(model):
    last_mlp(model).down_proj = Adapted(256, 128, dtype=torch.bfloat16).eval()


def pack(model):
    last_mlp(model).down_proj.weight = Packed(last_mlp(model).down_proj.weight.data)


def wrap(model):
    last_mlp(model).forward = lambda x: x


def drop_out(model):
    model.train().model.layers[0].self_attn.attention_dropout = 0.1


def hook(model):
    last_mlp(model).up_proj.register_forward_hook(lambda *_: None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (drop_out, r"self_attn has dropout .*attention_dropout is 0.1"),
        (lambda model: model.double(), "embed_tokens.weight is torch.float64"),
        (lambda model: last_mlp(model).half(), "layers.1.mlp.gate_proj.weight is torch.float16"),
        (lambda model: last_mlp(model).to(torch.float8_e4m3fn), "gate_proj.weight is torch.float8_e4m3fn"),
        (lambda model: last_mlp(model).to("meta"), "gate_proj.weight is on meta"),
        (adapt, r"layers.1.mlp.down_proj is a \S+Adapted"),
        (pack, "down_proj.weight is a Packed"),
        (wrap, "layers.1.mlp has had its forward replaced"),
        (hook, "up_proj has a hook"),
    ],
)
def test_a_refused_model_is_left_as_it_was(change, message):
    def state():
        attributes = [dict(vars(module)) for module in model.modules()]
        return attributes, [p.data_ptr() for p in model.parameters()], model.config._attn_implementation

    model = tiny_model()
    change(model)
    before = state()
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        patch(model)
    assert state() == before


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gemma", {"head_dim": 32}, "model_type is 'gemma'"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type is 'dynamic'"),
        ("llama", {"rope_parameters": {"rope_type": "longrope", **LONGROPE}}, "rope_type is 'longrope'"),
        ("llama", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("llama", {"head_dim": 24}, "head_dim is 24"),
        ("deepseek_v3", MIXTURES["deepseek_v3"] | {"kv_lora_rank": 24}, "kv_lora_rank and"),
    ],
)
def test_an_unsupported_config_is_refused(family, options, message):
    with pytest.raises(ValueError, match=message):
        patch(tiny_model(family, **options))


@pytest.mark.parametrize("family", ["qwen3", "granitemoe", "llama4_text", "deepseek_v3"])
@torch.no_grad()
def test_a_hook_on_any_module_either_runs_or_is_refused_by_name(family):
    model, ran, refused = patch(tiny_model(family, **MIXTURES.get(family, {}))), [], []
    # This leaves transformers' own hooks on the model.
    model(PROMPT, output_hidden_states=True)
    modules = {name: m for name, m in model.named_modules() if not isinstance(m, nn.ModuleList)}
    for name, module in modules.items():
        with module.register_forward_hook(lambda *_, name=name: ran.append(name)):
            try:
                model(PROMPT)
            except ValueError as error:
                assert f"{name.rpartition('.')[2]} has a hook" in str(error)
                refused.append(name)
    assert sorted(ran + refused) == sorted(modules)
    assert "model.embed_tokens" in ran
    assert ("model.layers.0" in ran) == ("lm_head" in ran) == (family != "granitemoe")


@pytest.mark.parametrize("preset", ["W4A16", "NVFP4A16"])
def test_4_bit_weights_are_refused(preset):
    library, model = pytest.importorskip("compressed_tensors"), tiny_model()
    config = library.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    library.quantization.apply_quantization_config(model, config)
    library.ModelCompressor.from_pretrained_model(model).compress_model(model)
    with pytest.raises(TypeError, match="quantised"):
        patch(model)


def test_a_plain_module_is_refused():
    with pytest.raises(TypeError, match="model is a Linear"):
        patch(nn.Linear(2, 2))


def test_the_copy_of_interleaved_experts_is_announced():
    with pytest.warns(UserWarning, match="each pass copies the experts"):
        patch(tiny_model("gpt_oss", **MIXTURES["gpt_oss"]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (drop_out, "self_attn has dropout"),
        (lambda model: model.float(), "embedding is torch.float32"),
        (lambda model: model.set_attn_implementation("sdpa"), "attention implementation was changed"),
        (adapt, "down_proj, of type Adapted, was added after patch"),
        (wrap, "mlp has had its forward replaced"),
        (hook, "up_proj has a hook"),
    ],
)
@torch.no_grad()
def test_a_change_after_patching_is_refused_at_the_next_call(change, message):
    model = patch(tiny_model())
    change(model)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        model(PROMPT)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output_attentions": True}, "output_attentions"),
        ({"is_causal": False}, "is_causal is False"),
        ({"attention_mask": torch.ones(1, 1, 4, 4)}, "attention_mask has 4 dimensions"),
        ({"attention_mask": {"full_attention": None}}, "attention_mask is a dict"),
        ({"attention_mask": torch.tensor([[1, 0, 1, 1]])}, "hole in row 0"),
        ({"attention_mask": torch.ones(1, 3)}, r"it must be \[1, 4\]"),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 5])}, "must rise from 0 to 4"),
        (
            {"cu_seq_lens_q": torch.tensor([0, 4]), "attention_mask": torch.ones(1, 4)},
            "takes no attention_mask",
        ),
    ],
)
@torch.no_grad()
def test_an_unsupported_argument_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        patch(tiny_model())(PROMPT, **arguments)


@torch.no_grad()
def test_a_static_cache_and_one_that_dropped_needed_keys_are_refused():
    model = patch(tiny_model())
    with pytest.raises(TypeError, match="cache is a StaticCache"):
        model(PROMPT, None, None, StaticCache(model.config, 16))
    with pytest.raises((TypeError, ValueError), match="StaticCache"):
        model.generate(PROMPT, max_new_tokens=4, cache_implementation="static")
    windowed = DynamicCache(config=tiny_model("mistral", sliding_window=2).config)
    model(PROMPT, None, None, windowed)
    with pytest.raises(ValueError, match="has dropped 3 keys"):
        model(PROMPT, None, None, windowed)


@torch.no_grad()
def test_autocast_is_not_refused_and_changes_no_bit():
    model = patch(tiny_model())
    with torch.autocast("cpu"):
        got = model(PROMPT).logits
    assert torch.equal(got, model(PROMPT).logits)


def test_generating_after_right_padding_is_refused():
    with pytest.raises(ValueError, match="pad on the left"):
        patch(tiny_model()).generate(PROMPT, attention_mask=torch.tensor([[1, 1, 1, 0]]), max_new_tokens=2)


@torch.no_grad()
def test_selecting_our_attention_without_patch_is_refused():
    patch(tiny_model())
    model = tiny_model()
    model.set_attn_implementation("samebits")
    with pytest.raises(ValueError, match=r"LlamaAttention is set to .* and is not patched"):
        model(PROMPT)


def test_importing_registers_nothing():
    code = """
import samebits.integrations.transformers
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface
print(["samebits" in table() for table in (AttentionInterface, AttentionMaskInterface, ExpertsInterface)])
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == "[False, False, False]"


@torch.no_grad()
def test_a_loaded_model_stays_patched_through_train_and_eval(tmp_path):
    """With the kernels package, `from_pretrained` turns on hub kernels, which each switch chooses again."""
    model = patch(AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path)))
    want = model(PROMPT).logits
    assert torch.equal(model.train().eval()(PROMPT).logits, want)
    assert not model.use_kernels
