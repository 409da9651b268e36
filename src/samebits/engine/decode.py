"""A decode step on the device, from the last tokens to the next ones. It can be a CUDA graph."""

from contextlib import nullcontext
from itertools import product

import torch

from samebits.draft_args import OUTCOME_WORDS
from samebits.engine.draft_policy import MAX_TOKENS, DraftShape
from samebits.engine.drafters import Drafter
from samebits.engine.graphs import Shape
from samebits.engine.rows import Rows
from samebits.models.decoder import Batch, Decoder
from samebits.ops import drafts
from samebits.ops.attention.rule import SHORT_CONTEXT


class DecodeStep:
    """Advances the first of `rows`, and leaves each token's `outcomes` and each node's `logits`."""

    def __init__(self, decoder: Decoder, drafter: Drafter | None, rows: Rows) -> None:
        self._decoder, self._drafter, self._rows = decoder, drafter, rows
        most, device = max(len(rows.words), MAX_TOKENS if drafter else 0), decoder.device
        self._outcomes = torch.zeros(most, OUTCOME_WORDS, dtype=torch.int32, device=device)
        self.logits = torch.empty(most, decoder.spec.vocabulary, dtype=torch.float32, device=device)
        self._starts = {
            form: torch.arange(0, MAX_TOKENS + 1, form.nodes, dtype=torch.int32, device=device)
            for form in (drafter.forms if drafter else ())
        }

    def outcomes(self, size: int, form: DraftShape) -> torch.Tensor:
        """[size, nodes, words], which in a plain step are the rows' own."""
        if not form.drafts:
            return self._rows.outcomes[:size, None]
        return self._outcomes[: size * form.nodes].unflatten(0, (size, form.nodes))

    def advance(self, shape: Shape, warmup: bool = False) -> None:
        rows = Rows(self._rows.words[: shape.size])
        if shape.form.drafts:
            self._speculate(rows, shape.form, warmup)
            return
        batch = rows.lengthen()._replace(max_seq_len=SHORT_CONTEXT if shape.short else None)
        tokens = rows.field("token")
        logits = self._predict(tokens, batch, warmup)
        if self._drafter:
            self._drafter.learn(tokens, batch, None, logits)
        rows.sample(logits)

    def _predict(self, tokens: torch.Tensor, batch: Batch, warmup: bool) -> torch.Tensor:
        with self._drafter.beside(tokens, batch, warmup) if self._drafter else nullcontext():
            return self._decoder.logits(
                self._decoder.forward(tokens, batch, warmup), self.logits[: len(tokens)]
            )

    def _speculate(self, rows: Rows, form: DraftShape, warmup: bool) -> None:
        """Sample after every node as plain decoding would, and keep what follows only right drafts."""
        assert self._drafter is not None
        size, length = len(rows.words), rows.field("length")
        drafted = self._drafter.draft(rows, form, warmup)
        tokens, mask = drafted.tokens.flatten(), None if drafted.mask is None else drafted.mask.view(-1, 1)
        seq_lens = length.add(rows.field("live"), alpha=form.nodes)
        batch = Batch(seq_lens, rows.page_table, self._starts[form][: size + 1], form.nodes, draft_mask=mask)
        places = rows.branched(drafted)
        logits = self._predict(tokens, batch, warmup)
        places.sample(logits)

        outcomes = self.outcomes(size, form)
        state = rows.field("token"), length, rows.field("key")
        drafts.accept(drafted, places.outcomes, places.field("key"), *state, outcomes)
        paths = outcomes[..., -1]
        self._drafter.learn(tokens, batch, paths, logits)
        if form.tree:
            cache = self._decoder.cache
            for table, store in product(cache.placement.tables(rows.page_table), cache.stores):
                drafts.move(store, table, seq_lens, paths)
