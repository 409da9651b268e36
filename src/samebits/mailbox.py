"""The way from the engine's thread to an asyncio event loop."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable

from samebits.engine.job import Job
from samebits.engine.request import Update

# An update takes in no more once it has this many tokens, which keeps a server's events short for any client.
MAX_JOINED = 32


def _joined(first: Update, second: Update) -> Update:
    return second._replace(
        text=first.text + second.text,
        token_ids=first.token_ids + second.token_ids,
        logprobs=first.logprobs + second.logprobs,
        top_logprobs=first.top_logprobs + second.top_logprobs,
        reasoning=first.reasoning + second.reasoning,
        tool_calls=first.tool_calls + second.tool_calls,
    )


class Mailbox:
    """The updates of `count` samples, for the running event loop to read.

    `rest` gives the seconds for which updates pile up between reads. If it is None, the only updates are the
    very first and each sample's last. The loop calls `on_end` as each sample ends, read or not.
    """

    def __init__(
        self, count: int, rest: Callable[[], float] | None, on_end: Callable[[], None] = lambda: None
    ) -> None:
        self.count, self._rest, self._on_end = count, rest, on_end
        self.cancelled = False
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()
        self._lock = threading.Lock()  # It guards `cancelled` and what follows.
        self._arrived: dict[int, list[Update]] = {}
        self._listening = True  # whether any update wakes the reader, as a sample's last one always does
        self._jobs: list[Job] = []

    def hold(self, job: Job) -> None:
        """Have `cancel` cancel this job, even if it has been called already."""
        with self._lock:
            self._jobs.append(job)
        if self.cancelled:
            self.cancel()

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            jobs, self._jobs = self._jobs, []
        for job in jobs:
            if not job.done:
                job.cancel()

    def receive(self, update: Update, first: int = 0) -> None:
        """A job's `on_update`, whose samples are numbered from `first`.

        Updates are joined at once, so that unread ones take little memory.
        """
        last = update.completion is not None
        with self._lock:
            wake = last or self._listening
            self._listening = False
            if wake or self._rest:
                updates = self._arrived.setdefault(first + update.index, [])
                if updates and not updates[-1].completion and len(updates[-1].token_ids) < MAX_JOINED:
                    update = _joined(updates.pop(), update)
                updates.append(update)
        if wake:
            # The last update of a cancelled sample can outlive its event loop.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._wake, last)

    async def updates(self) -> AsyncIterator[tuple[int, Update]]:
        """Each with the number of its sample, until every sample has ended."""
        left = self.count
        while left:
            taken = await self._take()
            for number, update in ((n, update) for n, updates in taken.items() for update in updates):
                left -= update.completion is not None
                yield number, update
                if len(taken) > 1 or len(taken[number]) > 1:
                    # A long backlog would keep other tasks waiting.
                    await asyncio.sleep(0)

    def _wake(self, ended: bool) -> None:
        if ended:
            self._on_end()
        self._woken.set()

    def _listen(self) -> None:
        with self._lock:
            self._listening = not self._arrived
            if self._arrived:
                self._woken.set()

    async def _take(self) -> dict[int, list[Update]]:
        """Wait to be woken, and take what has arrived for each sample."""
        timer = self._loop.call_later(self._rest(), self._listen) if self._rest else None
        await self._woken.wait()
        self._woken.clear()
        if timer:
            timer.cancel()
        with self._lock:
            taken, self._arrived = self._arrived, {}
        return taken
