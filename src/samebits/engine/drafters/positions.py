"""A value for each position of each sequence, kept by page id as keys and values are."""

from collections.abc import Sequence

import torch

from samebits.models.cache import PAGE_SIZE, Placement
from samebits.models.decoder import Batch


class PositionStore:
    def __init__(
        self, placement: Placement, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._placement = placement
        # The last page stands in for the positions below 0, which padding has.
        self.pages = torch.empty(placement.pages + 1, PAGE_SIZE, *shape, dtype=dtype, device=device)
        # Steps are timed on the first page, which no sequence may have written.
        self.pages[0], self.pages[-1] = 0, 0

    def table(self, page_tables: torch.Tensor) -> torch.Tensor:
        return self._placement.tables(page_tables)[0]

    def write(self, batch: Batch, values: torch.Tensor) -> None:
        """Store a value for each of the batch's tokens."""
        self.pages[self._places(batch, len(values))] = values

    def read(self, batch: Batch, tokens: int) -> torch.Tensor:
        """The values at the positions of the batch's tokens."""
        return self.pages[self._places(batch, tokens)]

    def _places(self, batch: Batch, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        owners = batch.owners(tokens)
        positions = batch.positions(tokens, owners)
        pages = self.table(batch.page_table)[owners, positions.clamp(min=0) // PAGE_SIZE]
        return pages.masked_fill_(positions < 0, len(self.pages) - 1), positions % PAGE_SIZE
