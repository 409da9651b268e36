"""Drafts that are picked one after another, each with the noise that the model's own pick will have."""

import torch

from samebits.draft_args import MAX_NODES
from samebits.engine.draft_policy import MAX_TOKENS, DraftShape
from samebits.engine.rows import Rows
from samebits.models.decoder import Batch
from samebits.ops.draft_pick import pick_draft


class Chain:
    """A copy of each row's fields that advances along its drafts, and the drafts so far."""

    capacity = MAX_TOKENS // 2  # in sequences

    def __init__(self, device: torch.device) -> None:
        self._words = Rows.of([], [0] * self.capacity, 0, device).words
        self._picks, self._runners_up = self._words.new_zeros(2, self.capacity, MAX_NODES)

    def ends(self, rows: Rows) -> Rows:
        """The copies. Each has its latest draft as its token, and a length and a key that count it."""
        return Rows(self._words[: len(rows.words)])

    def batch(self, rows: Rows) -> Batch:
        """Where the latest drafts sit."""
        return Batch(self.ends(rows).field("length"), rows.page_table)

    def begin(self, rows: Rows) -> None:
        ends = self.ends(rows)
        ends.words.copy_(rows.words[:, : ends.words.shape[1]])
        ends.lengthen()

    def extend(self, rows: Rows, logits: torch.Tensor) -> None:
        """Pick each row's next draft and its runner-up, from the logits that follow its latest one."""
        pick_draft(logits, self.ends(rows).sample_args(), rows.field("length"), self._picks, self._runners_up)

    def collect(self, rows: Rows, form: DraftShape, out: torch.Tensor) -> None:
        kinds = (self._picks, self._runners_up)[: 1 + form.tree]
        torch.cat([rows.field("token")[:, None], *(x[: len(out), : form.depth] for x in kinds)], 1, out=out)
