"""The attention function, and the layer and the rotary embedding that lead up to it."""

import functools
from typing import Any, NamedTuple

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from samebits.integrations.transformers.dense import norm_of
from samebits.integrations.transformers.marks import NAME, mark_of
from samebits.integrations.transformers.masks import Layout
from samebits.integrations.transformers.stacking import QKV, stacked
from samebits.models.spec import RopeSpec
from samebits.operands import Norm, Rope, Temperature
from samebits.ops.attention.append import append_kv
from samebits.ops.attention.op import attention
from samebits.ops.linear.op import linear


class Turns(NamedTuple):
    """RoPE for one forward pass. To `append_kv` its T tokens are one sequence, with a table of their own."""

    table: torch.Tensor  # [T, R]
    seq_lens: torch.Tensor
    q_starts: torch.Tensor


def cache_in(arguments: dict[str, Any]) -> Any:
    """The cache among a module's keywords, under either of the names that transformers has for it."""
    cache = arguments.get("cache")
    return arguments.get("past_key_values") if cache is None else cache


def attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Layout,
    scaling: float,
    s_aux: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """`AttentionInterface`'s function: from query [B, Hq, Q, D] to [B, Q, Hq, Dv], with sinks `s_aux`."""
    mark_of(module)
    out = attention(
        query.transpose(1, 2).flatten(0, 1),
        attention_mask.arrange(key),
        attention_mask.arrange(value),
        scale=scaling,
        sinks=s_aux,
        return_lse=False,
        **attention_mask.options,
    )
    return out.view(query.shape[0], -1, *out.shape[1:]), None


@functools.cache
def _frequencies_on(device: torch.device, frequencies: tuple[float, ...]) -> torch.Tensor:
    return torch.tensor(frequencies, dtype=torch.float32, device=device)


def rotary_forward(module: Any, x: torch.Tensor, position_ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Angles are rounded as in `Rope.make_table`. Latent attention gets transformers' (cos, sin)."""
    # The module's own `inv_freq` has the host's last bits, and `model.to(dtype)` rounds it to 16 bits.
    mixers = [layer.mixer for layer in mark_of(module).spec.layers]
    rope = next((mixer.rope for mixer in mixers if mixer.rope), RopeSpec((0.0,)))
    frequencies = _frequencies_on(x.device, rope.frequencies)
    angles = (position_ids.expand(x.shape[:2])[..., None].float() * frequencies).double()
    table = (torch.cat([angles.cos(), angles.sin()], 2) * rope.factor).float()
    if mixers[0].cache.values_in_keys:
        return tuple(half.repeat(1, 1, 2) for half in table.to(x.dtype).chunk(2, 2))
    tokens = x.shape[:2].numel()
    starts = torch.arange(0, 2 * tokens, tokens, dtype=torch.int32, device=x.device)
    return Turns(table.flatten(0, 1), starts[1:], starts)


def _head_norms(module: Any, spec: Any, like: torch.Tensor) -> tuple[Norm | None, Norm | None]:
    if spec.head_norms == "learned":
        return norm_of(module.q_norm), norm_of(module.k_norm)
    unit = Norm(like.new_ones(spec.head_dim), mark_of(module).spec.norm_eps) if spec.head_norms else None
    return unit, unit


def attention_forward(
    module: Any,
    hidden_states: torch.Tensor,
    position_embeddings: Turns,
    attention_mask: Layout,
    **arguments: Any,
) -> tuple[torch.Tensor, None]:
    """Any family's layer but DeepSeek's, with one launch for QKV and one for head norms and RoPE."""
    spec: Any = mark_of(module).spec.layers[module.layer_idx].mixer
    batch, queries, width = hidden_states.shape
    turned, temperature = spec.rope, None
    if spec.temperature and not turned:
        # transformers would count left padding among these positions.
        positions = attention_mask.positions(queries)
        temperature = Temperature(positions, spec.heads * spec.head_dim, *spec.temperature)
    qkv = linear(hidden_states.reshape(-1, width), *stacked(module, QKV), temperature=temperature)
    heads = qkv.view(batch * queries, -1, spec.head_dim)
    q, k, v = heads.split_with_sizes([spec.heads, spec.kv_heads, spec.kv_heads], 1)
    if turned:
        table, seq_lens, q_starts = position_embeddings
        rope = Rope(table, spec.rope.style, *_head_norms(module, spec, q))
        new = k.new_empty(2, 1, *k.shape).unbind()
        turned_q = append_kv(k, v, new[0], new[1], seq_lens, q=q, q_starts=q_starts, rope=rope)
        assert turned_q is not None
        q, k, v = turned_q, *new
    q, k, v = (x.view(batch, queries, -1, spec.head_dim).transpose(1, 2) for x in (q, k, v))
    if (cache := cache_in(arguments)) is not None:
        k, v = cache.update(k, v, module.layer_idx)
    sinks = module.sinks if spec.sinks else None
    out, _ = ALL_ATTENTION_FUNCTIONS[NAME](module, q, k, v, attention_mask, module.scaling, sinks)
    return module.o_proj(out.flatten(2)), None
