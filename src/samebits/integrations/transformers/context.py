"""The block's `Context` for one forward pass, with transformers' cache as the KV cache."""

import functools
from typing import Any

import torch

from samebits.integrations.transformers.masks import Layout
from samebits.models.layers.context import Context
from samebits.models.spec import MixerSpec, RopeSpec
from samebits.ops.attention.append import append_kv
from samebits.ops.attention.op import attention


@functools.cache
def _frequencies_on(device: torch.device, rope: RopeSpec) -> torch.Tensor:
    return torch.tensor(rope.frequencies, dtype=torch.float32, device=device)


class ForwardPass(Context):
    """A padded batch of B rows and Q tokens each, which the block sees as B x Q tokens.

    Nothing is updated in place, since transformers hands the layers' inputs and outputs to the caller.
    """

    # These describe the layer that is running.
    mixer: MixerSpec
    mixer_weights: Any
    layout: Layout
    cache: Any
    position_ids: torch.Tensor  # [B, Q]
    # The residual stream [B, Q, hidden] after the last layer that ran.
    hidden: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self._tables: dict[RopeSpec, torch.Tensor] = {}

    def attend(
        self,
        layer: int,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        scale: float | None,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        latent, value_width = self.mixer.cache.values_in_keys, v.shape[2]
        if self.mixer.rope:
            q, k = self._rotate(self.mixer.rope, q, k, v, latent)
        # A latent is stored once, so transformers' cache gets values with no columns.
        pair = (k, v[..., :0] if latent else v)
        k, v = (x.unflatten(0, self.position_ids.shape).transpose(1, 2) for x in pair)
        if self.cache is not None:
            k, v = self.cache.update(k, v, layer)
        keys = self.layout.arrange(k)
        values = keys[..., :value_width] if latent else self.layout.arrange(v)
        return attention(q, keys, values, scale=scale, sinks=sinks, return_lse=False, **self.layout.options)

    def _rotate(
        self, spec: RopeSpec, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, latent: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """q and k after their norms and RoPE. `append_kv` takes all the tokens as one sequence."""
        keys = k.new_empty(1, *k.shape)
        values = keys[..., : v.shape[2]] if latent else v.new_empty(1, *v.shape)
        rope = self.mixer.make_rope(self.mixer_weights, self._table(spec))
        q_starts, seq_lens = self._one_sequence
        rotated = append_kv(k, v, keys, values, seq_lens, q=q, q_starts=q_starts, rope=rope)
        assert rotated is not None
        return rotated, keys[0]

    @functools.cached_property
    def _one_sequence(self) -> tuple[torch.Tensor, torch.Tensor]:
        tokens = self.position_ids.numel()
        q_starts = torch.arange(0, 2 * tokens, tokens, dtype=torch.int32, device=self.position_ids.device)
        return q_starts, q_starts[1:]

    def _table(self, rope: RopeSpec) -> torch.Tensor:
        """For each token, the row that `Rope.make_table` has for its position."""
        table = self._tables.get(rope)
        if table is None:
            positions = self.position_ids.reshape(-1, 1).float()
            angles = (positions * _frequencies_on(positions.device, rope)).double()
            table = self._tables[rope] = (torch.cat([angles.cos(), angles.sin()], 1) * rope.factor).float()
        return table
