"""A decode step on the device, from the last tokens to the next ones. It can be a CUDA graph.

Its stages are draft, forward, process, sample and commit. Only a step with drafts has the first, and only a
step in which some sequence has penalties, a bias or `min_tokens` has the third.
"""

from contextlib import nullcontext
from itertools import product

import torch

from samebits.draft_args import OUTCOME_WORDS
from samebits.engine.draft_policy import DraftShape
from samebits.engine.drafters import Drafter, Forward
from samebits.engine.graphs import Shape
from samebits.engine.rows import Rows
from samebits.engine.slots import Slots
from samebits.models.decoder import Batch, Decoder
from samebits.ops import drafts
from samebits.ops.attention.rule import SHORT_CONTEXT
from samebits.ops.drafts import Drafts


class DecodeStep:
    """Advances the first of `rows`, and leaves each token's `outcomes` and each node's `logits`."""

    def __init__(self, decoder: Decoder, drafter: Drafter | None, rows: Rows) -> None:
        self._decoder, self._drafter, self._rows = decoder, drafter, rows
        drafted = drafter.max_tokens if drafter else 0
        most, vocabulary, device = max(len(rows.words), drafted), decoder.spec.vocabulary, decoder.device
        self._outcomes = torch.zeros(most, OUTCOME_WORDS, dtype=torch.int32, device=device)
        self.logits = torch.empty(most, vocabulary, dtype=torch.float32, device=device)
        self.slots = Slots(len(rows.words), most, vocabulary, device)
        self._starts = {
            form: torch.arange(0, drafted + 1, form.nodes, dtype=torch.int32, device=device)
            for form in (drafter.forms if drafter else ())
        }

    def outcomes(self, size: int, form: DraftShape) -> torch.Tensor:
        """[size, nodes, words], which in a plain step are the rows' own."""
        if not form.drafts:
            return self._rows.outcomes[:size, None]
        return self._outcomes[: size * form.nodes].unflatten(0, (size, form.nodes))

    def advance(self, shape: Shape, warmup: bool = False) -> None:
        """With no drafts, a shape that has `process` only picks again, so the plain one must run before it.

        Nothing else in a plain step depends on the pick, and this saves a second graph of the whole model.
        """
        rows = Rows(self._rows.words[: shape.size])
        if shape.form.drafts:
            self._speculate(rows, shape, warmup)
        elif shape.process:
            self.slots.sample(rows, self.logits[: shape.size])
        else:
            self._plain(rows, shape, warmup)

    def _plain(self, rows: Rows, shape: Shape, warmup: bool) -> None:
        batch = rows.lengthen()._replace(max_seq_len=SHORT_CONTEXT if shape.short else None)
        forward = self._forward(rows.field("token"), batch, warmup)
        if self._drafter:
            # It must see the tokens before sampling overwrites them.
            self._drafter.learn(forward, None)
        rows.sample(forward.logits)

    def _speculate(self, rows: Rows, shape: Shape, warmup: bool) -> None:
        """Sample after every node as plain decoding would, and keep what follows only right drafts."""
        drafted, batch = self._draft(rows, shape.form, warmup)
        nodes = rows.branched(drafted)
        forward = self._forward(drafted.tokens.flatten(), batch, warmup)
        processed = self.slots.process(nodes, forward.logits, drafted) if shape.process else None
        nodes.sample(forward.logits, processed)
        self._commit(rows, shape, drafted, nodes, forward)

    def _draft(self, rows: Rows, form: DraftShape, warmup: bool) -> tuple[Drafts, Batch]:
        """Returns the drafts, and the batch in which the model checks them."""
        assert self._drafter is not None
        drafted = self._drafter.draft(rows, form, warmup)
        mask = None if drafted.mask is None else drafted.mask.view(-1, 1)
        seq_lens = rows.field("length").add(rows.field("live"), alpha=form.nodes)
        starts = self._starts[form][: len(seq_lens) + 1]
        return drafted, Batch(seq_lens, rows.page_table, starts, form.nodes, draft_mask=mask)

    def _forward(self, tokens: torch.Tensor, batch: Batch, warmup: bool) -> Forward:
        with self._drafter.beside(tokens, batch, warmup) if self._drafter else nullcontext():
            hidden = self._decoder.forward(tokens, batch, warmup)
            return Forward(tokens, batch, hidden, self._decoder.logits(hidden, self.logits[: len(tokens)]))

    def _commit(self, rows: Rows, shape: Shape, drafted: Drafts, nodes: Rows, forward: Forward) -> None:
        """Advance the rows, the slots, the drafter and the cache along each sequence's accepted path."""
        assert self._drafter is not None
        outcomes = self.outcomes(shape.size, shape.form)
        state = rows.field("token"), rows.field("length"), rows.field("key")
        drafts.accept(drafted, nodes.outcomes, nodes.field("key"), *state, outcomes)
        if shape.process:
            self.slots.commit(rows, outcomes)
        paths = outcomes[..., -1]
        self._drafter.learn(forward, paths)
        if shape.form.tree:
            cache = self._decoder.cache
            for table, store in product(cache.placement.tables(rows.page_table), cache.stores):
                drafts.move(store, table, forward.batch.seq_lens, paths)
