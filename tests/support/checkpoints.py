"""Tiny random checkpoints, written by transformers, and the logits that each side gets from them."""

import copy
import json
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from samebits.models.cache import PAGE_SIZE, KVCache, Placement, layer_groups
from samebits.models.decoder import Batch, Decoder
from samebits.models.states import StateSlots

CPU = torch.device("cpu")
# One geometry for every test, since each new shape compiles kernels. Heads are 32 wide.
TINY = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
GRANITE = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "rms_norm_eps": 0.1,
    "tie_word_embeddings": True,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_TOKEN_IDS = {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
_MIXED_WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = {**_MIXED_WINDOWS, "head_dim": 32, "global_head_dim": 64, "final_logit_softcapping": 3.0}
HYBRID = {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **{"linear_key_head_dim": 32, "linear_value_head_dim": 32},
}
# The families without experts. Options that are easy to miss are set so that missing one shows in 48 tokens.
FAMILIES = {
    "llama": {},
    "mistral": {},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "smollm3": {**_TOKEN_IDS, "no_rope_layer_interval": 2},
    "olmo2": _TOKEN_IDS,
    "olmo3": {**_TOKEN_IDS, **_MIXED_WINDOWS, "rope_scaling": YARN},
    "phi3": {
        **_TOKEN_IDS,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 256,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.5, 2.0] * 4, "long_factor": [4.0] * 12},
    },
    "ministral3": {
        "head_dim": 32,
        "rope_parameters": {
            **YARN,
            "factor": 64.0,
            "original_max_position_embeddings": 8,
            "llama_4_scaling_beta": 0.5,
        },
    },
    "gemma3_text": {
        **_MIXED_WINDOWS,
        "head_dim": 32,
        "query_pre_attn_scalar": 100,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "qwen3_5_text": HYBRID,
    "gemma4_text": {
        **GEMMA4,
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention", *_MIXED_WINDOWS["layer_types"] * 2],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": TINY["vocab_size"],
    },
    "granite": GRANITE,
    "granitemoehybrid": {
        **GRANITE,
        "layer_types": ["attention"] * 2,
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "intermediate_size": 64,
        "shared_intermediate_size": TINY["intermediate_size"],
    },
}
TOKENS = torch.randint(TINY["vocab_size"], (48,), generator=torch.Generator().manual_seed(0))


def tiny_config(family="llama", **overrides):
    """The content of a config.json."""
    return copy.deepcopy({"model_type": family, **TINY, **FAMILIES.get(family, {}), **overrides})


def tiny_model(family="llama", dtype=torch.bfloat16, **overrides):
    config = AutoConfig.for_model(**tiny_config(family, **overrides))
    return randomized(AutoModelForCausalLM.from_config(config), dtype)


def tiny_multimodal(family, **overrides):
    """The multimodal model whose text model is of this family."""
    vision = {
        **dict.fromkeys(("hidden_size", "intermediate_size", "head_dim"), 16),
        **{"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28, "patch_size": 14},
    }
    text = tiny_config(family, **overrides)
    if family.startswith("qwen3_5"):
        vision = {"depth": 1, "num_heads": 1, "num_position_embeddings": 4, "patch_size": 2}
        vision |= dict.fromkeys(("hidden_size", "intermediate_size", "out_hidden_size"), 16)
    if family == "gemma4_text":
        vision = {**vision, "num_key_value_heads": 1, "position_embedding_size": 4}
    config = AutoConfig.for_model(
        family.removesuffix("_text") if family.endswith("_text") else "mistral3",
        text_config=text,
        vision_config=vision,
        mm_tokens_per_image=4,
        tie_word_embeddings=text.get("tie_word_embeddings", True),
    )
    return randomized(AutoModelForImageTextToText.from_config(config))


def randomized(model, dtype=torch.bfloat16):
    """A seeded model in which every parameter moves the logits, as the usual zeros and ones would not."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        mean, spread = (
            (1, 0.3)
            if "norm" in name or name.endswith("scale")
            else (0, 0.3 if "bias" in name else parameter.shape[-1] ** -0.5)
        )
        # With the usual decays, a state would forget a token at once.
        parameter.data.normal_(-3 if "A_log" in name else mean, spread, generator=generator)
        # Gemma 4 does not scale its scores, and has small weights on its keys instead.
        if "k_norm" in name and model.config.model_type.startswith("gemma4"):
            parameter.data *= len(parameter) ** -0.5
    for name, buffer in model.named_buffers():
        if "bias" in name:
            buffer.normal_(0, 0.1, generator=generator)
        elif name.endswith("layer_scalar"):
            buffer.normal_(0.8, 0.1, generator=generator)
    # As in `from_pretrained`, RoPE's frequencies stay in float32.
    frequencies = {name: buffer for name, buffer in model.named_buffers() if name.endswith("inv_freq")}
    model.to(dtype)
    for name, buffer in frequencies.items():
        module, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module), attribute, buffer)
    return model.eval()


def save_tiny(folder, family="llama", **overrides):
    tiny_model(family, **overrides).save_pretrained(folder)
    return Path(folder)


@contextmanager
def edited_json(path):
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


def read_tensors(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


@contextmanager
def edited_tensors(folder):
    tensors = read_tensors(folder)
    yield tensors
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def layer_projections(weights):
    return [p for layer in weights.layers for p in layer.projections]


def stacked_projections(tensors):
    """What `layer_projections` should hold, from a checkpoint's tensors by name."""
    stacks = [("self_attn", "q k v"), ("self_attn", "o"), ("mlp", "gate up"), ("mlp", "down")]
    return [
        torch.cat([tensors[f"model.layers.{index}.{block}.{part}_proj.weight"] for part in parts.split()])
        for index in range(TINY["num_hidden_layers"])
        for block, parts in stacks
    ]


def new_decoder(checkpoint, pages):
    """It has that many pages for each cache group."""
    spec, embedding = checkpoint.spec, checkpoint.weights.embedding
    groups = len(layer_groups(spec))
    cache = KVCache(
        spec, Placement(pages * groups, range(groups), groups, 1), embedding.dtype, embedding.device
    )
    return Decoder(spec, checkpoint.weights, cache, pages * PAGE_SIZE)


def our_logits(checkpoint, tokens=TOKENS):
    decoder = new_decoder(checkpoint, -(-len(tokens) // PAGE_SIZE))
    described = ([len(tokens)], [list(range(decoder.cache.placement.pages))], [0, len(tokens)])
    batch = Batch(
        *(torch.tensor(x, dtype=torch.int32, device=decoder.device) for x in described), len(tokens)
    )
    batch = batch._replace(slots=StateSlots(*batch.seq_lens.new_full([2, 1], -1)))
    return decoder.logits(decoder.forward(tokens.to(decoder.device), batch)).cpu()


@torch.no_grad()
def their_logits(folder, dtype=torch.float32, tokens=TOKENS):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)(tokens[None]).logits[0]


def shuffle_tensors(folder, only=""):
    """Shuffle the folder's tensors whose names hold `only`, and return them."""
    with edited_tensors(folder) as tensors:
        new = {name: t.flatten().roll(1).view(t.shape) for name, t in tensors.items() if only in name}
        tensors |= new
    return new
