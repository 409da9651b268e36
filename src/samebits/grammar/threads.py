"""The threads that llguidance runs on. It releases the GIL, so other requests go on meanwhile.

The standard library's pool would not do: it hangs in a forked child, and takes no work once the program's
main thread has ended, though jobs may outlive that.
"""

import contextlib
import os
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")

MASK_THREADS = 16
# llguidance recurses through a schema's references, and a stack that overflows kills the process. The largest
# schema that is allowed fits in this, and only the part that is used takes memory.
STACK_BYTES = 256 << 20
# A usual grammar compiles in milliseconds. One that takes longer than this gives way to other work.
SLOW_SECONDS = 0.1
_NICER, _NICEST = 10, 19


def _run(function: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:  # A panic in Rust is not an Exception.
        future.set_exception(error)


def _lower_priority(thread: threading.Thread) -> None:
    """Only on Linux has a thread a priority of its own. It may have ended just now."""
    if sys.platform == "linux" and thread.native_id:
        with contextlib.suppress(OSError):
            nice = os.getpriority(os.PRIO_PROCESS, thread.native_id)
            os.setpriority(os.PRIO_PROCESS, thread.native_id, min(nice + _NICER, _NICEST))


class Threads:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._starting, self._started = threading.Lock(), 0
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()

    def run_alone(self, function: Callable[[], T]) -> T:
        """Wait for a slow function on a thread of its own. The first call also starts those of `submit`."""
        future: Future[T] = Future()
        thread = threading.Thread(target=_run, args=(function, future), daemon=True)
        with self._starting:
            usual = threading.stack_size(STACK_BYTES)
            try:
                thread.start()
                while self._started < MASK_THREADS:
                    threading.Thread(target=self._serve, name="samebits masks", daemon=True).start()
                    self._started += 1
            finally:
                threading.stack_size(usual)
        if wait([future], SLOW_SECONDS).not_done:
            _lower_priority(thread)
        return future.result()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.put((function, future))
        return future

    def _serve(self) -> None:
        while True:
            _run(*self._tasks.get())


THREADS = Threads()
