"""Tiny random EAGLE-3 and DFlash checkpoints for the tiny models, in each format."""

import json

import torch
from safetensors.torch import save_file

from tests.support.checkpoints import TINY

HIDDEN, VOCABULARY, WIDTH = TINY["hidden_size"], TINY["vocab_size"], TINY["intermediate_size"]
TAPS = {"eagle3": "eagle_aux_hidden_state_layer_ids", "dflash": "aux_hidden_state_layer_ids"}


def drafter_config(kind, family="qwen3", layer_types=("full_attention",), taps=(0, 1, 1), **options):
    """As the speculators library writes it."""
    layer_config = TINY | {"model_type": family, "head_dim": 32, "rms_norm_eps": 1e-6, "rope_theta": 5e4}
    layer_config |= {"num_hidden_layers": len(layer_types), "layer_types": list(layer_types)}
    if "sliding_attention" in layer_types:
        layer_config |= {"use_sliding_window": True, "sliding_window": 400}
    return {
        "speculators_model_type": kind,
        "transformer_layer_config": layer_config,
        "draft_vocab_size": VOCABULARY,
        TAPS[kind]: taps and list(taps),
        **({"block_size": 4, "mask_token_id": 11} if kind == "dflash" else {}),
        **options,
    }


def drafter_tensors(config):
    """Without those that a drafter may share with its model."""
    kind, layer_config = config["speculators_model_type"], config["transformer_layer_config"]
    eagle, taps, size = kind == "eagle3", len(config[TAPS[kind]] or range(3)), config["draft_vocab_size"]
    shapes = {"fc": (HIDDEN, taps * HIDDEN), "norm": (HIDDEN,)}
    shapes["layers.0.hidden_norm" if eagle else "hidden_norm"] = (HIDDEN,)
    for index in range(layer_config["num_hidden_layers"]):
        wide = HIDDEN * (2 if eagle and not index else 1)
        layer = {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
        layer |= {"self_attn.q_proj": (HIDDEN, wide), "self_attn.o_proj": (HIDDEN, HIDDEN)}
        layer |= {f"self_attn.{x}_proj": (64, wide) for x in "kv"} | {"mlp.down_proj": (HIDDEN, WIDTH)}
        layer |= {f"mlp.{x}_proj": (WIDTH, HIDDEN) for x in ("gate", "up")}
        if layer_config["model_type"] == "qwen3" or not eagle:
            layer |= {f"self_attn.{x}_norm": (32,) for x in "qk"}
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    shapes |= {"input_norm": (taps * HIDDEN,)} if config.get("norm_before_fc") else {}
    shapes |= {f"fc_norm.{index}": (HIDDEN,) for index in range(taps) if config.get("fc_norm")}
    shapes |= {"lm_head": (size, HIDDEN)} if size < VOCABULARY else {}
    generator, tensors = torch.Generator().manual_seed(1), {}
    for name, shape in shapes.items():
        mean, spread = (1, 0.3) if len(shape) == 1 else (0, shape[1] ** -0.5)
        tensors[f"{name}.weight"] = torch.normal(mean, spread, shape, generator=generator).bfloat16()
    if size < VOCABULARY:
        tokens = torch.randperm(VOCABULARY, generator=generator)[:size].sort().values
        tensors["d2t"] = tokens - torch.arange(size)
        tensors["t2d"] = torch.isin(torch.arange(VOCABULARY), tokens)
    return tensors


def save_drafter(folder, config, tensors=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors or drafter_tensors(config), folder / "model.safetensors")
    return folder


def save_as_authors(folder, config, model_layers):
    """EAGLE's have one flat config and a pickle, and DFlash's number the layers whose outputs are read."""
    tensors, flat = drafter_tensors(config), dict(config["transformer_layer_config"])
    if config["speculators_model_type"] == "dflash":
        taps = [index - 1 for index in config[TAPS["dflash"]]]
        flat |= {"architectures": ["DFlashDraftModel"], "num_target_layers": model_layers}
        flat["block_size"] = config["block_size"]
        flat["dflash_config"] = {"mask_token_id": config["mask_token_id"], "target_layer_ids": taps}
        return save_drafter(folder, flat, tensors)
    flat |= {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": config["draft_vocab_size"]}
    (save_drafter(folder, flat, tensors) / "model.safetensors").unlink()
    renamed = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
    torch.save(renamed, folder / "pytorch_model.bin")
    return folder


def given_drafter(name, model, scratch):
    """The value of `speculate` for a drafter that the tests name."""
    if name not in TAPS:
        return {"none": False, "model": model}.get(name, name)
    return save_drafter(scratch / name, drafter_config(name, draft_vocab_size=256))
