"""What the engine asks of a drafter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch

from samebits.engine.draft_policy import CHEAP_TOKENS, DraftShape
from samebits.engine.rows import Rows
from samebits.models.decoder import Batch, Decoder, Taps

# Takes rows and their logits, and returns the logits that decide their picks: see `Slots.process`.
Process = Callable[[Rows, torch.Tensor], torch.Tensor]


class Drafter(ABC):
    """A step with drafts calls `begin`, then `extend` for each of the form's `passes`, and then `draft`.

    Neither of the first two is told the form, so one CUDA graph of each serves all forms of a batch size.
    `warmup` is that of `Decoder.forward`.
    """

    source: str
    # What one pass reads of weights, and of a cache, as shares of what the model's own pass does.
    weight_share = cache_share = 0.0
    # A model of its own that reads the same tokens. Its recurrent states advance with the model's.
    follower: Decoder | None = None

    @abstractmethod
    def forms(self, size: int) -> Sequence[DraftShape]:
        """Those that it offers a batch of that many sequences."""

    def passes(self, form: DraftShape) -> int:
        return 0

    def cost(self, form: DraftShape) -> float:
        """An estimate of drafting that form, as a share of a plain step."""
        return self.passes(form) * self.weight_share

    def begin(self, rows: Rows) -> None:
        raise NotImplementedError

    def extend(self, rows: Rows, process: Process, warmup: bool) -> None:
        """Add one level of drafts to each row."""
        raise NotImplementedError

    @abstractmethod
    def draft(self, rows: Rows, form: DraftShape, out: torch.Tensor, warmup: bool) -> None:
        """Fill `out` [S, nodes] with each row's last token, and those that may follow it."""

    def prefilling(
        self, tokens: torch.Tensor, batch: Batch, warmup: bool
    ) -> AbstractContextManager[Taps | None]:
        """The model reads the tokens [T] of a prefill inside, and fills any taps that this gives it."""
        return nullcontext()

    def decoding(
        self, tokens: torch.Tensor, batch: Batch, warmup: bool
    ) -> AbstractContextManager[Taps | None]:
        """The same for the tokens of a decode step."""
        return nullcontext()

    def learn(self, tokens: torch.Tensor, batch: Batch, paths: torch.Tensor | None) -> None:  # noqa: B027
        """Hear which path through each sequence's tokens was right. With no `paths` there were no drafts."""


@contextmanager
def beside(readers: Sequence[AbstractContextManager[Taps | None]]) -> Iterator[Taps | None]:
    """Enter each drafter's `prefilling` or `decoding`. At most one of them asks for taps."""
    with ExitStack() as stack:
        asked = [stack.enter_context(reader) for reader in readers]
        yield next(filter(None, asked), None)


def chains(source: str, lengths: Sequence[int], size: int, tokens: int = CHEAP_TOKENS) -> list[DraftShape]:
    """The chains of those lengths that make a step of at most `tokens`, for `size` sequences."""
    return [DraftShape(drafts, source=source) for drafts in lengths if size * (drafts + 1) <= tokens]
