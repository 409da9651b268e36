"""The requests under way: what they may hold, and how they end if a client stalls or the server stops."""

import asyncio
import contextlib
import logging

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from samebits.server.connections import connection_of
from samebits.server.errors import ApiError, busy
from samebits.server.limits import Limits

# Under this key of its ASGI scope, a reply gives its size as a fraction of the largest allowed.
REPLY_SIZE = "samebits.reply_size"
# Under this one, a stream gives a function from an error to the bytes that end it.
FAILURE_EVENTS = "samebits.failure_events"
# A write that waits this long has stalled. All stalled replies together may hold this many of the largest.
STALL_SECONDS, MAX_STALLED_REPLIES = 1, 2
# All bodies together may hold this many of the largest. A small body is let in even then.
MAX_HELD_BODIES, SMALL_BODY_BYTES = 32, 64 << 10
# A reply is written in pieces, so that a client that reads slowly is not taken for one that has stopped.
WRITE_BYTES = 64 << 10


class Clients:
    """Only the event loop touches it."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.body_bytes = 0
        self.exchanges: set[Exchange] = set()
        self.stalled: dict[Exchange, float] = {}  # the size of each reply, longest stalled first

    def watch(self, app: ASGIApp) -> ASGIApp:
        """Middleware."""

        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http":
                await Exchange(self, scope, receive, send).run(app)
            else:
                await app(scope, receive, send)

        return watched

    def add_stalled(self, exchange: "Exchange", size: float) -> None:
        self.stalled[exchange] = size
        while sum(self.stalled.values()) > MAX_STALLED_REPLIES:
            longest = next(iter(self.stalled))
            del self.stalled[longest]
            longest.interrupt()

    def stop(self) -> None:
        """End every request, with an error for each client that still reads."""
        for exchange in self.exchanges:
            exchange.interrupt()


class Exchange:
    """One request and its response."""

    def __init__(self, clients: Clients, scope: Scope, receive: Receive, send: Send) -> None:
        self._clients, self._scope, self._receive, self._send = clients, scope, receive, send
        self._loop, self._connection = asyncio.get_running_loop(), connection_of(scope)
        self._deadline = asyncio.timeout(None)
        self._timer: asyncio.TimerHandle
        self._body_bytes = 0
        self._started = False
        self._writing = False  # It stays true if a write is cut short.

    async def run(self, app: ASGIApp) -> None:
        self._clients.exchanges.add(self)
        if self._connection:
            self._connection.count_requests(+1)
        try:
            async with self._deadline:
                await app(self._scope, self._counted_receive, self._timed_send)
        except TimeoutError:
            if not self._deadline.expired():
                raise
            await (self._drop() if self._writing else self._report_shutdown())
        finally:
            self._clients.exchanges.remove(self)
            self._clients.body_bytes -= self._body_bytes
            if self._connection:
                self._connection.count_requests(-1)

    def interrupt(self) -> None:
        if not self._deadline.expired():
            self._deadline.reschedule(self._loop.time())

    async def _counted_receive(self) -> Message:
        message, clients = await self._receive(), self._clients
        if size := len(message.get("body", b"")):
            self._body_bytes += size
            clients.body_bytes += size
            most = MAX_HELD_BODIES * clients.limits.max_body_bytes
            if self._body_bytes > SMALL_BODY_BYTES and clients.body_bytes > most:
                raise busy(f"the requests under way have bodies of over {most} bytes in all")
        return message

    async def _timed_send(self, message: Message) -> None:
        self._writing, body = True, message.get("body", b"")
        last = max(len(body) - 1, 0) // WRITE_BYTES * WRITE_BYTES
        for start in range(0, last, WRITE_BYTES):
            await self._write({**message, "body": body[start : start + WRITE_BYTES], "more_body": True})
            await asyncio.sleep(0)
        await self._write({**message, "body": body[last:]} if last else message)
        self._started, self._writing = True, False

    async def _write(self, message: Message) -> None:
        self._timer = self._loop.call_later(STALL_SECONDS, self._stall)
        try:
            await self._send(message)
        finally:
            self._timer.cancel()
            self._clients.stalled.pop(self, None)

    def _stall(self) -> None:
        self._timer = self._loop.call_later(
            self._clients.limits.client_timeout - STALL_SECONDS, self.interrupt
        )
        self._clients.add_stalled(self, self._scope.get(REPLY_SIZE, 0))

    async def _drop(self) -> None:
        logging.getLogger(__name__).warning("Dropped a client that had not read its reply")
        if self._connection:
            self._connection.abort()
            # uvicorn learns of that in the loop's next turn, and would otherwise log an unfinished response.
            await asyncio.sleep(0)

    async def _report_shutdown(self) -> None:
        error = ApiError(503, "the server is shutting down; send the request again", code="shutting_down")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(STALL_SECONDS):
                if not self._started:
                    await error.response()(self._scope, self._receive, self._send)
                    return
                if FAILURE_EVENTS in self._scope:
                    await self._send(
                        {"type": "http.response.body", "body": self._scope[FAILURE_EVENTS](error)}
                    )
                    return
        await self._drop()
