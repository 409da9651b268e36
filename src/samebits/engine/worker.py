"""The engine's thread and its inbox, from start-up to the interpreter's exit, and across a fork.

Python raises KeyboardInterrupt only in the main thread, and between any two of its instructions. So all that
another thread ever does to the engine is one atomic `put` in the inbox, and then it waits on a `Latch`.
"""

import atexit
import os
import queue
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Protocol

from samebits.engine.latch import FORKED, Latch


class Owner(Protocol):
    """What a worker runs tasks for."""

    worker: "Worker"

    def serve(self, first: "Task") -> None:
        """Run this task and any that arrive meanwhile, until none is left."""


class Task:
    """Something that the engine's thread does for another thread. It keeps its owner alive until it ends."""

    # Whether a program that ends normally waits for it.
    outlives_main = False

    def __init__(self, owner: Owner) -> None:
        self.owner: Owner | None = owner
        self.cancelled = False
        self.error: BaseException | None = None
        self.started = False
        self._done = Latch()

    @property
    def done(self) -> bool:
        return self._done.is_open

    def cancel(self) -> None:
        """End what is unfinished and free its pages, soon after this returns."""
        self.cancelled = True
        if owner := self.owner:
            owner.worker.wake(self)

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it has ended, after waiting up to that many seconds for it."""
        if timeout is None and (owner := self.owner):
            owner.worker.check_can_wait()
        return self._done.wait(timeout)

    def end(self) -> None:
        """Only the engine's thread calls this."""
        self.owner = None
        self._done.open()


_RUNNING: set["Worker"] = set()


class Worker:
    """A thread that lives as long as its owner, and holds no reference to it while idle."""

    def __init__(self, owner: Owner, survives_fork: bool) -> None:
        self._survives_fork = survives_fork
        self._start()
        weakref.finalize(owner, self._stop, "the LLM has been deleted").atexit = False

    def post(self, task: Task) -> None:
        if self._stopped:
            raise RuntimeError(self._stopped)
        self._inbox.put(task)
        self._posted[id(task)] = task

    def wake(self, task: Task) -> None:
        """Have the thread look at a task again."""
        self._inbox.put(task)

    def arrivals(self) -> Iterator[Task]:
        """Empty the inbox. Only the engine's thread calls this."""
        for _ in range(self._inbox.qsize()):
            if task := self._inbox.get():
                yield task

    def unfinished(self) -> list[Task]:
        """The tasks that have been posted and have not ended, as any thread may see them."""
        return [task for ref in self._posted.valuerefs() if (task := ref()) and not task.done]

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def check_can_wait(self) -> None:
        if self.is_current:
            raise RuntimeError("on_update cannot wait for the engine, whose thread it runs on")
        if self._stopped:
            raise RuntimeError(self._stopped)

    def _start(self) -> None:
        self._inbox: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._posted: weakref.WeakValueDictionary[int, Task] = weakref.WeakValueDictionary()
        self._stopped: str | None = None  # why it takes no more tasks
        self._ended = Latch()
        self._thread = threading.Thread(target=self._run, name="samebits engine", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        _RUNNING.add(self)
        try:
            while not (self._stopped and self._inbox.empty()):
                if (task := self._inbox.get()) and (owner := task.owner):
                    owner.serve(task)
                task = owner = None
        finally:
            _RUNNING.discard(self)
            self._ended.open()

    def _stop(self, reason: str) -> None:
        self._stopped = reason
        self._inbox.put(None)

    def _exit(self, crashed: bool) -> None:
        """Wait for the thread, because the process aborts if it is killed inside torch."""
        for task in self.unfinished():
            if crashed or not task.outlives_main:
                task.cancel()
        self._stop("the interpreter is exiting")
        self._ended.wait()

    def _forked(self) -> None:
        """A child has only the thread that forked, and state that is whole only if the engine was idle."""
        if self._survives_fork and not self._stopped and not self.unfinished():
            self._start()
        else:
            self._stopped = FORKED


@atexit.register
def _stop_all() -> None:
    try:
        for worker in _RUNNING.copy():
            # Python leaves an uncaught exception here.
            worker._exit(crashed=hasattr(sys, "last_value"))
    finally:
        for worker in _RUNNING.copy():
            worker._exit(crashed=True)


def _restart_all() -> None:
    inherited = _RUNNING.copy()
    _RUNNING.clear()
    for worker in inherited:
        worker._forked()


os.register_at_fork(after_in_child=_restart_all)
