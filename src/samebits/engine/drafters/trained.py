"""What the drafters have in common that read the model's hidden states."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from samebits.engine.draft_policy import CHEAP_TOKENS, MODEL
from samebits.engine.drafters.decoding import Stepwise
from samebits.models.cache import KVCache, Placement, StoreSpec, store_spec
from samebits.models.decoder import PDL, Batch, Decoder, Taps
from samebits.models.layers.context import Ops
from samebits.models.spec import Spec, Weights
from samebits.models.trained import Trained
from samebits.ops.attention.append import append_kv

OPS = Ops(PDL)


def _unwindowed(spec: Spec) -> Spec:
    """A drafter keeps every key, whatever its windows, so that one page table serves all its layers."""
    layers: Any = spec.layers
    return replace(spec, layers=tuple(k._replace(mixer=replace(k.mixer, window=None)) for k in layers))


class TrainedDrafter(Stepwise):
    """It fills its cache after every pass of the model, for wrong drafts too, which later steps overwrite."""

    source = MODEL

    def __init__(self, trained: Trained, model: Decoder, placement: Placement) -> None:
        super().__init__(model.device)
        shared, self._taps, self._tokens = model.weights, trained.taps, trained.tokens
        embedding = shared.embedding if trained.embedding is None else trained.embedding
        weights = Weights(embedding, trained.layers, trained.norm, trained.head or shared.head)
        self._dtype, self._tapped_width = shared.embedding.dtype, model.spec.hidden
        cache = KVCache(_unwindowed(trained.spec), placement, self._dtype, model.device)
        self.decoder = Decoder(trained.spec, weights, cache, model.context)
        self.weight_share = weights.step_bytes / shared.step_bytes
        self.cache_share = cache.token_bytes / model.cache.token_bytes
        rows = 0 if trained.tokens is None else CHEAP_TOKENS
        shape = (rows, model.spec.vocabulary)
        self._spread = torch.full(shape, -torch.inf, dtype=torch.float32, device=model.device)

    @classmethod
    def store(cls, trained: Trained, dtype: torch.dtype) -> StoreSpec:
        return store_spec(_unwindowed(trained.spec), dtype)

    @abstractmethod
    def read(self, tokens: torch.Tensor, batch: Batch, states: torch.Tensor) -> None:
        """Fill the cache from the model's tapped states [T, taps, hidden], which may be overwritten."""

    @contextmanager
    def prefilling(self, tokens: torch.Tensor, batch: Batch, warmup: bool) -> Iterator[Taps]:
        states = tokens.new_empty(len(tokens), len(self._taps), self._tapped_width, dtype=self._dtype)
        yield Taps(self._taps, states)
        self.read(tokens, batch, states)

    decoding = prefilling

    def append(self, layers: range, keys_values: torch.Tensor, batch: Batch) -> None:
        """Put those layers' keys and values, which lie side by side, in the cache."""
        (table,), shape = self.decoder.cache.placement.tables(batch.page_table), self.decoder.spec.layers[0]
        heads = keys_values.unflatten(1, (len(layers), 2, shape.mixer.cache.heads, -1))
        for layer, both in zip(layers, heads.unbind(1), strict=True):
            options = self.decoder.attention_options[layer]
            cache = options["k_cache"], options["v_cache"], batch.seq_lens
            k, v = both.unbind(1)
            append_kv(k, v, *cache, page_table=table, q_starts=batch.q_starts, rope=options["rope"], pdl=PDL)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Over the model's whole vocabulary, so that each token gets the model's own noise."""
        logits = self.decoder.logits(hidden)
        return (
            logits
            if self._tokens is None
            else self._spread[: len(logits)].index_copy_(1, self._tokens, logits)
        )
