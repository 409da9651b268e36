"""The logits of EAGLE-3 and DFlash, from tensors by the speculators library's names, with no cache.

`states` [n, taps, hidden] are the model's, at the n positions that it has read, and `tokens` has one more.
"""

import torch
import torch.nn.functional as F

from tests.oracle.norm import rms_norm


class Layers:
    def __init__(self, tensors, config):
        self.w, self.c = {name: tensor.double() for name, tensor in tensors.items()}, config

    def norm(self, x, module):
        weight = self.w.get(f"{module}.weight")
        return x if weight is None else rms_norm(x, weight, self.c["rms_norm_eps"])

    def linear(self, x, module):
        return F.linear(x, self.w[f"{module}.weight"], self.w.get(f"{module}.bias"))

    def heads(self, x, layer, kind, first=None):
        """[H, T, D], rotated from position `first` if that is given."""
        size, root = self.c["head_dim"], f"layers.{layer}.self_attn.{kind}"
        x = self.norm(self.linear(x, f"{root}_proj").unflatten(1, (-1, size)), f"{root}_norm").transpose(0, 1)
        if first is None:
            return x
        speeds = self.c["rope_theta"] ** -(torch.arange(0, size, 2).double() / size)
        angles = (first + torch.arange(x.shape[1]))[:, None] * speeds
        turned = torch.complex(*x.chunk(2, 2)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], 2)

    def layer(self, index, residual, inputs, causal):
        """The queries are the last rows of `inputs`."""
        first, root = len(inputs) - len(residual), f"layers.{index}"
        q, k = self.heads(inputs[first:], index, "q", first), self.heads(inputs, index, "k", 0)
        seen = torch.ones(len(residual), len(inputs), dtype=torch.bool).tril(first if causal else len(inputs))
        attended = F.scaled_dot_product_attention(q, k, self.heads(inputs, index, "v"), seen, enable_gqa=True)
        hidden = residual + self.linear(attended.transpose(0, 1).flatten(1), f"{root}.self_attn.o_proj")
        x = self.norm(hidden, f"{root}.post_attention_layernorm")
        gated = F.silu(self.linear(x, f"{root}.mlp.gate_proj")) * self.linear(x, f"{root}.mlp.up_proj")
        return hidden + self.linear(gated, f"{root}.mlp.down_proj")


def eagle3(tensors, config, states, tokens, drafts):
    """The logits from which each of `drafts` was picked."""
    m, c, found = Layers(tensors, config["transformer_layer_config"]), config, []
    tapped = torch.cat([m.norm(x, f"fc_norm.{i}") for i, x in enumerate(states.double().unbind(1))], 1)
    features = m.linear(m.norm(tapped, "input_norm"), "fc")
    for count in range(len(drafts)):
        embedded = m.norm(m.w["embed_tokens.weight"][tokens[1:] + drafts[:count]], "layers.0.input_layernorm")
        normed = m.norm(features, "layers.0.hidden_norm")
        residual = normed if c.get("norm_before_residual") else features
        hidden = m.layer(0, residual, torch.cat([embedded, normed], 1), True)
        for index in range(1, m.c["num_hidden_layers"]):
            hidden = m.layer(index, hidden, m.norm(hidden, f"layers.{index}.input_layernorm"), True)
        last = m.norm(hidden[-1:], "norm")
        found.append(m.linear(last, "lm_head"))
        features = torch.cat([features, last if c.get("norm_output") else hidden[-1:]])
    return torch.cat(found)


def dflash(tensors, config, states, tokens, drafts):
    m, c = Layers(tensors, config["transformer_layer_config"]), config
    features = m.norm(m.linear(states.double().flatten(1), "fc"), "hidden_norm")
    masks = [c["mask_token_id"]] * (len(drafts) - c.get("sample_from_anchor", False))
    hidden = m.w["embed_tokens.weight"][tokens[-1:] + masks]
    for index, kind in enumerate(m.c["layer_types"]):
        inputs = torch.cat([features, m.norm(hidden, f"layers.{index}.input_layernorm")])
        hidden = m.layer(index, hidden, inputs, kind == "sliding_attention")
    return m.linear(m.norm(hidden, "norm"), "lm_head")[-len(drafts) :]
