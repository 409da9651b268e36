"""Which drafts a step gets, from the steps' costs and from how likely each request's drafts are to be right.

A step takes the form that promises the most tokens for its time. Promises can fail, so each request also
keeps an account of the time that drafts have saved it, and a form is sent only if the batch could pay for a
step in which every draft is wrong.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from samebits.draft_args import HISTORY
from samebits.engine.draft_record import Tally
from samebits.engine.request import Request
from samebits.models.states import TENTATIVE_TOKENS

# The sources of drafts: a match in the text, the model's 4-bit copy, and a drafter with weights of its own.
LOOKUP, COPY, MODEL = "lookup", "self", "model"


class DraftShape(NamedTuple):
    """A chain, or a tree: a chain of half the drafts, and then a runner-up beside each of those."""

    drafts: int
    tree: bool = False
    source: str = LOOKUP

    @property
    def nodes(self) -> int:
        return self.drafts + 1

    @property
    def depth(self) -> int:
        return self.drafts // 2 if self.tree else self.drafts


class _Prior(NamedTuple):
    chance: float  # that a draft is right, before a request has had any
    weight: float  # in tries, beside the request's own tally
    memory: float  # what is left of that tally after each step


PLAIN = DraftShape(0)
# The most tokens of a step with drafts, and the usual limit, past which a further row is no longer cheap.
MAX_TOKENS, CHEAP_TOKENS = TENTATIVE_TOKENS, 64
# Text matches come in runs, while a copy is about as good on any text.
PRIORS = {LOOKUP: _Prior(0.01, 2, 0.5), COPY: _Prior(0.9, 24, 0.97), MODEL: _Prior(0.7, 8, 0.95)}
# A lookup's chance, once the text's last so many tokens are known to have occurred before.
MATCH_CHANCES = {1: 0.15, 2: 0.4, 4: 0.65, 8: 0.85, 16: 0.93}
# How often the runner-up is right when the first choice is wrong, as a share of the first choice's chance.
RESCUE = 0.85
# A request may lose this share of a plain step for each token. The step on its way may lose as much again.
ALLOWANCE = 0.008
# It gets that for its whole `max_tokens` at the start, counted as no fewer and no more than these.
LEAST_AHEAD, MOST_AHEAD = 128, 512
# A request that has used its allowance must expect to win back this share of what a form costs it.
FAIR_SHARE = 0.75

# By the most sequences of a step and then by form, its time in any one unit.
Costs = Mapping[int, Mapping[DraftShape, float]]


def estimate(size: int, form: DraftShape, token_cost: float, drafting_cost: float) -> float:
    """A step's cost in plain steps, from that of checking one draft, and that of making them all."""
    return 1 + 0.1 * (bool(form.drafts) + form.tree) + form.drafts * size * token_cost + drafting_cost


def _match_chance(request: Request) -> float:
    """The device searches for itself. The host only needs to know whether that is worth a step."""
    record, known = request.drafts, len(request.prompt) + len(request.tokens)
    if record.read < known:
        new = request.span(max(record.read, known - HISTORY), known)
        record.text, record.read = (record.text + "".join(map(chr, new)))[-HISTORY:], known
    found = PRIORS[LOOKUP].chance
    for length, chance in MATCH_CHANCES.items():
        if record.text.rfind(record.text[-length:], 0, -1) < 0:
            break
        found = chance
    return found


def _chance(request: Request, source: str) -> float:
    """That the first child of a right node is right."""
    prior, weight, _ = PRIORS[source]
    if source == LOOKUP:
        prior = _match_chance(request)
    tally = request.drafts.tallies.get(source)
    return prior if tally is None else (tally.hits + weight * prior) / (tally.tries + weight)


def expected_tokens(form: DraftShape, chance: float, wanted: int) -> float:
    """What a step yields on average, to a request that can use `wanted` more tokens."""
    reached = (1 - chance ** min(form.depth, wanted - 1)) / (1 - chance)
    return 1 + reached * chance * (1 + form.tree * RESCUE * (1 - chance))


def _credit(request: Request) -> float:
    """The plain steps that drafts may still lose."""
    ahead = min(max(request.budget, LEAST_AHEAD), MOST_AHEAD)
    return request.drafts.saved + ALLOWANCE * max(ahead, len(request.tokens))


def _affordable(price: float, tokens: Sequence[float], credits: Sequence[float]) -> bool:
    """The batch shares the risk, but no request goes on paying for drafts that help only the others."""
    extra = price - 1
    if extra <= 0:
        return True
    return sum(credits) >= extra * len(credits) and all(
        credit >= extra or expected - 1 >= FAIR_SHARE * extra
        for expected, credit in zip(tokens, credits, strict=True)
    )


@dataclass
class DraftPolicy:
    context: int
    costs: Costs  # smallest batch first
    # What each token in the batch's cache adds to a form's cost. Drafts that read the cache again add more.
    key_costs: Mapping[DraftShape, float] = field(default_factory=dict)

    def choose(self, batch: Sequence[Request]) -> DraftShape:
        prices = self._prices(batch)
        best, best_rate = PLAIN, float(len(batch) if prices.pop(PLAIN, None) else 0)
        sources = {form.source for form in prices}
        chances = {source: [_chance(request, source) for request in batch] for source in sources}
        for form, price in prices.items():
            # This bound spares the host nearly all its work where no draft is likely.
            if expected_tokens(form, max(chances[form.source]), form.nodes) * len(batch) <= best_rate * price:
                continue
            tokens = [
                expected_tokens(form, chance, request.wanted)
                for request, chance in zip(batch, chances[form.source], strict=True)
            ]
            if sum(tokens) > best_rate * price and _affordable(price, tokens, list(map(_credit, batch))):
                best, best_rate = form, sum(tokens) / price
        for request in batch if best.drafts else ():
            request.drafts.prices[best] = prices[best]
        return best

    def record(self, request: Request, form: DraftShape, accepted: int, rescued: bool) -> None:
        """`rescued` says that the last of the accepted drafts was a runner-up."""
        record = request.drafts
        for source, tally in record.tallies.items():
            tally.hits *= PRIORS[source].memory
            tally.tries *= PRIORS[source].memory
        if form.drafts:
            tally, hits = record.tallies.setdefault(form.source, Tally()), accepted - rescued
            tally.hits += hits
            tally.tries += min(hits + 1, form.depth)
            record.saved += 1 + accepted - record.prices.get(form, 1)

    def bar(self, request: Request) -> None:
        """Give no more drafts to a request, after they have cost it a prefill."""
        request.drafts.saved = -math.inf

    def free(self, source: str | None = None) -> "DraftPolicy":
        """As if drafts cost nothing, so that a check gets the largest that fit, or those of one source."""
        costs = {
            size: {form: 1.0 for form in forms if form == PLAIN or source in (None, form.source)}
            for size, forms in self.costs.items()
        }
        return DraftPolicy(self.context, costs)

    def _prices(self, batch: Sequence[Request]) -> dict[DraftShape, float]:
        """The cost in plain steps of each form that fits."""
        costs = next((costs for size, costs in self.costs.items() if size >= len(batch)), None)
        if costs is None:
            return {}
        lengths = [request.sent for request in batch]
        # The next step is planned before this one's length is known, and needs a position too.
        room, keys = self.context - 1 - max(lengths), sum(lengths)
        long = {form: cost + keys * self.key_costs.get(form, 0) for form, cost in costs.items()}
        plain, long_plain = min(costs.values()), min(long.values())
        # The keys' costs are an upper bound, so the true price lies between these two.
        return {f: max(costs[f] / plain, long[f] / long_plain) for f in costs if f.drafts < room}
