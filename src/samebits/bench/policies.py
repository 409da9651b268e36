"""Choices of drafts for benchmarks: fixed or narrowed, and counted."""

from dataclasses import dataclass

from samebits.engine.draft_policy import PLAIN, DraftPolicy, DraftShape
from samebits.engine.request import Request
from samebits.llm import LLM


@dataclass
class Counting(DraftPolicy):
    """Its counts run over all requests, and never fade."""

    hits: int = 0
    tries: int = 0

    @property
    def acceptance(self) -> float:
        """How often a first choice was right, of those whose parent was. Runners-up do not count."""
        return self.hits / max(self.tries, 1)

    def record(self, request: Request, form: DraftShape, accepted: int, rescued: bool) -> None:
        super().record(request, form, accepted, rescued)
        # A step that a request ends in is cut short by its length or by a stop token.
        if len(request.tokens) < request.budget and request.tokens[-1] not in request.stops:
            self.hits += accepted - rescued
            self.tries += min(accepted - rescued + 1, form.depth)


def force(llm: LLM, form: DraftShape, size: int = 1) -> Counting:
    """Have every step of up to `size` sequences take that form, whether or not it pays."""
    llm.engine.scheduler.policy = policy = Counting(llm.context, {size: {form: 1.0}})
    return policy


def narrow(llm: LLM, measured: DraftPolicy, source: str) -> Counting:
    """Have the engine choose by its `measured` costs, but between one source and no drafts."""
    costs = {
        size: {form: cost for form, cost in forms.items() if form == PLAIN or form.source == source}
        for size, forms in measured.costs.items()
    }
    llm.engine.scheduler.policy = policy = Counting(llm.context, costs, measured.key_costs)
    return policy


def describe(form: DraftShape) -> str:
    return f"{form.source}, {form.depth} deep{' with runners-up' * form.tree}" if form.drafts else "no drafts"
