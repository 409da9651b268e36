"""The way from the event loop to the engine's thread and back, and the limit on what is under way."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from functools import partial

from starlette.concurrency import run_in_threadpool

from samebits import LLM, Job, SamplingParams, Update
from samebits.prompts import Prompt
from samebits.server.errors import ApiError, blaming


class Samples:
    """One request's `n` samples of each prompt. Prompts are keyed by the field that they came from."""

    def __init__(self, prompts: Mapping[str, Prompt], params: SamplingParams) -> None:
        self.count = len(prompts) * params.n
        self._prompts, self._params = prompts, params
        self._loop = asyncio.get_running_loop()
        self._updates: asyncio.Queue[tuple[int, Update]] = asyncio.Queue()
        self._jobs: list[Job] = []
        self.cancelled = False

    def submit(self, llm: LLM) -> None:
        """Tokenizing is slow, so call this off the event loop."""
        for place, (field, prompt) in enumerate(self._prompts.items()):
            with blaming(field, "stop", "stop_token_ids", "n", "top_logprobs"):
                self._jobs.append(llm.submit(prompt, self._params, partial(self._receive, place)))

    def _receive(self, place: int, update: Update) -> None:
        # The last update of a cancelled sample can outlive a server that has stopped.
        with contextlib.suppress(RuntimeError):
            choice = place * self._params.n + update.index
            self._loop.call_soon_threadsafe(self._updates.put_nowait, (choice, update))

    def cancel(self) -> None:
        self.cancelled = True
        for job in self._jobs:
            job.cancel()

    async def __aiter__(self) -> AsyncIterator[tuple[int, Update]]:
        """Each update, with the index of its choice, until every sample has ended."""
        left = self.count
        while left:
            choice, update = await self._updates.get()
            if update.completion is not None:
                left -= 1
                if update.completion.finish_reason == "error":
                    raise ApiError(500, "the model's logits were not finite, or its step failed")
            yield choice, update
            # A full queue never suspends its reader, which would keep other requests waiting.
            await asyncio.sleep(0)


class Queue:
    """Lets up to `limit` samples run or wait in the engine. Only the event loop touches it."""

    def __init__(self, llm: LLM, limit: int) -> None:
        self._llm, self._limit = llm, limit
        self._held = 0

    @contextlib.asynccontextmanager
    async def run(self, prompts: Mapping[str, Prompt], params: SamplingParams) -> AsyncIterator[Samples]:
        """However the block ends, what is unfinished is cancelled."""
        samples = Samples(prompts, params)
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
