"""Which tokens run next, and what their results mean for each request.

A step is planned before the results of the one ahead are known. So a request that meets a stop token runs
one step too many, whose result is dropped. Its pages can be reused at once: the device runs steps in order.
"""

import math
from collections import deque
from typing import NamedTuple

from samebits.engine.pages import PagePool
from samebits.engine.request import Request


class Chunk(NamedTuple):
    """Positions `start` up to `end` of a prompt."""

    request: Request
    start: int
    end: int


class Result(NamedTuple):
    """What one step gave one request: any number of tokens, each with its log-probability."""

    request: Request
    tokens: list[int]
    logprobs: list[float]


class Scheduler:
    """First come, first served, and prefill before decode. A request gets all its pages on admission."""

    def __init__(self, pool: PagePool, max_batch: int, chunk_tokens: int) -> None:
        self.pool, self.max_batch, self.chunk_tokens = pool, max_batch, chunk_tokens
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def next_prefill(self) -> list[Chunk]:
        """The prompt chunks of the next step, if it is a prefill."""
        self._admit()
        chunks, room = [], self.chunk_tokens
        for request in self._running:
            count = min(request.inputs - request.prefilled, room)
            if count:
                chunks.append(Chunk(request, request.prefilled, request.prefilled + count))
                request.prefilled += count
                request.issued = int(request.prefilled == len(request.prompt))
                room -= count
        return chunks

    def next_decode(self) -> list[Request]:
        """The requests of the next step, once no prompt is left to prefill."""
        batch = [request for request in self._running if request.issued < request.budget]
        for request in batch:
            request.issued += 1
        return batch

    def accept(self, result: Result) -> None:
        request = result.request
        if request.budget == 0:
            request.logprobs += result.logprobs
            if len(request.logprobs) == request.inputs:
                self._finish(request, "length")
            return
        for token, logprob in zip(result.tokens, result.logprobs, strict=True):
            if request.finish_reason is not None:
                return
            if math.isnan(logprob):
                self._finish(request, "error")
                return
            request.tokens.append(token)
            request.logprobs.append(logprob)
            if token in request.stops:
                self._finish(request, "stop")
            elif len(request.tokens) == request.budget:
                self._finish(request, "length")

    def clear(self) -> None:
        """Drop every request that has not finished."""
        self._waiting.clear()
        while self._running:
            self._finish(self._running[-1], "cancelled")

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self.max_batch:
            pages = self.pool.take(self._waiting[0].footprint)
            if pages is None:
                return
            self._waiting[0].pages = pages
            self._running.append(self._waiting.popleft())

    def _finish(self, request: Request, reason: str) -> None:
        request.finish_reason = reason
        self._running.remove(request)
        self.pool.give_back(request.pages)
