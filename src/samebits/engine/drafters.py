"""Guesses at a sequence's next tokens. A guess never changes a result, only how soon it comes.

Drafters work on the device, inside the step's graph. What they keep of a sequence is stored by the ids of
its pages, so it is shared, evicted and recomputed along with the model's own cache.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import torch

from samebits.engine.rows import Rows
from samebits.models.cache import PAGE_SIZE, page_bytes
from samebits.models.decoder import Batch, Decoder, activation_bytes
from samebits.models.spec import Spec, Weights

# A lookup compares this many of the last tokens with each place in this many of the last positions.
SUFFIX, HISTORY = 8, 8192
_LAST = 1 << (SUFFIX - 1)  # what a match of the last token is worth


class Drafter(Protocol):
    """`brief` is that of `Decoder.forward`."""

    def read(self, tokens: torch.Tensor, batch: Batch, brief: bool) -> None:
        """Hear of tokens [T] that are going through the model."""

    def draft(self, rows: Rows, count: int, brief: bool) -> torch.Tensor:
        """int32 [rows, count]: the tokens that may follow each row's last."""

    def learn(self, tokens: torch.Tensor, picks: torch.Tensor) -> None:
        """Hear what the model picked after each of some tokens, wrong drafts included."""


class Lookup:
    """Drafts what followed the best earlier match of a sequence's end.

    Where the last token is new to the sequence, it follows what the model last picked after each token.
    """

    def __init__(self, vocabulary: int, device: torch.device, pages: int, context: int) -> None:
        # The last entry takes what padding rows write.
        self._tokens = torch.zeros(pages * PAGE_SIZE + 1, dtype=torch.int32, device=device)
        self._successors = torch.zeros(vocabulary, dtype=torch.int32, device=device)
        self._ages = torch.arange(min(context, HISTORY) + SUFFIX, device=device)
        # A match of a later token outweighs those of all before it.
        self._worth = torch.tensor([_LAST >> age for age in range(SUFFIX)], device=device)

    def read(self, tokens: torch.Tensor, batch: Batch, brief: bool) -> None:
        owners = batch.owners(len(tokens))
        positions = batch.positions(len(tokens), owners)
        pages = batch.page_table[owners, positions.clamp(min=0) // PAGE_SIZE]
        slots = pages * PAGE_SIZE + positions % PAGE_SIZE
        self._tokens[slots.masked_fill(positions < 0, len(self._tokens) - 1)] = tokens

    def draft(self, rows: Rows, count: int, brief: bool) -> torch.Tensor:
        recent = self._recent(rows)
        # Entry i is for the place i + 1 tokens back. Among equal matches, `max` takes the latest.
        matches = (recent[:, 1:].unfold(1, SUFFIX, 1) == recent[:, None, :SUFFIX]) * self._worth
        worth, back = matches.sum(2).max(1, keepdim=True)
        # A copy that reaches the present goes round again, as a loop would.
        copied = recent.gather(1, back - self._ages[:count] % (back + 1))
        chain = [rows.field("token")]
        for _ in range(count):
            chain.append(self._successors.index_select(0, chain[-1]))
        return torch.where(worth >= _LAST, copied, torch.stack(chain[1:], 1))

    def learn(self, tokens: torch.Tensor, picks: torch.Tensor) -> None:
        self._successors[tokens] = picks

    def _recent(self, rows: Rows) -> torch.Tensor:
        """Each row's tokens from the last backwards, and -1 before its first."""
        positions = rows.field("length")[:, None] - self._ages
        inside = positions.clamp(min=0)
        pages = rows.page_table.gather(1, inside // PAGE_SIZE)
        recent = self._tokens[(inside % PAGE_SIZE).add_(pages, alpha=PAGE_SIZE)].masked_fill_(
            positions < 0, -1
        )
        recent[:, 0] = rows.field("token")
        return recent


class DraftModel:
    """Drafts by decoding with a smaller model. It samples with the same noise, so the two tend to agree."""

    def __init__(self, spec: Spec, weights: Weights, pages: int, context: int) -> None:
        self._decoder = Decoder(spec, weights, pages, context)

    def read(self, tokens: torch.Tensor, batch: Batch, brief: bool) -> None:
        self._decoder.forward(tokens, batch, brief)

    def draft(self, rows: Rows, count: int, brief: bool) -> torch.Tensor:
        own, drafts = Rows(rows.words.clone()), []
        for _ in range(count):
            own.sample(self._decoder.logits(self._decoder.forward(own.field("token"), own.lengthen(), brief)))
            drafts.append(own.field("token").clone())
        return torch.stack(drafts, 1)

    def learn(self, tokens: torch.Tensor, picks: torch.Tensor) -> None:
        """Its weights are all that it knows."""


class Drafting(NamedTuple):
    """A kind of drafter, before the cache has a size."""

    start: Callable[[int, int], Drafter]  # takes the pages and the context
    page_bytes: int  # that it adds to each page
    cost: float  # of one draft for every sequence, as a share of a plain step

    @classmethod
    def by_lookup(cls, spec: Spec, device: torch.device) -> "Drafting":
        return cls(partial(Lookup, spec.vocabulary, device), 4 * PAGE_SIZE, 0.0)

    @classmethod
    def by_model(cls, spec: Spec, draft: Spec, weights: Weights) -> "Drafting":
        if draft.vocabulary != spec.vocabulary:
            raise ValueError(
                f"speculate names a model with a vocabulary of {draft.vocabulary}; it must have the main "
                f"model's, of {spec.vocabulary}"
            )
        # A layer's weights go roughly as its width times its activations. A plain step runs both.
        ours, theirs = (len(s.layers) * s.hidden * activation_bytes(s) for s in (draft, spec))
        size = page_bytes(draft, weights.embedding.dtype)
        return cls(partial(DraftModel, draft, weights), size, ours / (ours + theirs))
