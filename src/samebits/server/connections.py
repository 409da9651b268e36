"""What ASGI does not give an app: which connection a request came on, and a way to drop it."""

import asyncio
from typing import Any

from starlette.types import Scope
from uvicorn.protocols.http.auto import AutoHTTPProtocol

_STATE_KEY = "samebits.connection"
MAX_HEADER_BYTES = 64 << 10


class Connection:
    """It is dropped once it has gone `timeout` seconds with no request in the app.

    That ends headers that never finish, and the last bytes of a reply that nobody reads.
    """

    def __init__(self, timeout: float) -> None:
        # Unlike the client's address and port, this is never reused and no header can change it.
        self.identity = object()
        self._timeout, self._requests = timeout, 0
        self._transport: asyncio.Transport | None = None
        self._timer: asyncio.TimerHandle | None = None

    def attach(self, transport: asyncio.Transport | None) -> None:
        self._transport = transport
        self._restart_timer()

    def count_requests(self, change: int) -> None:
        self._requests += change
        self._restart_timer()

    def abort(self) -> None:
        """Closing would wait for the client to read what is buffered."""
        if self._transport:
            self._transport.abort()

    def _restart_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._transport and not self._requests:
            self._timer = asyncio.get_running_loop().call_later(self._timeout, self.abort)


def connection_of(scope: Scope) -> Connection | None:
    """None unless the app runs on `http_protocol`."""
    return scope.get("state", {}).get(_STATE_KEY)


def http_protocol(timeout: float) -> type[asyncio.Protocol]:
    """uvicorn's own protocol, with a `Connection` in the state that it copies to each request."""

    class Protocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
        def __init__(self, *, app_state: dict[str, Any], **options: Any) -> None:
            self.__connection, self.__header_bytes = Connection(timeout), 0
            super().__init__(app_state={**app_state, _STATE_KEY: self.__connection}, **options)

        def connection_made(self, transport: asyncio.Transport) -> None:
            self.__connection.attach(transport)
            super().connection_made(transport)

        def connection_lost(self, error: Exception | None) -> None:
            self.__connection.attach(None)
            super().connection_lost(error)

        def data_received(self, data: bytes) -> None:
            """h11 limits the size of headers. httptools, which is faster and calls the next two, does not."""
            self.__header_bytes += len(data)
            super().data_received(data)
            if self.__header_bytes > MAX_HEADER_BYTES and hasattr(AutoHTTPProtocol, "on_body"):
                self.__connection.abort()

        def on_body(self, body: bytes) -> None:
            self.__header_bytes = 0
            super().on_body(body)

        def on_message_complete(self) -> None:
            self.__header_bytes = 0
            super().on_message_complete()

    return Protocol
