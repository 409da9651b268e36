"""A one-way flag to wait for, which a KeyboardInterrupt cannot leave locked as it can `threading.Event`."""

import contextlib
import os
import queue

FORKED = "this process was forked while the LLM was busy or on a GPU; make an LLM here, or spawn the process"


class Latch:
    """Each waiter has a queue of its own, so no thread ever holds something that another needs."""

    def __init__(self) -> None:
        self.is_open = False
        self._waiters: set[queue.SimpleQueue[None]] = set()
        self._process = os.getpid()

    def open(self) -> None:
        self.is_open = True
        for waiter in self._waiters.copy():
            waiter.put(None)

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it is open, after waiting up to that many seconds."""
        if not self.is_open and os.getpid() != self._process:
            raise RuntimeError(FORKED)
        waiter: queue.SimpleQueue[None] = queue.SimpleQueue()
        # A waiter joins and then looks, and `open` does the reverse, so one of them sees the other.
        self._waiters.add(waiter)
        try:
            if not self.is_open:
                with contextlib.suppress(queue.Empty):
                    waiter.get(timeout=timeout and max(timeout, 0))
        finally:
            self._waiters.discard(waiter)
        return self.is_open
