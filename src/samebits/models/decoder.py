"""The decoder: token ids and a paged cache in, logits out. Prefill and decode run the same code."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from samebits.models.cache import KVCache
from samebits.models.layers.block import block, embed, head, scale_lookup
from samebits.models.layers.context import Context, Ops
from samebits.models.layers.gemma import per_layer_inputs
from samebits.models.spec import Layer, LayerSpec, Projection, Spec, Weights
from samebits.models.states import States, StateSlots
from samebits.operands import DeltaRule
from samebits.ops.attention.op import attention
from samebits.ops.delta.op import delta_rule
from samebits.ops.logit_cap import cap_logits

# No kernel of a step writes a weight, a length or the page table, so all of them may load early.
PDL = "early"
_OPS = Ops(PDL)


class Batch(NamedTuple):
    """Where a step's tokens sit, as `attention` takes it."""

    seq_lens: torch.Tensor
    page_table: torch.Tensor  # those of all cache groups, side by side
    q_starts: torch.Tensor | None = None
    max_q_len: int | None = None
    max_seq_len: int | None = None
    draft_mask: torch.Tensor | None = None  # of one word
    beam_indices: torch.Tensor | None = None
    shared_prefix: tuple[torch.Tensor, torch.Tensor] | None = None
    slots: StateSlots | None = None  # only recurrent layers read this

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


class Taps(NamedTuple):
    """Asks a pass for the hidden states that enter some layers. The layer after the last one may be named."""

    layers: tuple[int, ...]
    states: torch.Tensor  # [T, taps, hidden]

    def fill(self, layer: int, hidden: torch.Tensor, scale: float) -> None:
        for index, tapped in enumerate(self.layers):
            if tapped == layer:
                torch.mul(hidden, scale, out=self.states[:, index])


def activation_bytes(spec: Spec) -> int:
    """A bound on what `forward` holds at once for each token, with an FP8 copy of a projection's input."""
    sublayers = (sublayer for layer in spec.layers for sublayer in layer)
    per_layer = 10 * len(spec.layers) * spec.per_layer_width
    return 4 * spec.hidden + per_layer + max(sublayer.activation_bytes(spec.hidden) for sublayer in sublayers)


class Step(Context):
    """One batch on a decoder's paged cache."""

    def __init__(self, decoder: "Decoder", batch: Batch, tokens: int) -> None:
        super().__init__(PDL, in_place=True)
        self.layer_options, self.group_of = decoder.attention_options, decoder.cache.group_of
        tables = decoder.cache.placement.tables(batch.page_table)
        options = batch._asdict()
        del options["slots"]
        self.group_options = [{**options, "page_table": table} for table in tables]
        self.states, self.batch, self.tokens = decoder.states, batch, tokens
        if decoder.needs_positions:
            self.positions = batch.positions(tokens)

    def attend(
        self,
        layer: int,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        scale: float | None,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        return attention(
            q,
            **self.layer_options[layer],
            **self.group_options[self.group_of[layer]],
            return_lse=False,
            scale=scale,
            sinks=sinks,
            new_kv=(k, v),
            pdl=PDL,
        )

    def recurrent_inputs(self, layer: int) -> torch.Tensor | None:
        assert self.states is not None and self.batch.slots is not None
        return self.states.drafted[layer][: self.tokens] if self.batch.slots.tentative else None

    def recur(self, layer: int, inputs: Sequence[Any], rule: DeltaRule) -> torch.Tensor:
        batch = self.batch
        assert self.states is not None and batch.slots is not None
        qkv, gate, b, a = inputs
        options = {"q_starts": batch.q_starts, "max_q_len": batch.max_q_len, **batch.slots.keywords()}
        return delta_rule(qkv, gate, b, a, rule, self.states.layers[layer], **options, pdl=self.pdl)


class Decoder:
    """A model's weights and its cache, for sequences of up to `context` tokens."""

    def __init__(self, spec: Spec, weights: Weights, cache: KVCache, context: int) -> None:
        self.spec, self.weights, self.cache, self.context = spec, weights, cache, context
        self.device = weights.embedding.device
        slots, dtype = cache.placement.slots, weights.embedding.dtype
        self.states = States(spec, slots, dtype, self.device) if spec.recurrent else None
        self.needs_positions = any(layer.mixer.needs_positions for layer in spec.layers)
        ropes = {layer.mixer.rope for layer in spec.layers}
        tables = {rope: rope.table(context, self.device) for rope in ropes if rope}
        # The keywords of `attention` that belong to each layer.
        self.attention_options: list[dict[str, Any]] = [
            {
                **({} if mixer.state else cache.layers[index]._asdict()),
                "window": mixer.cache.window,
                "chunk": mixer.cache.chunk,
                "rope": mixer.make_rope(layer.mixer, tables[mixer.rope]) if mixer.rope else None,
            }
            for index, ((mixer, _), layer) in enumerate(zip(spec.layers, weights.layers, strict=True))
        ]

    def with_weights(self, weights: Weights) -> "Decoder":
        """A decoder on the same cache, with other matrices and the same norms."""
        other = copy.copy(self)
        other.weights = weights
        return other

    def forward(
        self, tokens: torch.Tensor, batch: Batch, warmup: bool = False, taps: Taps | None = None
    ) -> torch.Tensor:
        """The hidden states [T, hidden] of tokens [T], whose keys and values go into the cache.

        A `warmup` pass runs only one layer of each kind, which is enough to compile every kernel.
        """
        spec, weights, step = self.spec, self.weights, Step(self, batch, len(tokens))
        hidden = embed(spec, weights.embedding, tokens)
        if own := weights.per_layer:
            rows = scale_lookup(spec.per_layer_width**0.5, own.table[tokens])
            step.per_layer_inputs = per_layer_inputs(rows, hidden, own.projection, own.norm, step)
        for index in self.distinct_layers() if warmup else range(len(spec.layers)):
            if taps:
                taps.fill(index, hidden, spec.residual_scale)
            hidden = block(spec.layers[index], weights.layers[index], hidden, step, index)
        if taps:
            taps.fill(len(spec.layers), hidden, spec.residual_scale)
        return hidden

    def accept(self, batch: Batch, counts: torch.Tensor, warmup: bool = False) -> None:
        """Advance each state by the first `counts` tokens of its chain, which a tentative pass has read."""
        assert self.states is not None and batch.slots is not None and batch.max_q_len is not None
        slots = StateSlots(batch.slots.sources, batch.slots.targets, (counts, batch.slots.sources))
        step = Step(self, batch._replace(slots=slots), len(counts) * batch.max_q_len)
        # The kernel just ahead of these wrote `counts`.
        step.pdl = "safe"
        for index, drafted in list(self.states.drafted.items())[: 1 if warmup else None]:
            mixer: Any = self.spec.layers[index].mixer
            qkv, _, b, a = drafted[: step.tokens].split_with_sizes(mixer.state.widths, 1)
            step.recur(index, (qkv, None, b, a), mixer.make_rule(self.weights.layers[index].mixer))

    def logits(self, hidden: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        return cap_logits(self.uncapped_logits(hidden, out), self.spec.logit_cap)

    def uncapped_logits(self, hidden: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        return head(hidden, self.weights.norm, self.weights.head, _OPS, out)

    def distinct_layers(self) -> list[int]:
        """One layer of each kind. Between them they run every kernel that the model needs."""

        def form(p: Projection) -> tuple[Any, ...]:
            scales = (getattr(p.weight, "scale", None), p.x_scale)
            described = [(s.shape, s.dtype) if isinstance(s, torch.Tensor) else s for s in scales]
            return type(p.weight), getattr(p.weight, "block", None), *described

        def forms(kind: LayerSpec, layer: Layer) -> Iterable[tuple[Any, ...]]:
            experts = kind.mlp.experts_of(layer.mlp)
            routed = (experts.gate_up, experts.down) if experts else ()
            return map(form, (*layer.projections, *routed))

        kinds = {
            (kind, *forms(kind, layer)): index
            for index, (kind, layer) in enumerate(zip(self.spec.layers, self.weights.layers, strict=True))
        }
        owners = {self.spec.layers[index].mixer.cache.owner for index in kinds.values()}
        return sorted({*kinds.values(), *(owner for owner in owners if owner is not None)})
