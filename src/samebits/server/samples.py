"""A request's samples in the engine, and the limit on what is under way."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from functools import partial

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from samebits import LLM, Completion
from samebits.engine.request import NOT_FINITE
from samebits.mailbox import Mailbox
from samebits.sampling_params import FIELDS
from samebits.server.compiling import CompileTurns
from samebits.server.errors import ApiError, blaming, busy
from samebits.server.orders import Order, Work

# The event loop shares the GIL with the engine's thread, so every event that it writes can hold up a step. A
# stream therefore rests between events, for this long for each sample that the server holds, up to a limit.
REST_SECONDS, LONGEST_REST_SECONDS = 0.002, 0.05


class Samples(Mailbox):
    """One request's samples, numbered as its choices are."""

    order: Order

    def submit(self, llm: LLM, prepare: Callable[[], Order], cache_scope: Hashable) -> Iterator[bool]:
        """It pauses between prompts."""
        self.order = order = prepare()
        for place, (field, prompt) in enumerate(order.prompts.items()):
            if place:
                yield True
            receive = partial(self.receive, first=place * order.params.n)
            with blaming(field, "tools", *FIELDS, renamed=order.renamed):
                self.hold(llm.submit(prompt, order.params, receive, cache_scope=cache_scope))
            if self.cancelled:
                return

    def check(self, done: Completion) -> None:
        """Raise the error that a sample ended with, if any."""
        if done.grammar_error:
            raise ApiError(400, done.grammar_error, code="grammar_too_complex")
        if done.finish_reason == "error":
            raise ApiError(500, f"{NOT_FINITE}, or its step failed")
        if done.finish_reason == "cancelled" and not self.cancelled:
            raise ApiError(503, "the model was closed before it finished", code="shutting_down")


async def _cancel_when_dropped(samples: Samples, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    samples.cancel()


class Queue:
    """Lets up to `limit` samples run or wait in the engine. Only the event loop touches it."""

    def __init__(self, llm: LLM, limit: int) -> None:
        self._llm, self._limit = llm, limit
        self._held = 0
        self._compiling = CompileTurns()

    def _rest(self) -> float:
        return min(self._held * REST_SECONDS, LONGEST_REST_SECONDS)

    async def _submit(self, work: Work, samples: Samples, cache_scope: Hashable) -> None:
        steps = samples.submit(self._llm, work.prepare, cache_scope)
        if work.is_quick:
            all(steps)
        elif not work.has_grammar:
            await run_in_threadpool(all, steps)
        else:
            # Each prompt has a grammar of its own, so other requests get their turn in between.
            more = True
            while more:
                async with self._compiling.turn():
                    more = not samples.cancelled and await run_in_threadpool(next, steps, False)
        if samples.cancelled:
            raise ClientDisconnect

    @contextlib.asynccontextmanager
    async def run(
        self, work: Work, cache_scope: Hashable, stream: bool, receive: Receive
    ) -> AsyncIterator[Samples]:
        """What is unfinished is cancelled when the block ends, or when the client leaves."""
        slots = work.prompts * work.n
        if slots > self._limit:
            field = "n" if work.n > 1 else "prompt"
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
        watch = asyncio.create_task(_cancel_when_dropped(samples, receive))
        try:
            await self._submit(work, samples, cache_scope)
            yield samples
        finally:
            watch.cancel()
            samples.cancel()
            release(slots)
