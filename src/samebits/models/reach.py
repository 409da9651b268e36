"""How far back a layer's queries look, which decides how long its keys must be kept."""

from typing import NamedTuple


class Reach(NamedTuple):
    """`attention`'s `window` and `chunk`. With neither, a query sees every key up to its own."""

    window: int | None = None
    chunk: int | None = None

    @property
    def keys(self) -> int | None:
        """The most keys that a query sees, or None if there is no limit."""
        return min(self.window, self.chunk) if self.window and self.chunk else self.window or self.chunk

    def first_key(self, position: int) -> int:
        """The first position that the query at `position` sees. No later query sees an earlier one."""
        in_window = position + 1 - self.window if self.window else 0
        return max(in_window, position - position % self.chunk if self.chunk else 0)

    def covers(self, other: "Reach") -> bool:
        """Whether its queries are sure to see every key that the other's do."""
        if self.chunk:
            return self == other
        return self.window is None or (other.keys is not None and other.keys <= self.window)
