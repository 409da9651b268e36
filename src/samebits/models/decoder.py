"""The decoder: token ids and a paged cache in, logits out. Prefill and decode run the same code."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from samebits.models.cache import layer_cache, new_stores
from samebits.models.spec import Experts, LatentWeights, Layer, Projection, Spec, Weights
from samebits.operands import Norm, Rope, Temperature
from samebits.ops.attention.op import attention
from samebits.ops.experts.op import experts
from samebits.ops.experts.routing import route
from samebits.ops.linear.heads import project_heads
from samebits.ops.linear.op import linear
from samebits.ops.norm import rms_norm

# No kernel of a step writes a weight, a length or the page table, so all of them may load early.
PDL = "early"


class Batch(NamedTuple):
    """Where a step's tokens sit, as `attention` takes it."""

    seq_lens: torch.Tensor
    page_table: torch.Tensor
    q_starts: torch.Tensor | None = None
    max_q_len: int | None = None
    max_seq_len: int | None = None
    draft_mask: torch.Tensor | None = None  # of one word
    beam_indices: torch.Tensor | None = None
    shared_prefix: tuple[torch.Tensor, torch.Tensor] | None = None

    def owners(self, tokens: int) -> torch.Tensor:
        """Each token's sequence."""
        rows = torch.arange(tokens, dtype=torch.int32, device=self.seq_lens.device)
        return rows if self.q_starts is None else torch.searchsorted(self.q_starts[1:], rows, right=True)

    def positions(self, tokens: int, owners: torch.Tensor | None = None) -> torch.Tensor:
        """Each token's place in its sequence. A caller that has the `owners` spares a search for them."""
        if self.q_starts is None:
            return self.seq_lens - 1
        rows = torch.arange(tokens, dtype=torch.int32, device=self.q_starts.device)
        owners = self.owners(tokens) if owners is None else owners
        if self.draft_mask is not None:
            depths = (self.draft_mask >> torch.arange(32, device=rows.device) & 1).sum(
                1, dtype=torch.int32
            ) - 1
            rows = self.q_starts.index_select(0, owners) + depths
        return rows + (self.seq_lens - self.q_starts[1:]).index_select(0, owners)


def activation_bytes(spec: Spec) -> int:
    """A bound on what `forward` holds at once for each token, with an FP8 copy of a projection's input."""
    attending = 2 * (3 * spec.heads + 2 * spec.kv_heads) * spec.head_dim
    if spec.latent:
        attending += 4 * (spec.latent.query_rank or 0)
    mixing = 0
    if m := spec.mixture:
        # Each visit to an expert has its gated row and a float32 output.
        visit = 3 * m.width + 4 * spec.hidden + 32
        mixing = spec.hidden + 4 * m.experts + (m.active + m.shared) * visit
    return 4 * spec.hidden + max(attending, mixing, 3 * spec.mlp)


def _project(x: torch.Tensor, projection: Projection, **fused: Any) -> torch.Tensor:
    return linear(x, projection.weight, projection.bias, x_scale=projection.x_scale, pdl=PDL, **fused)


class Decoder:
    """A model's weights, with a cache of `pages` pages for sequences of up to `context` tokens."""

    def __init__(
        self, spec: Spec, weights: Weights, pages: int, context: int, kv_dtype: torch.dtype | None = None
    ) -> None:
        self.spec, self.weights = spec, weights
        self.device = weights.embedding.device
        kv_dtype = kv_dtype or weights.embedding.dtype
        self.stores = new_stores(spec, pages, kv_dtype, self.device)
        self.caches = [layer_cache(spec, self.stores, layer) for layer in range(len(spec.layers))]
        frequencies = torch.tensor(spec.rope_frequencies, device=self.device)
        table = Rope.make_table(frequencies, context, spec.rope_factor)
        start = spec.latent.rank if spec.latent else 0
        self.ropes = [
            Rope(table, spec.rope_style, layer.q_norm, layer.k_norm, start) if kind.rope else None
            for kind, layer in zip(spec.layers, weights.layers, strict=True)
        ]

    def forward(self, tokens: torch.Tensor, batch: Batch, warmup: bool = False) -> torch.Tensor:
        """The hidden states [T, hidden] of tokens [T], whose keys and values go into the cache.

        A `warmup` pass runs only one layer of each kind, which is enough to compile every kernel.
        """
        spec, temperature = self.spec, None
        if spec.temperature:
            positions = batch.positions(len(tokens))
            temperature = Temperature(positions, spec.heads * spec.head_dim, *spec.temperature)
        # On a GPU, `index_select` would take a few tokens one after another.
        hidden = self.weights.embedding[tokens]
        if spec.embedding_scale != 1:
            hidden *= spec.embedding_scale
        for index in self.distinct_layers() if warmup else range(len(self.weights.layers)):
            layer = self.weights.layers[index]
            _project(self._attend(hidden, index, batch, temperature), layer.out, residual=hidden, out=hidden)
            if layer.experts:
                self._add_experts(hidden, layer, layer.experts)
            else:
                self._add_mlp(hidden, layer, hidden, layer.mlp_norm)
        return hidden

    def _attend(
        self, hidden: torch.Tensor, index: int, batch: Batch, temperature: Temperature | None
    ) -> torch.Tensor:
        spec, kind, layer = self.spec, self.spec.layers[index], self.weights.layers[index]
        temperature = None if kind.rope else temperature
        qkv = _project(hidden, layer.qkv, norm=layer.attention_norm, temperature=temperature)
        if layer.latent:
            q, k, v = self._latent_heads(hidden, qkv, layer.latent)
        else:
            heads = qkv.view(len(hidden), -1, spec.head_dim)
            q, k, v = heads.split_with_sizes([spec.heads, spec.kv_heads, spec.kv_heads], 1)
        attended = attention(
            q,
            **self.caches[index]._asdict(),
            return_lse=False,
            **batch._asdict(),
            scale=spec.attention_scale,
            window=kind.window,
            chunk=kind.chunk,
            sinks=layer.sinks,
            new_kv=(k, v),
            rope=self.ropes[index],
            pdl=PDL,
        )
        return (project_heads(attended, layer.latent.values) if layer.latent else attended).flatten(1)

    def _latent_heads(
        self, hidden: torch.Tensor, compressed: torch.Tensor, latent: LatentWeights
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The queries, and the one head of keys whose first columns are also the values."""
        width = self.spec.head_dim
        bottleneck, k = compressed[:, :-width], compressed[:, None, -width:]
        v = k[..., : len(latent.norm.weight)]
        rms_norm(v, latent.norm, out=v, pdl=PDL)
        q = _project(bottleneck if bottleneck.shape[1] else hidden, latent.query, norm=latent.query_norm)
        return project_heads(q.view(len(hidden), self.spec.heads, -1), latent.keys), k, v

    def _add_mlp(self, hidden: torch.Tensor, layer: Layer, x: torch.Tensor, norm: Norm | None) -> None:
        if layer.gate_up and layer.down:
            gated = _project(x, layer.gate_up, norm=norm, activation=self.spec.activation)
            _project(gated, layer.down, residual=hidden, out=hidden)

    def _add_experts(self, hidden: torch.Tensor, layer: Layer, weights: Experts) -> None:
        mixture, gate_up, down = self.spec.mixture, weights.gate_up, weights.down
        assert mixture is not None and isinstance(gate_up.x_scale, str | None)
        x = rms_norm(hidden, layer.mlp_norm, pdl=PDL)
        chosen = route(
            _project(x, weights.router, out_dtype=torch.float32),
            mixture.active,
            score=mixture.score,
            renormalize=mixture.renormalize,
            bias=weights.choice_bias,
            groups=mixture.groups,
            keep_groups=mixture.keep_groups,
            scale=mixture.scale,
            pdl=PDL,
        )
        experts(
            x,
            gate_up.weight,
            down.weight,
            *chosen,
            gate_up_bias=gate_up.bias,
            down_bias=down.bias,
            activation=self.spec.activation,
            shared=weights.shared,
            weigh=mixture.weigh,
            x_scale=gate_up.x_scale,
            residual=hidden,
            out=hidden,
            pdl=PDL,
        )
        self._add_mlp(hidden, layer, x, None)

    def logits(self, hidden: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        return _project(hidden, self.weights.head, norm=self.weights.norm, out=out, out_dtype=torch.float32)

    def distinct_layers(self) -> list[int]:
        """One layer of each kind. Between them they run every kernel that the model needs."""

        def form(p: Projection) -> tuple[Any, ...]:
            scales = (getattr(p.weight, "scale", None), p.x_scale)
            described = [(s.shape, s.dtype) if isinstance(s, torch.Tensor) else s for s in scales]
            return type(p.weight), getattr(p.weight, "block", None), *described

        def forms(layer: Layer) -> Iterable[tuple[Any, ...]]:
            routed = (layer.experts.gate_up, layer.experts.down) if layer.experts else ()
            return map(form, (*layer.projections, *routed))

        kinds = {
            (kind, *forms(layer)): index
            for index, (kind, layer) in enumerate(zip(self.spec.layers, self.weights.layers, strict=True))
        }
        return sorted(kinds.values())
