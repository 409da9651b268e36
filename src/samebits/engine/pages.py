"""Who holds each page of the cache, and which prefixes its full pages spell."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

# The name of everything before a page, and the page's own tokens. Keys are compared whole, so none collide.
Key = tuple[Hashable, tuple[int, ...]]


class Prefix(NamedTuple):
    page: int  # its last
    name: int  # never given to another, even once this one is forgotten


class PagePool:
    """A page that nobody holds keeps its prefix until it is needed, and the longest unused goes first."""

    def __init__(self, pages: int, page_size: int) -> None:
        self.pages, self.page_size = pages, page_size
        self._holders = [0] * pages
        # A stack, so that a lightly used cache keeps to its first pages.
        self._blank = list(range(pages))[::-1]
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._prefixes: dict[Key, Prefix] = {}
        self._keys: dict[int, Key] = {}
        self._names = itertools.count()

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def needed(self, positions: int) -> int:
        return -(-positions // self.page_size)

    def free_beside(self, pages: Iterable[int]) -> int:
        """What would be free once those were shared."""
        return self.free - sum(page in self._idle for page in pages)

    def take(self, count: int) -> list[int]:
        """That many of the free pages."""
        pages = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        self.share(pages)
        return pages

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            self._idle.pop(page, None)

    def give_back(self, pages: Sequence[int]) -> None:
        """A sequence's last pages are evicted first, since they are no use without those before them."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._keys:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def match(self, scope: Hashable, tokens: list[int]) -> list[Prefix]:
        """The cached pages with which `tokens` begin."""
        found: list[Prefix] = []
        for start in range(0, len(tokens), self.page_size):
            key = found[-1].name if found else scope, tuple(tokens[start : start + self.page_size])
            if key not in self._prefixes:
                break
            found.append(self._prefixes[key])
        return found

    def publish(self, before: Hashable, tokens: list[int], page: int) -> int:
        """Offer a full page, which follows a scope or a prefix's name. Returns the name of the new prefix."""
        key = before, tuple(tokens)
        if key not in self._prefixes:
            self._prefixes[key], self._keys[page] = Prefix(page, next(self._names)), key
        return self._prefixes[key].name

    def forget(self) -> None:
        """Drop every prefix."""
        self._blank += self._idle
        for table in (self._idle, self._prefixes, self._keys):
            table.clear()

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._prefixes[self._keys.pop(page)]
        return page
