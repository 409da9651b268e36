"""EAGLE-3: a small decoder that goes on from the model's hidden states, one draft at a time.

Its entry at a position is made of that position's feature and of the next token. So the entry of a
sequence's last position waits for the next step, and the features are kept beside the keys and values.
"""

from typing import Any

import torch

from samebits.engine.draft_policy import MODEL, DraftShape
from samebits.engine.drafters.base import Process, chains
from samebits.engine.drafters.positions import PositionStore
from samebits.engine.drafters.trained import OPS, TrainedDrafter
from samebits.engine.rows import Rows
from samebits.models.cache import PAGE_SIZE, Placement, StoreSpec
from samebits.models.decoder import Batch, Decoder, Step
from samebits.models.layers.block import block, embed
from samebits.models.trained import Eagle3, Trained


class Eagle3Drafter(TrainedDrafter):
    def __init__(self, trained: Eagle3, model: Decoder, placement: Placement) -> None:
        super().__init__(trained, model, placement)
        self._eagle, width, dtype = trained, trained.spec.hidden, model.weights.embedding.dtype
        self._features = PositionStore(placement, [width], dtype, model.device)
        # The feature that each sequence's next draft is made from.
        self._latest = torch.zeros(self.chain.capacity, width, dtype=dtype, device=model.device)

    @classmethod
    def store(cls, trained: Trained, dtype: torch.dtype) -> StoreSpec:
        cache, features = super().store(trained, dtype), PAGE_SIZE * trained.spec.hidden * dtype.itemsize
        return cache._replace(page_bytes=cache.page_bytes + features, lookahead=1)

    def forms(self, size: int) -> list[DraftShape]:
        return chains(MODEL, (1, 3, 4, 7), size)

    def read(self, tokens: torch.Tensor, batch: Batch, states: torch.Tensor) -> None:
        eagle, last = self._eagle, len(self._eagle.layers) - 1
        for tapped, tap_norm in zip(states.unbind(1), eagle.tap_norms, strict=False):
            OPS.normalize(tapped, tap_norm, out=tapped)
        self._features.write(batch, OPS.project(states.flatten(1), eagle.fuse, norm=eagle.taps_norm))
        entries = batch._replace(seq_lens=(batch.seq_lens - 1).clamp_(min=0))
        features = self._features.read(entries, len(tokens))
        # No later layer needs the last one's output.
        if last:
            x, norm = self._run(tokens, features, entries, last), eagle.layers[last].mixer_norm
        else:
            x, norm = self._inputs(tokens, features), None
        self.append(range(last, last + 1), OPS.project(x, eagle.keys_values, norm=norm), entries)

    def begin(self, rows: Rows) -> None:
        super().begin(rows)
        size = len(rows.words)
        self._latest[:size] = self._features.read(Batch(rows.field("length"), rows.page_table), size)

    def extend(self, rows: Rows, process: Process, warmup: bool) -> None:
        ends, eagle = self.chain.ends(rows), self._eagle
        entries = Batch(ends.field("length") - ends.field("live"), rows.page_table)
        hidden = self._run(ends.field("token"), self._latest[: len(rows.words)], entries, len(eagle.layers))
        self.chain.extend(rows, process(ends, self.logits(hidden)))
        if eagle.norm_output:
            OPS.normalize(hidden, eagle.norm, out=hidden)

    def _inputs(self, tokens: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        """The first layer's, [T, 2 x hidden]."""
        embedded = embed(self.decoder.spec, self.decoder.weights.embedding, tokens)
        both, norm = features.new_empty(len(tokens), 2, features.shape[1]), self._eagle.layers[0].mixer_norm
        assert norm is not None
        OPS.normalize(embedded, norm, out=both[:, 0])
        OPS.normalize(features, self._eagle.feature_norm, out=both[:, 1])
        return both.flatten(1)

    def _run(self, tokens: torch.Tensor, features: torch.Tensor, entries: Batch, layers: int) -> torch.Tensor:
        """Turn `features` into the residual stream after that many layers, in place."""
        kinds: Any = self.decoder.spec.layers
        (mixer, mlp), first, step = kinds[0], self._eagle.layers[0], Step(self.decoder, entries, len(tokens))
        x = self._inputs(tokens, features)
        heads = step.project(x, first.mixer.qkv).unflatten(1, (-1, mixer.head_dim))
        q, k, v = heads.split_with_sizes([mixer.heads, mixer.kv_heads, mixer.kv_heads], 1)
        attended = step.attend(0, q, k, v, None, None).flatten(1)
        residual = x[:, features.shape[1] :] if self._eagle.norm_before_residual else features
        step.project(attended, first.mixer.out, residual=residual, out=features)
        hidden = mlp.forward(first.mlp, features, first.mlp_norm, step, 0)
        for index in range(1, layers):
            hidden = block(kinds[index], self._eagle.layers[index], hidden, step, index)
        return hidden
