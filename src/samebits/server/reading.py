"""From a request's bytes to its parsed body, within limits on size and time."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from fastapi import Request
from starlette.concurrency import run_in_threadpool

from samebits.server.bodies import Whole
from samebits.server.errors import ApiError
from samebits.server.limits import Limits

B = TypeVar("B", bound=Whole)
T = TypeVar("T")

# A body of up to this size is parsed in less time than it takes to hand it to a thread and back.
INLINE_BYTES = 8 << 10


class BodyReader:
    def __init__(self, limits: Limits) -> None:
        self._max_bytes, self._timeout = limits.max_body_bytes, limits.client_timeout
        # The parser holds the GIL, so parsing bodies side by side would only hold up the event loop.
        self._parsing = asyncio.Lock()

    async def parse(self, request: Request, kind: type[B]) -> B:
        body = await self._read(request)
        return await self.run_check(len(body), lambda: kind.parse(body))

    async def run_check(self, size: int, check: Callable[[], T]) -> T:
        """Run what goes through a body of `size` bytes, off the event loop unless that is small."""
        if size <= INLINE_BYTES:
            return check()
        async with self._parsing:
            return await run_in_threadpool(check)

    async def _read(self, request: Request) -> bytearray:
        # A web page can post other types to a loopback port without the browser asking first.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(415, "the Content-Type header must be application/json")
        body = bytearray()
        try:
            async with asyncio.timeout(self._timeout):
                async for part in request.stream():
                    body += part
                    if len(body) > self._max_bytes:
                        raise ApiError(
                            413, f"the body is over this server's limit of {self._max_bytes} bytes"
                        )
        except TimeoutError:
            message = f"the body did not arrive within this server's limit of {self._timeout} seconds"
            raise ApiError(408, message, headers={"Connection": "close"}) from None
        return body
