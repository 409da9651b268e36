"""Who holds each page of one store, and which of its pages the prefix cache can find."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence


class PageAllocator:
    """A cached page that nobody holds stays cached until it is needed. The longest unused goes first."""

    def __init__(self, pages: int) -> None:
        self.pages = pages
        self.cached: dict[Hashable, int] = {}
        self._holders = [0] * pages
        # A stack, so that a lightly used cache keeps to its first pages.
        self._blank = list(range(pages))[::-1]
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._keys: dict[int, Hashable] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def count_idle(self, pages: Iterable[int]) -> int:
        """How many of those pages would stop being free if they were shared."""
        return sum(page in self._idle for page in pages)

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
        """A sequence's last pages are evicted first, since fewer prompts can match them."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._keys:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def publish(self, key: Hashable, page: int) -> None:
        """Cache a full page. It replaces an equal one that nobody holds, which would be evicted sooner."""
        if (old := self.cached.get(key)) is not None:
            if self._holders[old]:
                return
            del self._idle[old], self._keys[old]
            self._blank.append(old)
        self.cached[key], self._keys[page] = page, key

    def forget(self) -> None:
        """Empty the prefix cache."""
        self._blank += self._idle
        for table in (self._idle, self.cached, self._keys):
            table.clear()

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self.cached[self._keys.pop(page)]
        return page
