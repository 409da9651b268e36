"""The way from the event loop to the engine's thread and back, and the limit on what is under way."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from functools import partial

from starlette.concurrency import run_in_threadpool

from samebits import LLM, Job, SamplingParams, Update
from samebits.prompts import Prompt
from samebits.server.errors import ApiError, blaming

# The event loop shares the GIL with the engine's thread, so every event that it writes can hold up a step. A
# stream therefore rests between events, for this long for each sample that the server holds, up to a limit.
REST_SECONDS, LONGEST_REST_SECONDS = 0.002, 0.05
# The most updates in one event, which keeps its line short enough for any client.
MAX_JOINED = 32


def _joined(updates: list[Update]) -> Iterator[Update]:
    """One sample's updates, as fewer."""
    for start in range(0, len(updates), MAX_JOINED):
        parts = updates[start : start + MAX_JOINED]
        yield parts[-1]._replace(
            text="".join(part.text for part in parts),
            token_ids=[token for part in parts for token in part.token_ids],
            logprobs=[logprob for part in parts for logprob in part.logprobs],
            top_logprobs=[top for part in parts for top in part.top_logprobs],
        )


class Samples:
    """One request's `n` samples of each prompt. Prompts are keyed by the field that they came from.

    `rest` gives the seconds that a stream lets updates pile up. If it is None, the only updates are the
    request's first and each sample's last.
    """

    def __init__(
        self, prompts: Mapping[str, Prompt], params: SamplingParams, rest: Callable[[], float] | None
    ) -> None:
        self.count = len(prompts) * params.n
        self._prompts, self._params, self._rest = prompts, params, rest
        self._loop = asyncio.get_running_loop()
        self._arrived: deque[tuple[int, Update]] = deque()
        self._woken = asyncio.Event()
        self._listening = True  # whether any update wakes the reader, as a sample's last one always does
        self._jobs: list[Job] = []
        self.cancelled = False

    def submit(self, llm: LLM) -> None:
        """Tokenizing is slow, so call this off the event loop."""
        for place, (field, prompt) in enumerate(self._prompts.items()):
            with blaming(field, "stop", "stop_token_ids", "n", "top_logprobs"):
                self._jobs.append(llm.submit(prompt, self._params, partial(self._receive, place)))

    def _receive(self, place: int, update: Update) -> None:
        """On the engine's thread. It adds and then looks, and `_listen` the reverse, so no wake is missed."""
        last = update.completion is not None
        if last or self._listening or self._rest:
            self._arrived.append((place * self._params.n + update.index, update))
        if last or self._listening:
            self._listening = False
            # The last update of a cancelled sample can outlive a server that has stopped.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._woken.set)

    def _listen(self) -> None:
        self._listening = True
        if self._arrived:
            self._listening = False
            self._woken.set()

    async def _take(self) -> dict[int, list[Update]]:
        """Wait to be woken, and take what has arrived for each choice."""
        timer = self._loop.call_later(self._rest(), self._listen) if self._rest else None
        await self._woken.wait()
        self._woken.clear()
        if timer:
            timer.cancel()
        taken: dict[int, list[Update]] = {}
        for _ in range(len(self._arrived)):
            choice, update = self._arrived.popleft()
            taken.setdefault(choice, []).append(update)
        return taken

    def cancel(self) -> None:
        self.cancelled = True
        for job in self._jobs:
            job.cancel()

    async def __aiter__(self) -> AsyncIterator[tuple[int, Update]]:
        """Updates, with the index of their choice, until every sample has ended."""
        left = self.count
        while left:
            taken = await self._take()
            for choice, update in (
                (c, update) for c, updates in taken.items() for update in _joined(updates)
            ):
                if update.completion is not None:
                    left -= 1
                    if update.completion.finish_reason == "error":
                        raise ApiError(500, "the model's logits were not finite, or its step failed")
                yield choice, update
                if len(taken) > 1 or len(taken[choice]) > MAX_JOINED:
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
        self, prompts: Mapping[str, Prompt], params: SamplingParams, stream: bool
    ) -> AsyncIterator[Samples]:
        """However the block ends, what is unfinished is cancelled."""
        samples = Samples(prompts, params, self._rest if stream else None)
        if samples.count > self._limit:
            field = "n" if params.n > 1 else "prompt"
            message = f"{field} makes {samples.count} samples in all; this server takes {self._limit} at once"
            raise ApiError(400, message, field)
        if self._held + samples.count > self._limit:
            message = f"the queue holds {self._held} samples, of at most {self._limit}; try again shortly"
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
        self._held += samples.count
        try:
            await run_in_threadpool(samples.submit, self._llm)
            yield samples
        finally:
            samples.cancel()
            self._held -= samples.count
