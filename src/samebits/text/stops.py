"""Finding stop strings in a text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable


class StopMatcher:
    """It keeps only the end of the text that may still become a stop string, so its work is linear."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted(stops)
        self._tail = ""
        self._offsets: list[int] = []  # where each character of the tail is in the output

    @property
    def held_from(self) -> int | None:
        """The offset at which a stop string may have begun."""
        return self._offsets[0] if self._offsets else None

    def feed(self, text: str, offsets: Iterable[int], ends: bool) -> int | None:
        """Take more characters, each with its offset. Returns the offset of the earliest stop string.

        Unless they may be what `ends` the text, a stop string that they complete is passed over.
        """
        tail = self._tail + text
        self._offsets += offsets
        starts = (tail.find(stop, max(len(self._tail) - len(stop) + 1, 0)) for stop in self._stops)
        if ends and (found := [start for start in starts if start >= 0]):
            return self._offsets[min(found)]
        start = 0
        while start < len(tail) and not self._begins_a_stop(tail[start:]):
            start += 1
        self._tail = tail[start:]
        del self._offsets[:start]
        return None

    def _begins_a_stop(self, text: str) -> bool:
        place = bisect_left(self._stops, text)
        return place < len(self._stops) and self._stops[place].startswith(text)
