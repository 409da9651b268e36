"""Which pages of the cache are free."""


class PagePool:
    def __init__(self, pages: int, page_size: int) -> None:
        self.page_size = page_size
        # A stack, so that a lightly used cache keeps to its first pages.
        self._free = list(range(pages))[::-1]

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, positions: int) -> list[int] | None:
        """Pages for that many positions, or None if too few are free."""
        count = -(-positions // self.page_size)
        return [self._free.pop() for _ in range(count)] if count <= self.free else None

    def give_back(self, pages: list[int]) -> None:
        self._free += reversed(pages)
