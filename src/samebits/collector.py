"""Pausing Python's garbage collector."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Threads take turns, so that the end of one's pause cannot start the collector in the middle of another's.
_PAUSING = threading.RLock()


@contextmanager
def collector_paused() -> Iterator[None]:
    with _PAUSING:
        enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if enabled:
                gc.enable()
