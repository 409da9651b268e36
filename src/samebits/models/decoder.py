"""The decoder: token ids and a paged cache in, logits out. Prefill and decode run the same code."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from samebits.models.spec import Layer, Projection, Spec, Weights
from samebits.operands import Rope
from samebits.ops.attention import attention
from samebits.ops.linear import linear

PAGE_SIZE = 32
# No kernel of a step writes a weight, a length or the page table, so all of them may load early.
PDL = "early"


class Batch(NamedTuple):
    """Where a step's tokens sit, as `attention` takes it."""

    seq_lens: torch.Tensor
    page_table: torch.Tensor
    q_starts: torch.Tensor | None = None
    max_q_len: int | None = None


def page_bytes(spec: Spec, dtype: torch.dtype) -> int:
    """What one page takes over all layers."""
    return len(spec.windows) * 2 * spec.kv_heads * PAGE_SIZE * spec.head_dim * dtype.itemsize


def activation_bytes(spec: Spec) -> int:
    """A bound on what `forward` holds at once for each token, with an FP8 copy of a projection's input."""
    attending = 2 * (3 * spec.heads + 2 * spec.kv_heads) * spec.head_dim
    return 4 * spec.hidden + max(attending, 3 * spec.mlp)


def _project(x: torch.Tensor, projection: Projection, **fused: Any) -> torch.Tensor:
    return linear(x, projection.weight, projection.bias, x_scale=projection.x_scale, pdl=PDL, **fused)


class Decoder:
    """A model's weights, with a cache of `pages` pages for sequences of up to `context` tokens."""

    def __init__(self, spec: Spec, weights: Weights, pages: int, context: int) -> None:
        self.spec, self.weights = spec, weights
        self.device = weights.embedding.device
        shape = (2, pages, spec.kv_heads, PAGE_SIZE, spec.head_dim)
        self.caches = [weights.embedding.new_empty(shape).transpose(2, 3).unbind() for _ in weights.layers]
        frequencies = torch.tensor(spec.rope_frequencies, device=self.device)
        table = Rope.make_table(frequencies, context, spec.rope_factor)
        self.ropes = [Rope(table, "neox", layer.q_norm, layer.k_norm) for layer in weights.layers]

    def forward(
        self, tokens: torch.Tensor, batch: Batch, layers: Iterable[int] | None = None
    ) -> torch.Tensor:
        """The hidden states [T, hidden] of tokens [T], whose keys and values go into the cache."""
        hidden = self.weights.embedding.index_select(0, tokens)
        for index in range(len(self.weights.layers)) if layers is None else layers:
            layer = self.weights.layers[index]
            _project(self._attend(hidden, index, batch), layer.out, residual=hidden, out=hidden)
            _project(self._gate(hidden, layer), layer.down, residual=hidden, out=hidden)
        return hidden

    def _attend(self, hidden: torch.Tensor, index: int, batch: Batch) -> torch.Tensor:
        spec, layer = self.spec, self.weights.layers[index]
        qkv = _project(hidden, layer.qkv, norm=layer.attention_norm).view(len(hidden), -1, spec.head_dim)
        q, k, v = qkv.split_with_sizes([spec.heads, spec.kv_heads, spec.kv_heads], 1)
        return attention(
            q,
            *self.caches[index],
            batch.seq_lens,
            page_table=batch.page_table,
            q_starts=batch.q_starts,
            max_q_len=batch.max_q_len,
            window=spec.windows[index],
            new_kv=(k, v),
            rope=self.ropes[index],
            pdl=PDL,
        ).flatten(1)

    def _gate(self, hidden: torch.Tensor, layer: Layer) -> torch.Tensor:
        return _project(hidden, layer.gate_up, norm=layer.mlp_norm, activation=self.spec.activation)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return _project(hidden, self.weights.head, norm=self.weights.norm, out_dtype=torch.float32)

    def distinct_layers(self) -> list[int]:
        """One layer of each kind. Between them they run every kernel that the model needs."""

        def form(p: Projection) -> tuple[Any, ...]:
            scales = (getattr(p.weight, "scale", None), p.x_scale)
            described = [(s.shape, s.dtype) if isinstance(s, torch.Tensor) else s for s in scales]
            return type(p.weight), getattr(p.weight, "block", None), *described

        kinds = {
            (window, *map(form, layer.projections)): index
            for index, (window, layer) in enumerate(zip(self.spec.windows, self.weights.layers, strict=True))
        }
        return sorted(kinds.values())
