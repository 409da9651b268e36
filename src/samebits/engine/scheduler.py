"""Which tokens run next, and what their results mean for each request.

A step is planned before the results of the one ahead are known. So a request that meets a stop token runs
one step too many, whose result is dropped. The device runs steps in order, so a page can be reused, or
offered as a prefix, as soon as the last step that writes it has been sent. A window's page is released
once every step that can read it has been sent.
"""

import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from samebits.engine import draft_policy
from samebits.engine.groups import PagePool
from samebits.engine.request import Request, Top
from samebits.engine.states import StateUse
from samebits.grammar import Masks

# While other callers' sequences wait for their next token, a prefill is this many times shorter.
PREFILL_DIVISOR = 4


class Chunk(NamedTuple):
    """Positions `start` up to `end` of a request."""

    request: Request
    start: int
    end: int
    scored: range = range(0)  # those of them that give the log-probability of a prompt token
    samples: bool = False  # whether its last position gives a new token
    states: StateUse = StateUse()


class Prefill(NamedTuple):
    chunks: list[Chunk]


class Decode(NamedTuple):
    requests: list[Request]
    form: draft_policy.DraftShape  # of the drafts of each


class Result(NamedTuple):
    """What one step gave one request: new tokens, or with none, the scores of some of its prompt."""

    request: Request
    tokens: list[int]
    logprobs: list[float]
    top: Sequence[Top] = ()
    form: draft_policy.DraftShape = draft_policy.PLAIN
    rescued: bool = False  # the last draft that it accepted was a runner-up


# A step on its way. Calling it waits for its results.
Pending = Callable[[], list[Result]]


def _by_group(tables: list[list[int]], start: int = 0) -> Iterator[tuple[int, int]]:
    """The pages from index `start` on, each with its group's index."""
    return ((group, page) for group, table in enumerate(tables) for page in table[start:])


class Scheduler:
    """First come, first served. If pages run out, the latest request gives up its own and starts again."""

    def __init__(
        self,
        pool: PagePool,
        max_batch: int,
        chunk_tokens: int,
        policy: draft_policy.DraftPolicy | None = None,
    ) -> None:
        self.pool, self.max_batch, self.chunk_tokens, self.policy = pool, max_batch, chunk_tokens, policy
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        # These have been preempted, and join the waiting once their grammar's next mask is ready.
        self.parked: dict[Request, Future[Masks]] = {}
        self.running: list[Request] = []
        self.free_slots = list(reversed(range(max_batch)))
        self.counts: Counter[str] = Counter()
        self._owes_decode = False
        self._blocked: Request | None = None  # found too few pages, and none has been given back since
        self._prefilled: list[Request] = []  # whose windows the last step moves on

    def add(self, request: Request) -> None:
        if request.inputs:
            self.waiting[request] = None
        else:
            self.finish(request, "length")

    def next_step(self) -> Prefill | Decode | None:
        """None if nothing can run until the results on their way are accepted, or nothing is left."""
        while self._prefilled:
            self._slide_windows(self._prefilled.pop())
        for request in [request for request, masks in self.parked.items() if masks.done()]:
            del self.parked[request]
            self._wait_first(request)
        if self._owes_decode:
            self._owes_decode = False
            return self._next_decode() or self._next_prefill()
        return self._next_prefill() or self._next_decode()

    def accept(self, result: Result) -> None:
        request = result.request
        if request.finish_reason is not None:
            return
        if request.stale:
            request.stale -= 1
            return
        if not result.tokens:
            if any(map(math.isnan, result.logprobs)):
                self.finish(request, "error")
                return
            request.prompt_logprobs += result.logprobs
            request.prompt_top += result.top
            if not request.budget and len(request.prompt_logprobs) == request.inputs:
                self.finish(request, "length")
            return
        before, reason = len(request.tokens), self._append(result)
        kept = len(request.tokens) - before
        request.pending -= 1
        request.top += result.top[:kept]
        self.counts["generated_tokens"] += kept
        if self.policy:
            accepted = max(kept - 1, 0)
            request.sent -= result.form.drafts - accepted
            self.policy.record(request, result.form, accepted, result.rescued and kept == len(result.tokens))
            self.counts["drafted_tokens"] += result.form.drafts
            self.counts["accepted_tokens"] += accepted
        if reason != "error" and self.pool.commit(request, request.inputs - 1) and self.pool.windowed:
            self._slide_windows(request)
        if reason == "error" and result.form.drafts:
            self._restart(request)
        elif reason:
            self.finish(request, reason)

    def finish(self, request: Request, reason: str) -> None:
        if request in self.waiting:
            del self.waiting[request]
        elif request in self.parked:
            del self.parked[request]
        elif request in self.running:
            self._evict(request)
        if request.text:
            request.text.close()
        request.finish_reason = "stop" if request.text and request.text.stopped else reason

    def set_aside(self, request: Request) -> None:
        """Drop the results that are on their way to a request, which will go on from its known tokens."""
        request.stale, request.pending = request.pending, 0
        self._preempt(request)

    def _append(self, result: Result) -> str | None:
        """Give a request its tokens, up to any that ends it. Returns why it ended."""
        request = result.request
        if request.matcher and request.matcher.error:
            return "error"
        for token, logprob in zip(result.tokens, result.logprobs, strict=True):
            if math.isnan(logprob):
                return "error"
            request.tokens.append(token)
            request.logprobs.append(logprob)
            if token in request.stops:
                return "stop"
            if request.text:
                request.text.add(token)
                if request.text.stopped:
                    return "stop"
            if len(request.tokens) == request.budget:
                return "length"
        return None

    def _next_prefill(self) -> Prefill | None:
        begun = deque(r for r in self.running if not r.decoding and r.sent < r.inputs)
        if not begun and not self._may_admit():
            return None
        # Whoever asked for many sequences at once gains nothing if some of them get ahead.
        caller = next(iter(begun or self.waiting)).caller
        others_decode = any(r.decoding and r.caller is not caller for r in self.running)
        room = max(self.chunk_tokens // PREFILL_DIVISOR, 1) if others_decode else self.chunk_tokens
        chunks: list[Chunk] = []
        written: set[tuple[int, int]] = set()  # as (group, page)
        while room and (request := begun.popleft() if begun else self._admit(written)):
            wanted = min(request.inputs, request.sent + room)
            if self.pool.states:
                wanted = self.pool.states.limit(request, wanted)
            end = self.pool.reserve_prefill(request, wanted)
            if end > request.sent:
                chunks.append(chunk := self._chunk(request, end))
                written.update(_by_group(request.tables, chunk.start // self.pool.page_size))
                room -= chunk.end - chunk.start
            if end < wanted:
                # It waits for pages. Nobody overtakes it, so those ahead end or preempt it, and it goes on.
                break
        if not chunks:
            return None
        if self.pool.states and self.pool.states.end_step():
            self._blocked = None
        if self.pool.windowed:
            self._prefilled = [chunk.request for chunk in chunks]
        callers = {r.caller for r in self.running if r.decoding}
        self._owes_decode = bool(callers - {chunks[-1].request.caller})
        return Prefill(chunks)

    def _chunk(self, request: Request, end: int) -> Chunk:
        start = request.sent
        scored = request.unscored[: max(end - request.scored, 0)]
        request.sent, request.scored = end, request.scored + len(scored)
        request.decoding = request.budget > 0 and end == request.inputs
        request.pending += request.decoding
        self.pool.commit(request, end)
        return Chunk(request, start, end, scored, request.decoding, self.pool.use_state(request, start, end))

    def _may_admit(self) -> bool:
        first = next(iter(self.waiting), self._blocked)
        return first is not self._blocked and len(self.running) < self.max_batch

    def _admit(self, written: set[tuple[int, int]]) -> Request | None:
        """Start the next request, unless it must wait for room, or for a prefix that this step writes."""
        if not self._may_admit():
            return None
        request, pool = next(iter(self.waiting)), self.pool
        reusable = request.scored if request.unscored else request.inputs - 1
        matched = pool.match(request, reusable)
        cached = len(matched[0]) * pool.page_size
        if not written.isdisjoint(_by_group(matched)):
            return None
        if pool.states and pool.states.is_unwritten(request.prefixes[: len(matched[0])]):
            return None
        # With a page spared for each running request, the newcomer is not preempted at once.
        if not pool.admit(request, matched, spare=len(self.running)):
            self._blocked = request
            return None
        request.sent = cached
        if request.cached is None:
            request.cached = request.sent
            self.counts.update(prompt_tokens=len(request.prompt), cached_tokens=request.sent)
        del self.waiting[request]
        self.running.append(request)
        request.slot = self.free_slots.pop()
        return request

    def _next_decode(self) -> Decode | None:
        while batch := [request for request in self.running if request.decoding and request.wanted > 0]:
            for form in (
                self.policy.choose(batch) if self.policy else draft_policy.PLAIN,
                draft_policy.PLAIN,
            ):
                if self._grow(batch, form.nodes):
                    return Decode(batch, form)
            # Results on their way may free pages, and a request can start again only from known tokens.
            if any(request.pending for request in self.running):
                return None
            self._preempt(self.running[-1])
        return None

    def _preempt(self, request: Request) -> None:
        if request.matcher and not request.matcher.is_ready(request.tokens):
            self.parked[request] = request.matcher.masks
        else:
            self._wait_first(request)
        self._evict(request)
        self.counts["preemptions"] += 1

    def _wait_first(self, request: Request) -> None:
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)

    def _restart(self, request: Request) -> None:
        """Go on from the known tokens, after a step with drafts gave logits that are not finite.

        A value that overflows reaches the earlier queries of its chain, as zero times infinity. It may have
        been a wrong draft's, so only a pass with no drafts can tell whether the fault is the request's own.
        """
        assert self.policy is not None
        self.policy.bar(request)
        self.set_aside(request)

    def _grow(self, batch: list[Request], positions: int) -> bool:
        """Send each request that many positions further, if there are pages for all of them."""
        if not self.pool.reserve_decode(batch, positions):
            return False
        for request in batch:
            request.sent += positions
            request.pending += 1
        return True

    def _slide_windows(self, request: Request) -> None:
        """Release the pages behind its windows. They stay in the prefix cache until they are needed."""
        # A decoding request soon takes back one page in each group, so only more can unblock another.
        released = self.pool.release_behind(request, request.committed)
        if released > (len(self.pool.groups) if request.decoding else 0):
            self._blocked = None

    def _evict(self, request: Request) -> None:
        self.running.remove(request)
        self.free_slots.append(request.slot)
        self.pool.release(request)
        request.decoding, self._blocked = False, None
