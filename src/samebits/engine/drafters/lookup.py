"""Drafts from the text so far, with no weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from samebits.draft_args import HISTORY, SUFFIX
from samebits.engine.draft_policy import LOOKUP, DraftShape
from samebits.engine.drafters.base import Drafter, chains
from samebits.engine.drafters.positions import PositionStore
from samebits.engine.rows import Rows
from samebits.models.cache import PAGE_SIZE, Placement, StoreSpec
from samebits.models.decoder import Batch, Decoder
from samebits.models.reach import Reach
from samebits.ops import drafts


class Lookup(Drafter):
    """Drafts what followed the best earlier match of a sequence's end, in that sequence alone."""

    source = LOOKUP
    store = StoreSpec((Reach(window=HISTORY + SUFFIX + 1),), 4 * PAGE_SIZE, small=True)

    def __init__(self, model: Decoder, placement: Placement) -> None:
        self._vocabulary, self._routed = model.spec.vocabulary, model.spec.routed
        self._history = PositionStore(placement, (), torch.int32, model.device)
        # Whatever is read from it must be a token.
        self._history.pages.zero_()

    def forms(self, size: int) -> list[DraftShape]:
        """Three drafts cost hardly more than one, unless each of them visits further experts."""
        longer = chains(LOOKUP, (3, 7, 15), size)
        return chains(LOOKUP, (1,), size) + longer if self._routed or not longer else longer

    @contextmanager
    def prefilling(self, tokens: torch.Tensor, batch: Batch, warmup: bool) -> Iterator[None]:
        self._history.write(batch, tokens)
        yield

    def draft(self, rows: Rows, form: DraftShape, out: torch.Tensor, warmup: bool) -> None:
        history, table = self._history.pages, self._history.table(rows.page_table)
        drafts.propose(history, table, rows.field("token"), rows.field("length"), out, self._vocabulary)

    def learn(self, tokens: torch.Tensor, batch: Batch, paths: torch.Tensor | None) -> None:
        drafts.learn(
            self._history.pages, self._history.table(batch.page_table), batch.seq_lens, tokens, paths
        )
