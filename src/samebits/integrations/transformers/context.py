"""The block's `Context` for one forward pass, with transformers' cache as the KV cache."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from samebits.cpu.spans import Masking
from samebits.integrations.transformers.masks import Layout
from samebits.integrations.transformers.packing import Packing
from samebits.integrations.transformers.rope import OneSequence, differentiable_rotate, rotate, token_table
from samebits.integrations.transformers.stacking import Stacked
from samebits.integrations.transformers.states import cached_state, row_sequences
from samebits.models.layers.context import Context
from samebits.models.spec import MixerSpec, Projection, RopeSpec
from samebits.operands import DeltaRule
from samebits.ops.attention.op import attention
from samebits.ops.delta.op import delta_rule
from samebits.ops.gradients.attention import PackedAttention
from samebits.ops.gradients.heads import ProjectHeads
from samebits.ops.gradients.linear import differentiable_linear
from samebits.ops.linear.op import linear


class _Owner(NamedTuple):
    """What a layer that lends its cache had in it."""

    keys: torch.Tensor
    values: torch.Tensor
    recorded: bool  # whether autograd saw it


class ForwardPass(Context):
    """A padded or packed batch of B rows and Q tokens each, which the block sees as B x Q tokens.

    Nothing is updated in place, since transformers hands the layers' inputs and outputs to the caller.
    """

    # These describe the layer that is running.
    mixer: MixerSpec
    mixer_weights: Any
    layout: Layout
    cache: Any
    position_ids: torch.Tensor  # [B, Q]

    def __init__(
        self,
        packing: Packing | None,
        differentiable: bool,
        copies_weights: bool,
        mask: torch.Tensor | None = None,
    ) -> None:
        """With a `packing`, the layers' `layout` is not used. `mask` is the batch's `attention_mask`."""
        super().__init__()
        self.packing, self.differentiable, self.copies_weights = packing, differentiable, copies_weights
        self._mask = mask
        self._owners: dict[int, _Owner] = {}
        self._tables: dict[RopeSpec, torch.Tensor] = {}

    def project(self, x: torch.Tensor, projection: Projection, **fused: Any) -> torch.Tensor:
        weight: Any = projection.weight
        if not isinstance(weight, Stacked):
            return linear(x, weight, projection.bias, **fused)
        return differentiable_linear(linear, x, weight, weight.tensors(), projection.bias, **_used(fused))

    def project_heads(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return ProjectHeads.apply(x, weight) if self.differentiable else super().project_heads(x, weight)

    def attend(
        self,
        layer: int,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        scale: float | None,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        spec = self.mixer.cache
        latent_width = v.shape[2] if spec.values_in_keys else None
        if self.mixer.rope:
            rope = self.mixer.make_rope(self.mixer_weights, self._table(self.mixer.rope))
            rotation = differentiable_rotate if self.differentiable else rotate
            q, k = rotation(q, k, rope, self._one_sequence, latent_width)
        # A latent is stored once, so transformers' cache gets values with no columns.
        keys, values = self._by_row(k), self._by_row(v[..., :0] if latent_width else v)
        if (owner := spec.owner) is not None:
            keys, values = self._borrow(owner, keys, values)
        elif self.cache is not None:
            keys, values = self.cache.update(keys, values, layer)
        if layer in self.lent:
            self._owners[layer] = _Owner(keys, values, torch.is_grad_enabled())
        if self.packing is not None:
            return self._attend_packed(self.packing, q, k, v, scale, sinks)
        keys = self.layout.arrange(keys)
        values = keys[..., :latent_width] if latent_width else self.layout.arrange(values)
        return attention(q, keys, values, scale=scale, sinks=sinks, return_lse=False, **self.layout.options)

    def _by_row(self, x: torch.Tensor) -> torch.Tensor:
        """Keys or values [B x Q, H, D] as transformers' cache has them, [B, H, Q, D]."""
        _, heads, width = x.shape
        return x.view(*self.position_ids.shape, heads, width).transpose(1, 2)

    def _borrow(
        self, layer: int, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """That layer's keys and values, of which this pass's are given."""
        owner = self._owners[layer]
        if self.differentiable and torch.is_grad_enabled() and not owner.recorded:
            raise ValueError(
                "layers share their keys and values, and reentrant checkpointing would lose the gradients of "
                "those; checkpoint with use_reentrant=False"
            )
        return (keys, values) if self.cache is None else (owner.keys, owner.values)

    def recur(self, layer: int, inputs: Sequence[torch.Tensor], rule: DeltaRule) -> torch.Tensor:
        qkv, gate, b, a = inputs
        run = functools.partial(delta_rule, qkv, gate, b, a, rule)
        if self.cache is not None:
            rows, columns = self.position_ids.shape
            state = cached_state(self.cache.layers[layer], rule, rows, columns, qkv.dtype)
            if self.packing is None:
                return run(state, **self._row_sequences)
            # Only a call with no state has a gradient, so the empty cache is filled by a call of its own.
            with torch.no_grad():
                delta_rule(qkv, None, b, a, rule, state, **self._row_sequences)
        options: Any = self._row_sequences if self.packing is None else self.packing.options
        return run(q_starts=options.get("q_starts"), max_q_len=options.get("max_q_len"))

    @functools.cached_property
    def _row_sequences(self) -> dict[str, Any]:
        rows, columns = self.position_ids.shape
        return row_sequences(self._mask, rows, columns, self.position_ids.device)

    def _attend_packed(
        self, packing: Packing, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: Any, sinks: Any
    ) -> torch.Tensor:
        spec = self.mixer.cache
        masking = Masking(scale, window=spec.window, chunk=spec.chunk)

        def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Any:
            keys = packing.arrange(k)
            values = keys[..., : spec.value_width] if spec.values_in_keys else packing.arrange(v)
            options = masking._asdict() | packing.options
            return attention(q, keys, values, sinks=sinks, return_lse=True, **options)

        v = k[..., : spec.value_width] if spec.values_in_keys else v
        return PackedAttention.apply(attend, packing.sequences, masking, q, k, v, sinks)

    @functools.cached_property
    def _one_sequence(self) -> OneSequence:
        tokens = self.position_ids.numel()
        starts = torch.arange(0, 2 * tokens, tokens, dtype=torch.int32, device=self.position_ids.device)
        return OneSequence(starts, starts[1:])

    def _table(self, rope: RopeSpec) -> torch.Tensor:
        table = self._tables.get(rope)
        if table is None:
            table = self._tables[rope] = token_table(rope, self.position_ids)
        return table


def _used(keywords: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if value is not None}
