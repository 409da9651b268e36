"""A model's own multi-token prediction head. It drafts as EAGLE-3 does, from the last hidden state."""

import torch

from samebits.engine.drafters.eagle3 import Eagle3Drafter
from samebits.engine.drafters.trained import OPS
from samebits.models.cache import Placement
from samebits.models.decoder import Batch, Decoder, Step
from samebits.models.layers.block import block, embed
from samebits.models.trained import Mtp


class MtpDrafter(Eagle3Drafter):
    def __init__(self, trained: Mtp, model: Decoder, placement: Placement) -> None:
        super().__init__(trained, model, placement)
        self._mtp, self._model_norm = trained, model.weights.norm

    def read(self, tokens: torch.Tensor, batch: Batch, states: torch.Tensor) -> None:
        self._features.write(batch, OPS.normalize(states[:, 0], self._model_norm))
        entries = batch._replace(seq_lens=(batch.seq_lens - 1).clamp_(min=0))
        x = self._inputs(tokens, self._features.read(entries, len(tokens)))
        self.append(
            range(1), OPS.project(x, self._mtp.keys_values, norm=self._mtp.layers[0].mixer_norm), entries
        )

    def _inputs(self, tokens: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        """The layer's, which overwrite `features`."""
        embedded = embed(self.decoder.spec, self.decoder.weights.embedding, tokens)
        both = features.new_empty(len(tokens), 2, features.shape[1])
        OPS.normalize(embedded, self._mtp.embedding_norm, out=both[:, 0])
        OPS.normalize(features, self._mtp.feature_norm, out=both[:, 1])
        return OPS.project(both.flatten(1), self._mtp.fuse, out=features)

    def _run(self, tokens: torch.Tensor, features: torch.Tensor, entries: Batch, layers: int) -> torch.Tensor:
        (kind,), step = self.decoder.spec.layers, Step(self.decoder, entries, len(tokens))
        return block(kind, self._mtp.layers[0], self._inputs(tokens, features), step, 0)
