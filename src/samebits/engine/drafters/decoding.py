"""Drafters that decode as the model does: its own 4-bit copy, and a smaller model."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from samebits.draft_args import SHORTLIST
from samebits.engine.draft_policy import CHEAP_TOKENS, COPY, MAX_TOKENS, MODEL, DraftShape
from samebits.engine.drafters.base import Drafter, Process, chains
from samebits.engine.drafters.chain import Chain
from samebits.engine.layout import SPARE_SLOTS
from samebits.engine.rows import Rows
from samebits.formats import PackedWeight
from samebits.models.cache import KVCache, Placement
from samebits.models.decoder import Batch, Decoder
from samebits.models.spec import Spec, Weights
from samebits.models.states import StateSlots
from samebits.ops.logit_cap import cap_logits
from samebits.ops.rescore import rescore

# From this many sequences, a runner-up costs about as much to check as it gains.
CROWD = 8


class Stepwise(Drafter):
    """A drafter that makes one pass for each draft of a chain."""

    def __init__(self, device: torch.device) -> None:
        self.chain = Chain(device)

    def passes(self, form: DraftShape) -> int:
        return form.depth

    def begin(self, rows: Rows) -> None:
        self.chain.begin(rows)

    def draft(self, rows: Rows, form: DraftShape, out: torch.Tensor, warmup: bool) -> None:
        self.chain.collect(rows, form, out)


class _Decoding(Stepwise):
    """Its passes are a decoder's. They take any recurrent states on in spare slots, past the pool's own."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder.device)
        self._decoder, end = decoder, decoder.cache.placement.slots
        self._targets = torch.arange(end - SPARE_SLOTS, end, dtype=torch.int32, device=decoder.device)
        self._sources = self._targets.clone()

    def begin(self, rows: Rows) -> None:
        super().begin(rows)
        if self._decoder.states:
            self._sources[: len(rows.words)] = rows.field("state")

    def _offered(self, forms: list[DraftShape], size: int) -> list[DraftShape]:
        return [] if self._decoder.states and size > SPARE_SLOTS else forms

    def _next_hidden(self, tokens: torch.Tensor, rows: Rows, warmup: bool) -> torch.Tensor:
        sources, targets = self._sources[: len(tokens)], self._targets[: len(tokens)]
        batch = self.chain.batch(rows)._replace(slots=StateSlots(sources, targets))
        hidden = self._decoder.forward(tokens, batch, warmup)
        if self._decoder.states:
            sources.copy_(targets)
        return hidden


class SelfDrafter(_Decoding):
    """It reads the model's own cache, and writes only the slots that the check then overwrites.

    Rounding the head can cost as many drafts as rounding all the layers does, so the likeliest tokens get
    their logits from the model's own head.
    """

    source, cache_share = COPY, 1.0

    def __init__(self, model: Decoder, copy: Weights) -> None:
        super().__init__(model.with_weights(copy))
        self._head = model.weights.head.weight
        self._shortlists = torch.zeros(Chain.capacity * SHORTLIST, dtype=torch.int32, device=model.device)
        self.weight_share = copy.step_bytes / model.weights.step_bytes

    def forms(self, size: int) -> list[DraftShape]:
        if self._decoder.states:
            # A state follows one path, so it cannot serve a tree.
            return self._offered(chains(COPY, (1, 3, 5), size), size)
        trees = [DraftShape(2 * depth, True, COPY) for depth in (1, 3, 5)]
        trees = [tree for tree in trees if size <= CROWD and size * tree.nodes <= CHEAP_TOKENS]
        return trees + (chains(COPY, (1, 2, 3), size, MAX_TOKENS) if size >= CROWD else [])

    def extend(self, rows: Rows, process: Process, warmup: bool) -> None:
        ends = self.chain.ends(rows)
        hidden = self._next_hidden(ends.field("token"), rows, warmup)
        logits = self._decoder.uncapped_logits(hidden)
        if isinstance(self._head, torch.Tensor | PackedWeight):
            rescore(logits, hidden, self._decoder.weights.norm, self._head, self._shortlists)
        self.chain.extend(rows, process(ends, cap_logits(logits, self._decoder.spec.logit_cap)))


class DraftModel(_Decoding):
    """A smaller model with a cache of its own. Either model may pad its vocabulary more than the other."""

    source = MODEL

    def __init__(self, spec: Spec, weights: Weights, model: Decoder, placement: Placement) -> None:
        cache = KVCache(spec, placement, weights.embedding.dtype, model.device)
        super().__init__(Decoder(spec, weights, cache, model.context))
        self.follower, self._vocabulary = self._decoder, model.spec.vocabulary
        self._stream = torch.cuda.Stream(model.device) if weights.embedding.is_cuda else None
        # A plain step runs both models.
        self.weight_share = weights.step_bytes / (weights.step_bytes + model.weights.step_bytes)
        self.cache_share = cache.token_bytes / (cache.token_bytes + model.cache.token_bytes)

    def forms(self, size: int) -> list[DraftShape]:
        return self._offered(chains(MODEL, (1, 3, 7), size), size)

    def extend(self, rows: Rows, process: Process, warmup: bool) -> None:
        hidden = self._next_hidden(self._known(self.chain.ends(rows).field("token")), rows, warmup)
        self.chain.extend(rows, self._decoder.logits(hidden)[:, : self._vocabulary])

    @contextmanager
    def prefilling(self, tokens: torch.Tensor, batch: Batch, warmup: bool) -> Iterator[None]:
        self._decoder.forward(self._known(tokens), batch, warmup)
        yield

    @contextmanager
    def decoding(self, tokens: torch.Tensor, batch: Batch, warmup: bool) -> Iterator[None]:
        """A small model leaves most of a GPU idle, so it reads on a stream of its own."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(tokens.device))
        with self._stream or nullcontext():
            self._decoder.forward(self._known(tokens), batch, warmup)
        yield
        if self._stream:
            torch.cuda.current_stream(tokens.device).wait_stream(self._stream)

    def _known(self, tokens: torch.Tensor) -> torch.Tensor:
        known = self._decoder.spec.vocabulary
        return tokens.clamp(max=known - 1) if known < self._vocabulary else tokens
