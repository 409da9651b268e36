"""The way from the event loop to the engine's thread and back, and the limit on what is under way."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Hashable
from functools import partial

from starlette.concurrency import run_in_threadpool

from samebits import LLM, Job, Update
from samebits.engine.request import NOT_FINITE
from samebits.sampling_params import FIELDS
from samebits.server.errors import ApiError, blaming, busy
from samebits.server.orders import Order

# The event loop shares the GIL with the engine's thread, so every event that it writes can hold up a step. A
# stream therefore rests between events, for this long for each sample that the server holds, up to a limit.
REST_SECONDS, LONGEST_REST_SECONDS = 0.002, 0.05
# An event takes no more updates once it has this many tokens, which keeps its line short for any client.
MAX_JOINED = 32


def _joined(first: Update, second: Update) -> Update:
    return second._replace(
        text=first.text + second.text,
        token_ids=first.token_ids + second.token_ids,
        logprobs=first.logprobs + second.logprobs,
        top_logprobs=first.top_logprobs + second.top_logprobs,
    )


class Samples:
    """One request's `count` samples.

    `rest` gives the seconds that a stream lets updates pile up. If it is None, the only updates are the
    request's first and each sample's last.
    """

    def __init__(self, count: int, rest: Callable[[], float] | None, on_end: Callable[[], None]) -> None:
        """The event loop calls `on_end` as each sample ends, whether or not its updates are read."""
        self.count, self._rest, self._on_end = count, rest, on_end
        self.order: Order
        self.cancelled = False
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()
        self._lock = threading.Lock()  # It guards `cancelled` and what follows.
        self._arrived: dict[int, list[Update]] = {}
        self._listening = True  # whether any update wakes the reader, as a sample's last one always does
        self._jobs: list[Job] = []

    def submit(self, llm: LLM, prepare: Callable[[], Order], cache_scope: Hashable) -> None:
        """Tokenizing is slow, so call this off the event loop."""
        self.order = order = prepare()
        for place, (field, prompt) in enumerate(order.prompts.items()):
            receive = partial(self._receive, place * order.params.n)
            with blaming(field, *FIELDS):
                job = llm.submit(prompt, order.params, receive, cache_scope=cache_scope)
            with self._lock:
                self._jobs.append(job)
            if self.cancelled:
                return self.cancel()

    def _receive(self, first_choice: int, update: Update) -> None:
        """On the engine's thread. Updates are joined at once, so that unread ones take little memory."""
        last = update.completion is not None
        with self._lock:
            wake = last or self._listening
            self._listening = False
            if wake or self._rest:
                updates = self._arrived.setdefault(first_choice + update.index, [])
                if updates and len(updates[-1].token_ids) < MAX_JOINED:
                    update = _joined(updates.pop(), update)
                updates.append(update)
        if wake:
            # The last update of a cancelled sample can outlive a server that has stopped.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._wake, last)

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
        """Wait to be woken, and take what has arrived for each choice."""
        timer = self._loop.call_later(self._rest(), self._listen) if self._rest else None
        await self._woken.wait()
        self._woken.clear()
        if timer:
            timer.cancel()
        with self._lock:
            taken, self._arrived = self._arrived, {}
        return taken

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            jobs, self._jobs = self._jobs, []
        for job in jobs:
            job.cancel()

    async def __aiter__(self) -> AsyncIterator[tuple[int, Update]]:
        """Updates, with the index of their choice, until every sample has ended."""
        left = self.count
        while left:
            taken = await self._take()
            for choice, update in ((c, update) for c, updates in taken.items() for update in updates):
                if update.completion is not None:
                    left -= 1
                    if update.completion.finish_reason == "error":
                        raise ApiError(500, f"{NOT_FINITE}, or its step failed")
                    if update.completion.finish_reason == "cancelled" and not self.cancelled:
                        raise ApiError(503, "the model was closed before it finished", code="shutting_down")
                yield choice, update
                if len(taken) > 1 or len(taken[choice]) > 1:
                    # A long backlog would keep other requests waiting.
                    await asyncio.sleep(0)


class Queue:
    """Lets up to `limit` samples run or wait in the engine. Only the event loop touches it."""

    def __init__(self, llm: LLM, limit: int) -> None:
        self._llm, self._limit = llm, limit
        self._held = 0

    def _rest(self) -> float:
        return min(self._held * REST_SECONDS, LONGEST_REST_SECONDS)

    @contextlib.asynccontextmanager
    async def run(
        self, prompts: int, n: int, prepare: Callable[[], Order], cache_scope: Hashable, stream: bool
    ) -> AsyncIterator[Samples]:
        """Run `n` samples of each prompt. However the block ends, what is unfinished is cancelled."""
        slots = prompts * n
        if slots > self._limit:
            field = "n" if n > 1 else "prompt"
            message = f"{field} makes {slots} samples in all; this server takes {self._limit} at once"
            raise ApiError(400, message, field)
        if self._held + slots > self._limit:
            raise busy(f"the queue holds {self._held} samples, of at most {self._limit}")

        def release(most: int = 1) -> None:
            nonlocal slots
            freed = min(most, slots)
            slots -= freed
            self._held -= freed

        samples = Samples(slots, self._rest if stream else None, release)
        self._held += slots
        try:
            await run_in_threadpool(samples.submit, self._llm, prepare, cache_scope)
            yield samples
        finally:
            samples.cancel()
            release(slots)
