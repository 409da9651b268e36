"""How many tokens to draft, from the load and from how often each request's recent drafts were right."""

from collections.abc import Sequence
from typing import NamedTuple

from samebits.engine.request import Request

DRAFT_SIZES = (1, 3, 7)
# A step with drafts has at most this many tokens. Beyond it, a further row is no longer nearly free.
MAX_TOKENS = 32
# Estimated shares of a plain step: for having drafts at all, and for each in a dense model or a mixture.
FIXED_COST, DENSE_COST, MIXTURE_COST = 0.1, 0.01, 0.1
# What is left of a request's record after each step. It fades in plain steps too, so drafts get another try.
MEMORY = 0.9


def record(request: Request, drafted: int, accepted: int) -> None:
    request.hits = MEMORY * request.hits + accepted
    request.tries = MEMORY * request.tries + min(accepted + 1, drafted)


def _expected_tokens(request: Request, drafts: int) -> float:
    chance = (request.hits + 0.6) / (request.tries + 1)
    return (1 - chance ** min(drafts + 1, request.wanted)) / (1 - chance)


class Pacing(NamedTuple):
    context: int
    token_cost: float  # of checking one draft
    round_cost: float  # of making one draft for every sequence

    def choose(self, batch: Sequence[Request]) -> int:
        """The drafts for each sequence that promise the most tokens for the time, which may be none."""
        if 2 * len(batch) > MAX_TOKENS:
            return 0
        # The next step is planned before this one's length is known, and needs a position too.
        room = min(MAX_TOKENS // len(batch), self.context - 1 - max(request.sent for request in batch))

        def rate(drafts: int) -> float:
            cost = 1 + FIXED_COST + drafts * (self.round_cost + len(batch) * self.token_cost)
            return sum(_expected_tokens(request, drafts) for request in batch) / cost

        rates = {0: float(len(batch))} | {drafts: rate(drafts) for drafts in DRAFT_SIZES if drafts < room}
        return max(rates, key=rates.__getitem__)
