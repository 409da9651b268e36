"""A response that runs its samples for as long as the client stays."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial

from fastapi import Response
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from samebits import Completion, Update
from samebits.server.answers import Answer, Json
from samebits.server.clients import FAILURE_EVENTS, REPLY_SIZE
from samebits.server.errors import ApiError
from samebits.server.json_text import dump, dump_long, event, event_line
from samebits.server.metrics import Metrics
from samebits.server.samples import Samples

# Replies over this fraction of the largest allowed are turned into JSON one at a time, to bound memory.
LARGE_REPLY = 1 / 16
# Up to this many tokens and log-probabilities are turned into JSON in less time than a thread would take.
SHORT_REPLY = 1024
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def _values(done: Completion) -> int:
    """About how much a sample adds to a reply."""
    alternatives = len(done.top_logprobs[0]) if done.top_logprobs else 0
    return (len(done.token_ids) + len(done.prompt_logprobs)) * (1 + alternatives) + len(
        done.prompt_token_ids
    ) // 8


async def _write(send: Send, blocks: Sequence[bytes], last: bool = False) -> None:
    for place, block in enumerate(blocks, 1):
        more = place < len(blocks)
        await send({"type": "http.response.body", "body": block, "more_body": more or not last})
        if more:
            await asyncio.sleep(0)


class Reply(Response):
    def __init__(
        self,
        run: Callable[[Receive], AbstractAsyncContextManager[Samples]],
        answer: Answer,
        metrics: Metrics,
        encoding: asyncio.Lock,
    ) -> None:
        self._run, self._answer, self._metrics, self._encoding = run, answer, metrics, encoding
        self._start = time.perf_counter()
        self._done: dict[int, Completion] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._run(receive) as samples:
            scope[REPLY_SIZE] = samples.order.size
            try:
                if self._answer.body.stream:
                    scope[FAILURE_EVENTS] = self._failure
                    await self._stream(samples, send)
                else:
                    await self._whole(samples, send)
            finally:
                self._done.clear()

    async def _updates(self, samples: Samples) -> AsyncIterator[tuple[int, Update]]:
        first = True
        async for index, update in samples.updates():
            if samples.cancelled:
                raise ClientDisconnect
            if first:
                self._metrics.first_token.observe(time.perf_counter() - self._start)
                first = False
            if update.completion is not None:
                samples.check(update.completion)
                self._done[index] = update.completion
            yield index, update
        self._metrics.duration.observe(time.perf_counter() - self._start)

    def _completions(self) -> list[Completion]:
        return [self._done[index] for index in sorted(self._done)]

    async def _whole(self, samples: Samples, send: Send) -> None:
        async for _ in self._updates(samples):
            pass
        done = self._completions()
        build = partial(self._answer.whole, done)
        blocks = await self._encode(
            samples, done, lambda long: dump_long(build()) if long else [dump(build())]
        )
        length = str(sum(map(len, blocks))).encode()
        headers = [(b"content-type", b"application/json"), (b"content-length", length)]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _write(send, blocks, last=True)

    async def _stream(self, samples: Samples, send: Send) -> None:
        answer = self._answer
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await _write(
            send, self._events(partial(answer.opening, sum(map(len, samples.order.prompts.values()))))
        )
        ending: list[bytes] = []  # The last sample's last events go out in one write with the stream's end.
        try:
            async for index, update in self._updates(samples):
                # A last update can bring the log-probabilities of a whole prompt.
                done = [update.completion] if update.completion else []
                blocks = await self._encode(
                    samples, done, partial(self._events, partial(answer.events, index, update))
                )
                if len(self._done) == samples.count and len(blocks) == 1:
                    ending = blocks
                else:
                    await _write(send, blocks)
            done = self._completions()
            ending += await self._encode(samples, done, partial(self._events, partial(answer.closing, done)))
            ending += [] if answer.NAMED_EVENTS else [event(b"[DONE]")]
        except ClientDisconnect:
            ending = []
        except ApiError as error:
            ending = [self._failure(error)]
        await _write(send, ending if len(ending) > 3 else [b"".join(ending)], last=True)

    def _failure(self, error: ApiError) -> bytes:
        return b"".join(self._events(partial(self._answer.failure, error)))

    def _events(self, build: Callable[[], list[Json]], long: bool = False) -> list[bytes]:
        named = [(each["type"] if self._answer.NAMED_EVENTS else None, each) for each in build()]
        if not long:
            return [b"".join(event(dump(each), name) for name, each in named)] if named else []
        return [
            block
            for name, each in named
            for block in (event_line(name) + b"data: ", *dump_long(each), b"\n\n")
        ]

    async def _encode(
        self, samples: Samples, done: Sequence[Completion], encode: Callable[[bool], list[bytes]]
    ) -> list[bytes]:
        """`encode` is told whether `done` are long, in which case it runs on a thread."""
        if sum(map(_values, done)) <= SHORT_REPLY:
            return encode(False)
        async with self._encoding if samples.order.size > LARGE_REPLY else nullcontext():
            return await run_in_threadpool(encode, True)
