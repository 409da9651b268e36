"""DFlash: a few layers that fill in a whole block of drafts in one pass, from the model's hidden states."""

import torch

from samebits.draft_args import MAX_NODES
from samebits.engine.draft_policy import MODEL, DraftShape
from samebits.engine.drafters.base import chains
from samebits.engine.drafters.trained import OPS, TrainedDrafter
from samebits.engine.rows import Rows
from samebits.models.cache import Placement
from samebits.models.decoder import Batch, Decoder
from samebits.models.trained import DFlash


class DFlashDrafter(TrainedDrafter):
    """A block is only as long as the chain that is checked, since its sequence has pages for no more."""

    def __init__(self, trained: DFlash, model: Decoder, placement: Placement) -> None:
        super().__init__(trained, model, placement)
        self._dflash = trained
        for options, causal in zip(self.decoder.attention_options, trained.causal, strict=True):
            options["causal"] = causal

    def forms(self, size: int) -> list[DraftShape]:
        most = min(self._dflash.block_size + self._dflash.from_anchor, MAX_NODES) - 1
        longer = chains(MODEL, sorted({min(drafts, most) for drafts in (3, 7, most)}), size)
        return longer or chains(MODEL, (1,), size)

    def passes(self, form: DraftShape) -> int:
        return 0

    def cost(self, form: DraftShape) -> float:
        return self.weight_share

    def read(self, tokens: torch.Tensor, batch: Batch, states: torch.Tensor) -> None:
        dflash = self._dflash
        features = OPS.project(states.flatten(1), dflash.fuse)
        keys_values = OPS.project(features, dflash.keys_values, norm=dflash.feature_norm)
        self.append(range(len(dflash.layers)), keys_values, batch)

    def draft(self, rows: Rows, form: DraftShape, out: torch.Tensor, warmup: bool) -> None:
        """The picks are made in turn, since the noise of each follows from those before it."""
        size, length = len(out), form.nodes - self._dflash.from_anchor
        block = out.new_full((size, length), self._dflash.mask_token)
        block[:, 0] = rows.field("token")
        starts = torch.arange(0, block.numel() + 1, length, dtype=torch.int32, device=out.device)
        seq_lens = rows.field("length").add(rows.field("live"), alpha=length)
        hidden = self.decoder.forward(
            block.flatten(), Batch(seq_lens, rows.page_table, starts, length), warmup
        )
        logits = self.logits(hidden).unflatten(0, (size, length))
        self.chain.begin(rows)
        for each in logits.unbind(1)[-form.drafts :]:
            self.chain.extend(rows, each)
        self.chain.collect(rows, form, out)
