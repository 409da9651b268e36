"""Cache groups. Layers that look equally far back share a page table, and keep only the pages they can read.

A sequence has one table in each group, indexed by position. Groups whose pages have one shape take them from
one allocator, so a page that a window has left behind can next serve a layer with full attention.
"""

import hashlib
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Sequence

from samebits.engine.pages import PageAllocator
from samebits.engine.request import Request
from samebits.engine.states import StatePool, StateUse
from samebits.models.reach import Reach

# In a table, this stands for a page that lies behind the window. Attention reports any read of it.
RELEASED = -1


class CacheGroup:
    """What some layers must keep of a sequence. Lengths and indices count pages."""

    def __init__(self, allocator: PageAllocator, reach: Reach, page_size: int) -> None:
        self.allocator, self.reach, self._page_size = allocator, reach, page_size

    def first_needed(self, filled: int) -> int:
        """The first page that a sequence needs in order to go on after `filled` pages.

        The last of those always counts, so that only tokens which were computed can be a prefix hit.
        """
        return min(self.reach.first_key(filled * self._page_size) // self._page_size, max(filled - 1, 0))

    def most_held(self, length: int, ahead: int) -> int:
        """The most pages that a sequence of `length` holds at once, if it fills `ahead` of them a step."""
        if self.reach.keys is None:
            return length
        return min(length, max(-(-(self.reach.keys - 1) // self._page_size), 1) + ahead)

    def match(self, prefixes: Sequence[Hashable]) -> set[int]:
        """Each number of pages after which a sequence with these prefixes could go on from cached ones."""
        lengths, gap_end = {0}, 0
        for filled, prefix in enumerate(prefixes, 1):
            if (self, prefix) not in self.allocator.cached:
                if self.reach.keys is None:
                    break
                gap_end = filled
            elif gap_end <= self.first_needed(filled):
                lengths.add(filled)
        return lengths

    def cached_pages(self, prefixes: Sequence[Hashable]) -> list[int]:
        """The pages that a sequence needs in order to go on after prefixes that `match`."""
        return [self.allocator.cached[self, p] for p in prefixes[self.first_needed(len(prefixes)) :]]

    def reserve(self, table: list[int], length: int) -> None:
        table += self.allocator.take(length - len(table))

    def commit(self, prefix: Hashable, page: int) -> None:
        self.allocator.publish((self, prefix), page)

    def release(self, table: list[int], end: int) -> int:
        """Give back the pages before index `end`. Returns how many were still held."""
        start = end
        while start and table[start - 1] != RELEASED:
            start -= 1
        self.allocator.give_back(table[start:end])
        table[start:end] = [RELEASED] * (end - start)
        return end - start


class PagePool:
    """Every group of the cache, and each request's tables in them.

    `pages` is the cache's size, in pages of every layer. A sequence is admitted only if its windows have
    room for `ahead` pages of prefill a step. A page's content depends on `lookahead` tokens past its end.
    A model with recurrent layers also has that many `slots` for their states.
    """

    def __init__(
        self,
        groups: Sequence[CacheGroup],
        pages: int,
        page_size: int,
        ahead: int,
        lookahead: int = 0,
        slots: int = 0,
    ) -> None:
        self.states = StatePool(slots, page_size) if slots else None
        self._lookahead = lookahead
        self.groups, self.pages, self.page_size, self._ahead = groups, pages, page_size, ahead
        self.windowed = any(group.reach.keys is not None for group in groups)
        self._group_counts = Counter(group.allocator for group in groups)

    @property
    def free(self) -> int:
        """In the unit of `pages`, by the allocator with the least share left."""
        return min(each.free * self.pages // each.pages for each in self._group_counts)

    def needed(self, positions: int) -> int:
        return -(-positions // self.page_size)

    def has_free(self, counts: Sequence[int]) -> bool:
        """Whether every group can take its count of pages at once."""
        left = {allocator: allocator.free for allocator in self._group_counts}
        for group, count in zip(self.groups, counts, strict=True):
            left[group.allocator] -= count
        return min(left.values()) >= 0

    def size_for(self, counts: Sequence[int]) -> int:
        """The size, in the unit of `pages`, of a cache in which every group could take its count of pages."""
        totals: Counter[PageAllocator] = Counter()
        for group, count in zip(self.groups, counts, strict=True):
            totals[group.allocator] += count
        return max(-(-total * self.pages // allocator.pages) for allocator, total in totals.items())

    def longest(self, limit: int) -> int:
        """The most positions, up to `limit`, that one sequence can reach in what is free."""

        def too_long(length: int) -> bool:
            return not self.has_free([group.most_held(length, self._ahead) for group in self.groups])

        return min(limit, bisect_left(range(1, self.needed(limit) + 1), True, key=too_long) * self.page_size)

    def match(self, request: Request, positions: int) -> list[list[int]]:
        """Tables for the longest prefix, within `positions`, after which every group can go on."""
        prefixes = self._prefixes(request, positions // self.page_size)[: positions // self.page_size]
        lengths = set.intersection(*(group.match(prefixes) for group in self.groups))
        filled = self.states.match(request, prefixes, lengths) if self.states else max(lengths)
        return [
            [RELEASED] * group.first_needed(filled) + group.cached_pages(prefixes[:filled])
            for group in self.groups
        ]

    def admit(self, request: Request, matched: list[list[int]], spare: int) -> bool:
        """Give a request its `matched` tables and its first pages, if each group has `spare` more."""
        filled, length = len(matched[0]), self.needed(request.inputs)
        starts = [group.first_needed(filled) for group in self.groups]
        ends = [
            start + group.most_held(length - start, self._ahead)
            for group, start in zip(self.groups, starts, strict=True)
        ]
        counts = [
            group.allocator.count_idle(table) + end - filled + spare
            for group, table, end in zip(self.groups, matched, ends, strict=True)
        ]
        if not self.has_free(counts):
            return False
        if self.states:
            if not self.states.has_room(request.prefixes[:filled]):
                return False
            self.states.admit(request, request.prefixes[:filled])
        # All are shared before any is taken, or one group could evict what another has matched.
        for group, table, start in zip(self.groups, matched, starts, strict=True):
            group.allocator.share(table[start:])
        for group, table, end in zip(self.groups, matched, ends, strict=True):
            group.reserve(table, end)
        request.tables, request.committed = matched, filled
        return True

    def fork(self, parent: Request, child: Request, filled: int) -> None:
        """Let `child` go on from the first `filled` pages of `parent`."""
        child.tables = [table[:filled] for table in parent.tables]
        for group, table in zip(self.groups, child.tables, strict=True):
            group.allocator.share(page for page in table if page != RELEASED)

    def reserve_prefill(self, request: Request, positions: int) -> int:
        """Take pages for up to that many of a request's first positions. Returns how many have them."""

        def too_long(length: int) -> bool:
            return not self.has_free([max(length - len(table), 0) for table in request.tables])

        held, wanted = min(map(len, request.tables)), self.needed(positions)
        if wanted <= held:
            return positions
        length = held + bisect_left(range(held + 1, wanted + 1), True, key=too_long)
        for group, table in zip(self.groups, request.tables, strict=True):
            group.reserve(table, length)
        return min(positions, length * self.page_size)

    def use_state(self, request: Request, start: int, end: int) -> StateUse:
        """The slots for a prefill of those positions."""
        if self.states is None:
            return StateUse()
        return self.states.prefill(
            request, start, end, self._prefixes(request, max(request.snapshots, default=0))
        )

    def reserve_decode(self, requests: Sequence[Request], positions: int) -> bool:
        """Take pages for that many more positions of every request, or else take none.

        After its prefill, a request's tables are all equally long.
        """
        size = self.page_size
        short = [r for r in requests if r.sent + positions > len(r.tables[0]) * size]
        if not short:
            return True
        lengths = [self.needed(r.sent + positions) for r in short]
        if not self.has_free([sum(lengths) - sum(len(r.tables[0]) for r in short)] * len(self.groups)):
            return False
        for request, length in zip(short, lengths, strict=True):
            for group, table in zip(self.groups, request.tables, strict=True):
                group.reserve(table, length)
        return True

    def commit(self, request: Request, positions: int) -> bool:
        """Put the pages that its first `positions` fill in the prefix cache. Says whether any was new."""
        filled = (positions - self._lookahead) // self.page_size
        if filled <= request.committed:
            return False
        prefixes = self._prefixes(request, filled)
        for group, table in zip(self.groups, request.tables, strict=True):
            for index in range(request.committed, filled):
                group.commit(prefixes[index], table[index])
        request.committed = filled
        return True

    def release_behind(self, request: Request, filled: int) -> int:
        """Give back what no query after its first `filled` pages can see. Returns how many pages that is."""
        return sum(
            group.release(table, group.first_needed(filled))
            for group, table in zip(self.groups, request.tables, strict=False)
        )

    def release(self, request: Request) -> None:
        for group, table in zip(self.groups, request.tables, strict=False):
            group.release(table, len(table))
        request.tables = []
        if self.states:
            self.states.release(request)

    def forget(self) -> None:
        """Empty the prefix cache."""
        for allocator in self._group_counts:
            allocator.forget()
        if self.states:
            self.states.allocator.forget()

    def _prefixes(self, request: Request, filled: int) -> list[tuple[Hashable, bytes]]:
        """The keys of at least its first `filled` pages: its scope, and a SHA-256 of all tokens so far.

        Such a key outlives the pages before it, which a window has released.
        """
        prefixes, size = request.prefixes, self.page_size
        for index in range(len(prefixes), filled):
            before = prefixes[-1][1] if prefixes else bytes(32)
            tokens = array("i", request.span(index * size, (index + 1) * size + self._lookahead))
            prefixes.append((request.scope, hashlib.sha256(before + tokens.tobytes()).digest()))
        return prefixes
