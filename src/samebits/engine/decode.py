"""A decode step on the device, from the last tokens to the next ones.

A step drafts, runs the model, processes the logits, samples and commits. Only a step in which some sequence
has penalties, a bias, `min_tokens` or a grammar processes its logits. The work is cut into stages, each of
which can be a CUDA graph, so that steps share the graphs of the model's passes, which are slow to capture.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from samebits.delta_args import NO_SLOT
from samebits.draft_args import OUTCOME_WORDS
from samebits.engine.draft_policy import MAX_TOKENS, PLAIN, DraftShape
from samebits.engine.drafters.base import Drafter, beside
from samebits.engine.graphs import Shape
from samebits.engine.rows import Rows
from samebits.engine.slots import Slots
from samebits.models.decoder import Batch, Decoder
from samebits.models.states import StateSlots
from samebits.ops import drafts
from samebits.ops.attention.rule import SHORT_CONTEXT
from samebits.ops.drafts import Drafts


class Stage(NamedTuple):
    """A method of `DecodeStep`, with a shape that holds only what that method depends on."""

    method: Callable[["DecodeStep", Rows, Shape, bool], None]
    shape: Shape


def _tree_mask(form: DraftShape, device: torch.device) -> torch.Tensor:
    """`attention`'s draft mask, for as many sequences as a step can have."""
    chain = [(2 << node) - 1 for node in range(form.depth + 1)]
    leaves = [parent | 1 << node for node, parent in enumerate(chain[:-1], form.depth + 1)]
    return torch.tensor([chain + leaves] * (MAX_TOKENS // form.nodes), dtype=torch.int32, device=device)


class DecodeStep:
    """Advances the first of `rows`, and leaves each token's `outcomes` and each node's `logits`.

    `forms` are those that any step may have.
    """

    def __init__(
        self, decoder: Decoder, drafters: Sequence[Drafter], forms: set[DraftShape], rows: Rows
    ) -> None:
        self._decoder, self._rows = decoder, rows
        self._drafters = {drafter.source: drafter for drafter in drafters}
        most = max(len(rows.words), MAX_TOKENS if drafters else 0)
        vocabulary, device = decoder.spec.vocabulary, decoder.device
        self._outcomes = torch.zeros(most, OUTCOME_WORDS, dtype=torch.int32, device=device)
        self.logits = torch.empty(most, vocabulary, dtype=torch.float32, device=device)
        self.slots = Slots(len(rows.words), most, vocabulary, device)
        # What the check of some drafts leaves for the stage that commits them.
        self._tokens, self._seq_lens = (rows.words.new_zeros(most) for _ in range(2))
        decoders = [decoder, *(drafter.follower for drafter in drafters)]
        self._recurrent = [each for each in decoders if each and each.states]
        self._no_slots = rows.words.new_full([len(rows.words)], NO_SLOT)
        self._masks = {form: _tree_mask(form, device) for form in forms if form.tree}
        self._starts = {
            form: torch.arange(0, most + 1, form.nodes, dtype=torch.int32, device=device) for form in forms
        }

    def outcomes(self, size: int, form: DraftShape) -> torch.Tensor:
        """[size, nodes, words], which in a plain step are the rows' own."""
        if not form.drafts:
            return self._rows.outcomes[:size, None]
        return self._outcomes[: size * form.nodes].unflatten(0, (size, form.nodes))

    def drafts(self, size: int, form: DraftShape) -> torch.Tensor:
        """[size, nodes]: each sequence's last token, and then its drafts."""
        return self._tokens[: size * form.nodes].view(size, form.nodes)

    def stages(self, shape: Shape) -> list[Stage]:
        """A step's, in order. Only the last depends on `shape.process`, and it follows the model's pass."""
        size, form, _, process = shape
        if not form.drafts:
            # Nothing else in a plain step depends on its pick, so processed logits simply pick again.
            again = [Stage(DecodeStep._pick_again, Shape(size, PLAIN, process=True))] if process else []
            return [Stage(DecodeStep._plain, shape._replace(process=False)), *again]
        any_form = Shape(size, DraftShape(0, source=form.source))
        passes = [Stage(DecodeStep._extend, any_form)] * self._drafters[form.source].passes(form)
        begin = [Stage(DecodeStep._begin, any_form)] if passes else []
        return [
            *begin,
            *passes,
            Stage(DecodeStep._draft, Shape(size, form)),
            Stage(DecodeStep._check, Shape(size, form)),
            Stage(DecodeStep._commit, shape),
        ]

    def run(self, stage: Stage, warmup: bool = False) -> None:
        stage.method(self, Rows(self._rows.words[: stage.shape.size]), stage.shape, warmup)

    def _plain(self, rows: Rows, shape: Shape, warmup: bool) -> None:
        batch = rows.lengthen()._replace(max_seq_len=SHORT_CONTEXT if shape.short else None)
        logits = self._forward(rows.field("token"), batch, warmup)
        # They must see the tokens before sampling overwrites them.
        for drafter in self._drafters.values():
            drafter.learn(rows.field("token"), batch, None)
        rows.sample(logits)

    def _pick_again(self, rows: Rows, shape: Shape, warmup: bool) -> None:
        self.slots.sample(rows, self.logits[: shape.size])

    def _begin(self, rows: Rows, shape: Shape, warmup: bool) -> None:
        self._drafters[shape.form.source].begin(rows)

    def _extend(self, rows: Rows, shape: Shape, warmup: bool) -> None:
        self._drafters[shape.form.source].extend(rows, self.slots.process, warmup)

    def _draft(self, rows: Rows, shape: Shape, warmup: bool) -> None:
        """This is a stage apart, so that the host can read the drafts while the model checks them."""
        drafted, batch = self._drafted(rows, shape.form)
        self._drafters[shape.form.source].draft(rows, shape.form, drafted.tokens, warmup)
        torch.add(rows.field("length"), rows.field("live"), alpha=shape.form.nodes, out=batch.seq_lens)

    def _check(self, rows: Rows, shape: Shape, warmup: bool) -> None:
        """Find the model's logits after every node."""
        drafted, batch = self._drafted(rows, shape.form)
        self._forward(drafted.tokens.flatten(), batch, warmup)

    def _commit(self, rows: Rows, shape: Shape, warmup: bool) -> None:
        """Sample after every node as plain decoding would, and advance along each path of right drafts."""
        drafted, batch = self._drafted(rows, shape.form)
        nodes, logits = rows.branched(drafted), self.logits[: drafted.tokens.numel()]
        nodes.sample(
            logits, self.slots.process(nodes, logits, drafted, masked=True) if shape.process else None
        )
        outcomes = self.outcomes(shape.size, shape.form)
        state = rows.field("token"), rows.field("length"), rows.field("key")
        drafts.accept(drafted, nodes.outcomes, nodes.field("key"), *state, outcomes)
        if shape.process:
            self.slots.commit(rows, outcomes)
        paths = outcomes[..., -1]
        for drafter in self._drafters.values():
            drafter.learn(drafted.tokens.flatten(), batch, paths)
        for decoder in self._recurrent:
            decoder.accept(batch, (paths >= 0).sum(1, dtype=torch.int32), warmup)
        if shape.form.tree:
            cache = self._decoder.cache
            for table, stores in zip(
                cache.placement.tables(rows.page_table), cache.group_stores, strict=True
            ):
                for store in stores:
                    drafts.move(store, table, batch.seq_lens, paths)

    def _drafted(self, rows: Rows, form: DraftShape) -> tuple[Drafts, Batch]:
        """Views of a step's drafts, and the batch in which the model checks them."""
        size = len(rows.words)
        mask = self._masks[form][:size] if form.tree else None
        # The pass leaves recurrent states as they are, until it is known which drafts are right.
        slots = StateSlots(rows.field("state"), self._no_slots[:size], tentative=True)
        batch = Batch(
            self._seq_lens[:size], rows.page_table, self._starts[form][: size + 1], form.nodes, slots=slots
        )
        drafted = Drafts(self.drafts(size, form), mask)
        return drafted, batch if mask is None else batch._replace(draft_mask=mask.view(-1, 1))

    def _forward(self, tokens: torch.Tensor, batch: Batch, warmup: bool) -> torch.Tensor:
        with beside([drafter.decoding(tokens, batch, warmup) for drafter in self._drafters.values()]) as taps:
            hidden = self._decoder.forward(tokens, batch, warmup, taps)
            return self._decoder.logits(hidden, self.logits[: len(tokens)])
