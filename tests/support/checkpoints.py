"""Tiny random checkpoints, written by transformers, and the logits that each side gets from them."""

import copy
import json
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from samebits.models.cache import PAGE_SIZE, KVCache, Placement, layer_groups
from samebits.models.decoder import Batch, Decoder

CPU = torch.device("cpu")
FAMILIES = ["llama", "mistral", "qwen2", "qwen3"]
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
TOKENS = torch.randint(TINY["vocab_size"], (48,), generator=torch.Generator().manual_seed(0))


def tiny_config(family="llama", **overrides):
    """The content of a config.json."""
    head_dim = {"head_dim": 32} if family == "qwen3" else {}
    return {"model_type": family, **TINY, **head_dim, **copy.deepcopy(overrides)}


def tiny_model(family="llama", dtype=torch.bfloat16, **overrides):
    """A seeded model in which every parameter moves the logits, as the usual zeros and ones would not."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**tiny_config(family, **overrides)))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        mean, spread = (
            (1, 0.3) if "norm" in name else (0, 0.3 if "bias" in name else parameter.shape[-1] ** -0.5)
        )
        parameter.data.normal_(mean, spread, generator=generator)
    for name, buffer in model.named_buffers():
        if "bias" in name:
            buffer.normal_(0, 0.1, generator=generator)
    return model.to(dtype).eval()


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
    cache = KVCache(spec, Placement(pages * groups, range(groups), groups), embedding.dtype, embedding.device)
    return Decoder(spec, checkpoint.weights, cache, pages * PAGE_SIZE)


def our_logits(checkpoint, tokens=TOKENS):
    decoder = new_decoder(checkpoint, -(-len(tokens) // PAGE_SIZE))
    described = ([len(tokens)], [list(range(decoder.cache.placement.pages))], [0, len(tokens)])
    batch = Batch(
        *(torch.tensor(x, dtype=torch.int32, device=decoder.device) for x in described), len(tokens)
    )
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
