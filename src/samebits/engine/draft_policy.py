"""Which drafts a step gets, from the load, the steps' costs, and how often recent drafts were right."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from samebits.engine.request import Request


class DraftShape(NamedTuple):
    drafts: int
    tree: bool = False

    @property
    def nodes(self) -> int:
        return self.drafts + 1


PLAIN = DraftShape(0)
CHAINS = (DraftShape(1), DraftShape(3), DraftShape(7), DraftShape(15))
# By its drafts, how often a node of a tree has the right child if its first is wrong, on chat.
RESCUE = {15: 0.16, 31: 0.2}
TREES = tuple(DraftShape(drafts, True) for drafts in RESCUE)
# The usual limit on the tokens of a step with drafts. Beyond it, a further row is no longer nearly free.
MAX_TOKENS = 64
# What is left of a request's record after a step with a right draft, with only wrong ones, and with none.
# Right drafts come in runs, and wrong ones get another try.
HIT_MEMORY, MISS_MEMORY, PLAIN_MEMORY = 0.5, 0.95, 0.97
# Every record also has these hits and tries, which never fade.
HOPED_HITS, HOPED_TRIES = 0.25, 0.5

# By the most sequences of a step and then by form, its time in any one unit.
Costs = Mapping[int, Mapping[DraftShape, float]]


def estimate(size: int, form: DraftShape, token_cost: float, round_cost: float) -> float:
    """A step's cost in plain steps, from that of checking a draft, and of making one for every sequence."""
    return 1 + 0.1 * (bool(form.drafts) + form.tree) + form.drafts * (round_cost + size * token_cost)


def _chance(request: Request, form: DraftShape) -> float:
    """That a right node has a right child. Where first children are seldom right, so are the others."""
    first = (request.hits + HOPED_HITS) / (request.tries + HOPED_TRIES)
    return first + (1 - first) * min(RESCUE[form.drafts], first) if form.tree else first


def record(request: Request, form: DraftShape, accepted: int) -> None:
    """Of a tree's hits, only the share that a chain would have had counts."""
    memory = HIT_MEMORY if accepted else MISS_MEMORY if form.drafts else PLAIN_MEMORY
    request.hits = memory * request.hits + accepted * _chance(request, PLAIN) / _chance(request, form)
    request.tries = memory * request.tries + min(accepted + 1, form.drafts)


def _expected_tokens(request: Request, form: DraftShape) -> float:
    chance = _chance(request, form)
    return (1 - chance ** min(form.nodes, request.wanted)) / (1 - chance)


class DraftPolicy(NamedTuple):
    context: int
    costs: Costs  # smallest batch first

    def choose(self, batch: Sequence[Request]) -> DraftShape:
        """The form that promises the most tokens for the time."""
        costs = next((costs for size, costs in self.costs.items() if size >= len(batch)), None)
        if costs is None:
            return PLAIN
        # The next step is planned before this one's length is known, and needs a position too.
        room = self.context - 1 - max(request.sent for request in batch)
        return max(
            (form for form in costs if form.drafts < room),
            key=lambda form: sum(_expected_tokens(request, form) for request in batch) / costs[form],
            default=PLAIN,
        )

    def free(self) -> "DraftPolicy":
        """As if drafts cost nothing, so that a check gets the largest that fit."""
        return DraftPolicy(
            self.context, {size: dict.fromkeys(costs, 1.0) for size, costs in self.costs.items()}
        )
