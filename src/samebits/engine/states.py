"""Who holds each slot of recurrent state, and which prefixes have a snapshot.

A running request advances one slot of its own. A state cannot be wound back, so a prefix is a hit only where
a prefill left a snapshot: near the end of its prompt, or where it parted from another cached prompt. A
snapshot lies at the end of a page and has that page's key. It stays cached until its slot is needed.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from samebits.delta_args import NO_SLOT
from samebits.engine.pages import PageAllocator
from samebits.engine.request import Request

# A chat's next turn may not repeat this many of a prompt's last tokens, such as an opening `<think>`.
UNSURE_TOKENS = 8


class StateUse(NamedTuple):
    """The slots of one prefill, as fields of a row."""

    source: int = NO_SLOT
    state: int = NO_SLOT  # the sequence's own, which gets the last state
    snapshot_count: int = 0
    snapshot: int = NO_SLOT


class StatePool:
    def __init__(self, slots: int, page_size: int) -> None:
        self.allocator, self._page_size = PageAllocator(slots), page_size
        # The snapshots that the step being planned reads, and those that it writes. None may be reused in it.
        self._read: list[int] = []
        self._written: list[int] = []

    def match(self, request: Request, prefixes: Sequence[Hashable], lengths: set[int]) -> int:
        """The longest of those `lengths` in pages that has a snapshot. This plans the request's own too."""
        filled = max(n for n in lengths if not n or prefixes[n - 1] in self.allocator.cached)
        last = (request.inputs - 1 - UNSURE_TOKENS) // self._page_size
        request.snapshots = sorted(n for n in {min(max(lengths), last), last} if n > filled)
        return filled

    def is_unwritten(self, prefixes: Sequence[Hashable]) -> bool:
        """Whether the snapshot after these prefixes comes from the step being planned."""
        return self._snapshot(prefixes) in self._written

    def has_room(self, prefixes: Sequence[Hashable]) -> bool:
        return self.allocator.free > self.allocator.count_idle([self._snapshot(prefixes)])

    def admit(self, request: Request, prefixes: Sequence[Hashable]) -> None:
        request.resumes = self._snapshot(prefixes)
        if request.resumes != NO_SLOT:
            self.allocator.share([request.resumes])
        (request.state,) = self.allocator.take(1)

    def limit(self, request: Request, end: int) -> int:
        """Where a prefill that would reach `end` must stop, since it can leave only one snapshot."""
        due = [n * self._page_size for n in request.snapshots]
        return due[0] if len(due) > 1 and due[1] <= end else end

    def prefill(self, request: Request, start: int, end: int, prefixes: Sequence[Hashable]) -> StateUse:
        use = StateUse(request.resumes, request.state)
        if request.resumes not in (NO_SLOT, request.state):
            self._read.append(request.resumes)
        request.resumes = request.state
        if not request.snapshots or request.snapshots[0] * self._page_size > end:
            return use
        filled = request.snapshots.pop(0)
        if not self.allocator.free or prefixes[filled - 1] in self.allocator.cached:
            return use
        self._written += self.allocator.take(1)
        self.allocator.publish(prefixes[filled - 1], self._written[-1])
        return use._replace(snapshot_count=filled * self._page_size - start, snapshot=self._written[-1])

    def end_step(self) -> bool:
        """The step is planned, so later ones may reuse its snapshots. Says whether it had any."""
        held, self._read, self._written = self._written + self._read, [], []
        self.allocator.give_back(held)
        return bool(held)

    def release(self, request: Request) -> None:
        self.allocator.give_back(list({request.state, request.resumes} - {NO_SLOT}))
        request.state = request.resumes = NO_SLOT

    def _snapshot(self, prefixes: Sequence[Hashable]) -> int:
        return self.allocator.cached[prefixes[-1]] if prefixes else NO_SLOT
