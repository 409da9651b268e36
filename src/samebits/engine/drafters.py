"""Guesses at a sequence's next tokens. A guess never changes a result, only how soon it comes.

Drafters work on the device, inside the step's graph. What they keep of a sequence is stored by page id in a
cache group, so it is shared, evicted and recomputed along with the model's own cache.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple, Protocol

import torch

from samebits.draft_args import CANDIDATES, HISTORY, SUFFIX
from samebits.engine.draft_policy import CHAINS, MAX_TOKENS, TREES, DraftShape
from samebits.engine.rows import Rows
from samebits.models.cache import PAGE_SIZE, KVCache, Placement, StoreSpec, store_spec
from samebits.models.decoder import Batch, Decoder, activation_bytes
from samebits.models.reach import Reach
from samebits.models.spec import Spec, Weights
from samebits.ops import drafts
from samebits.ops.drafts import Drafts

# Tokenizers give common tokens low ids. Until a token has been seen, its candidates are some of these.
COMMON_TOKENS = 4096


class Forward(NamedTuple):
    """The model's pass over the tokens [T] of a decode step."""

    tokens: torch.Tensor
    batch: Batch
    hidden: torch.Tensor  # [T, hidden], ahead of the final norm
    logits: torch.Tensor  # [T, V], with no penalties


class Drafter(Protocol):
    """`warmup` is that of `Decoder.forward`."""

    forms: tuple[DraftShape, ...]
    max_tokens: int  # of a step with its drafts, over all sequences
    cost: float  # of one draft for every sequence, as an estimated share of a plain step

    def read(self, tokens: torch.Tensor, batch: Batch, warmup: bool) -> None:
        """Hear of the tokens [T] of a prefill."""

    def draft(self, rows: Rows, form: DraftShape, warmup: bool) -> Drafts:
        """Each row's last token, and those that may follow it."""

    def beside(self, tokens: torch.Tensor, batch: Batch, warmup: bool) -> AbstractContextManager[None]:
        """Hear of the tokens [T] of a decode step, which go through the model inside."""

    def learn(self, forward: Forward, paths: torch.Tensor | None) -> None:
        """Hear what the model made of them, and if there were drafts, which paths were right."""


class Lookup:
    """Drafts what followed the best earlier match of a sequence's end, and the model's recent favourites."""

    forms, max_tokens, cost = CHAINS + TREES, MAX_TOKENS, 0.0

    def __init__(self, vocabulary: int, device: torch.device, placement: Placement, context: int) -> None:
        self._placement = placement
        # The last page takes what padding writes.
        history = torch.zeros(placement.pages + 1, PAGE_SIZE, dtype=torch.int32, device=device)
        common = torch.arange(vocabulary * CANDIDATES, dtype=torch.int32, device=device)
        self._memory = drafts.Memory(history, common.view(vocabulary, -1) % min(vocabulary, COMMON_TOKENS))
        self._out = {f: Drafts.blank(self.max_tokens // f.nodes, f.nodes, f.tree, device) for f in self.forms}

    def read(self, tokens: torch.Tensor, batch: Batch, warmup: bool) -> None:
        owners, history = batch.owners(len(tokens)), self._memory.history
        positions = batch.positions(len(tokens), owners)
        pages = self._table(batch.page_table)[owners, positions.clamp(min=0) // PAGE_SIZE]
        history[pages.masked_fill_(positions < 0, len(history) - 1), positions % PAGE_SIZE] = tokens

    def draft(self, rows: Rows, form: DraftShape, warmup: bool) -> Drafts:
        return drafts.propose(
            self._memory,
            self._table(rows.page_table),
            rows.field("token"),
            rows.field("length"),
            self._out[form],
        )

    def beside(self, tokens: torch.Tensor, batch: Batch, warmup: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def learn(self, forward: Forward, paths: torch.Tensor | None) -> None:
        """A batch too large for drafts is spared a second read of its logits."""
        tokens, batch = forward.tokens, forward.batch
        ranked = forward.logits if len(tokens) <= self.max_tokens else None
        drafts.learn(self._memory, self._table(batch.page_table), batch.seq_lens, tokens, paths, ranked)

    def _table(self, page_tables: torch.Tensor) -> torch.Tensor:
        return self._placement.tables(page_tables)[0]


class DraftModel:
    """Drafts by decoding with a smaller model. It samples with the same noise, so the two tend to agree."""

    forms: tuple[DraftShape, ...] = CHAINS[:-1]
    max_tokens = MAX_TOKENS

    def __init__(
        self, spec: Spec, weights: Weights, vocabulary: int, cost: float, placement: Placement, context: int
    ) -> None:
        """`vocabulary` is the main model's. Either model's may have more padding than the other's."""
        cache = KVCache(spec, placement, weights.embedding.dtype, weights.embedding.device)
        self._decoder, self._vocabulary, self.cost = Decoder(spec, weights, cache, context), vocabulary, cost
        self._stream = torch.cuda.Stream(self._decoder.device) if weights.embedding.is_cuda else None

    def read(self, tokens: torch.Tensor, batch: Batch, warmup: bool) -> None:
        self._forward(tokens, batch, warmup)

    def draft(self, rows: Rows, form: DraftShape, warmup: bool) -> Drafts:
        own, chain = Rows(rows.words.clone()), [rows.field("token")]
        for _ in range(form.drafts):
            logits = self._decoder.logits(self._forward(own.field("token"), own.lengthen(), warmup))
            own.sample(logits[:, : self._vocabulary])
            chain.append(own.field("token").clone())
        return Drafts(torch.stack(chain, 1))

    def _forward(self, tokens: torch.Tensor, batch: Batch, warmup: bool) -> torch.Tensor:
        if (known := self._decoder.spec.vocabulary) < self._vocabulary:
            tokens = tokens.clamp(max=known - 1)
        return self._decoder.forward(tokens, batch, warmup)

    @contextmanager
    def beside(self, tokens: torch.Tensor, batch: Batch, warmup: bool) -> Iterator[None]:
        """A small model leaves most of a GPU idle, so it reads on a stream of its own."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(tokens.device))
        with self._stream or nullcontext():
            self.read(tokens, batch, warmup)
        yield
        if self._stream:
            torch.cuda.current_stream(tokens.device).wait_stream(self._stream)

    def learn(self, forward: Forward, paths: torch.Tensor | None) -> None:
        """A draft model has nothing to update after a step."""


class Drafting(NamedTuple):
    """A kind of drafter, before the cache has a size."""

    start: Callable[[Placement, int], Drafter]  # also takes the context
    store: StoreSpec  # what it keeps of each sequence

    def refresh(self) -> None:
        """The model's weights have new values, which neither a lookup nor a draft model depends on."""

    def release(self) -> None:
        """The model's weights are gone, and neither a lookup nor a draft model holds any of them."""

    @classmethod
    def by_lookup(cls, spec: Spec, device: torch.device) -> "Drafting":
        history = StoreSpec((Reach(window=HISTORY + SUFFIX + 1),), 4 * PAGE_SIZE, small=True)
        return cls(partial(Lookup, spec.vocabulary, device), history)

    @classmethod
    def by_model(cls, spec: Spec, draft: Spec, weights: Weights) -> "Drafting":
        # A layer's weights go roughly as its width times its activations. A plain step runs both.
        ours, theirs = (len(s.layers) * s.hidden * activation_bytes(s) for s in (draft, spec))
        store = store_spec(draft, weights.embedding.dtype)
        return cls(partial(DraftModel, draft, weights, spec.vocabulary, ours / (ours + theirs)), store)
