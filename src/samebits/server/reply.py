"""A response that runs its samples for as long as the client stays."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from functools import partial

from fastapi import Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from samebits import Completion, Update
from samebits.server.answers import Answer, Json
from samebits.server.errors import ApiError
from samebits.server.metrics import Metrics
from samebits.server.samples import Samples


async def _cancel_when_dropped(samples: Samples, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    samples.cancel()


def _event(data: Json) -> str:
    # ASCII, because some clients end a line at U+2028 and its like.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


class Reply(Response):
    def __init__(self, run: AbstractAsyncContextManager[Samples], answer: Answer, metrics: Metrics) -> None:
        super().__init__()
        self._run, self._answer, self._metrics = run, answer, metrics
        self._start = time.perf_counter()
        self._done: dict[int, Completion] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._run as samples:
            watch = asyncio.create_task(_cancel_when_dropped(samples, receive))
            try:
                if self._answer.body.stream:
                    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
                    await StreamingResponse(self._events(samples), headers=headers).stream_response(send)
                else:
                    await (await self._whole(samples))(scope, receive, send)
            finally:
                watch.cancel()

    async def _updates(self, samples: Samples) -> AsyncIterator[tuple[int, Update]]:
        first = True
        async for index, update in samples:
            if samples.cancelled:
                raise ClientDisconnect
            if first:
                self._metrics.first_token.observe(time.perf_counter() - self._start)
                first = False
            if update.completion is not None:
                self._done[index] = update.completion
            yield index, update
        self._metrics.duration.observe(time.perf_counter() - self._start)

    def _completions(self) -> list[Completion]:
        return [self._done[index] for index in sorted(self._done)]

    async def _whole(self, samples: Samples) -> Response:
        async for _ in self._updates(samples):
            pass
        # The log-probabilities of a batch of long prompts take a while to write out.
        return await run_in_threadpool(lambda: JSONResponse(self._answer.whole(self._completions())))

    def _chunk_event(self, index: int, update: Update) -> str | None:
        chunk = self._answer.chunk(index, update)
        return None if chunk is None else _event(chunk)

    async def _events(self, samples: Samples) -> AsyncIterator[str]:
        try:
            async for index, update in self._updates(samples):
                # A last update can bring the log-probabilities of a whole prompt.
                write = partial(self._chunk_event, index, update)
                if event := await run_in_threadpool(write) if update.completion else write():
                    yield event
        except ClientDisconnect:
            return
        except ApiError as error:
            yield _event(error.body())
            return
        if self._answer.body.stream_options.include_usage:
            yield _event(self._answer.usage_chunk(self._completions()))
        yield "data: [DONE]\n\n"
