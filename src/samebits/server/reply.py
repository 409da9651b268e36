"""A response that runs its samples for as long as the client stays."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial

from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from samebits import Completion, Update
from samebits.server.answers import Answer, Json
from samebits.server.clients import REPLY_SIZE
from samebits.server.errors import ApiError
from samebits.server.json_text import dump, dump_long, event
from samebits.server.metrics import Metrics
from samebits.server.samples import Samples

# Replies over this fraction of the largest allowed are turned into JSON one at a time, to bound memory.
LARGE_REPLY = 1 / 16


async def _cancel_when_dropped(samples: Samples, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    samples.cancel()


class Reply(Response):
    def __init__(
        self,
        run: AbstractAsyncContextManager[Samples],
        answer: Answer,
        metrics: Metrics,
        encoding: asyncio.Lock,
    ) -> None:
        super().__init__()
        self._run, self._answer, self._metrics, self._encoding = run, answer, metrics, encoding
        self._start = time.perf_counter()
        self._done: dict[int, Completion] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._run as samples:
            scope[REPLY_SIZE] = samples.order.size
            watch = asyncio.create_task(_cancel_when_dropped(samples, receive))
            try:
                if self._answer.body.stream:
                    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
                    await StreamingResponse(self._events(samples), headers=headers).stream_response(send)
                else:
                    await (await self._whole(samples))(scope, receive, send)
            finally:
                watch.cancel()
                self._done.clear()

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
        text = await self._encode(samples, lambda: self._answer.whole(self._completions()))
        return Response(text, media_type="application/json")

    async def _encode(self, samples: Samples, build: Callable[[], Json | None]) -> bytes | None:
        """On a thread, since the log-probabilities of long prompts take a while to write out."""

        def encode() -> bytes | None:
            answer = build()
            return None if answer is None else dump_long(answer)

        async with self._encoding if samples.order.size > LARGE_REPLY else nullcontext():
            return await run_in_threadpool(encode)

    def _chunk(self, index: int, update: Update, prompt_tokens: int, new_tokens: int) -> Json | None:
        chunk = self._answer.chunk(index, update)
        if chunk is not None and self._answer.body.stream_options.continuous_usage_stats:
            chunk["usage"] = {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": new_tokens,
                "total_tokens": prompt_tokens + new_tokens,
            }
        return chunk

    async def _events(self, samples: Samples) -> AsyncIterator[bytes]:
        prompt_tokens, new_tokens = sum(map(len, samples.order.prompts.values())), 0
        try:
            async for index, update in self._updates(samples):
                new_tokens += len(update.token_ids)
                build = partial(self._chunk, index, update, prompt_tokens, new_tokens)
                if update.completion is None:
                    if chunk := build():
                        yield event(dump(chunk))
                # A last update can bring the log-probabilities of a whole prompt.
                elif text := await self._encode(samples, build):
                    yield event(text)
        except ClientDisconnect:
            return
        except ApiError as error:
            yield event(dump(error.body()))
            return
        if self._answer.body.stream_options.include_usage:
            yield event(dump(self._answer.usage_chunk(self._completions())))
        yield event(b"[DONE]")
