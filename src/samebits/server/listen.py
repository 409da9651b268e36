"""The socket, and uvicorn on it."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Iterator

import uvicorn
from fastapi import FastAPI

from samebits.server.clients import STALL_SECONDS, Clients
from samebits.server.connections import http_protocol

# How long a server that is told to stop lets its requests run on.
GRACE_SECONDS = 10


def bind(host: str, port: int) -> socket.socket:
    """Take the address, so that a clash shows before a model loads. It refuses clients until served."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    return bound


def url_of(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Server(uvicorn.Server):
    """It ends the requests that outlast the grace period itself, where uvicorn would cut them off."""

    def __init__(self, app: FastAPI, log_level: str) -> None:
        self._clients: Clients = app.state.clients
        config = uvicorn.Config(
            app,
            http=http_protocol(self._clients.limits.client_timeout),
            ws="none",
            log_level=log_level,
            timeout_graceful_shutdown=GRACE_SECONDS + 2 * STALL_SECONDS,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._clients.stop)
        await super().shutdown(sockets)


def create_server(app: FastAPI, log_level: str = "info") -> uvicorn.Server:
    """A server for an app from `create_app`. Start it with `run([bound])`."""
    return _Server(app, log_level)


@contextlib.contextmanager
def in_background(app: FastAPI) -> Iterator[tuple[int, uvicorn.Server]]:
    """Inside, a thread serves the app on a free loopback port. Yields the port and the server."""
    server = create_server(app, "warning")
    with bind("127.0.0.1", 0) as bound:
        bound.listen()
        port, thread = bound.getsockname()[1], threading.Thread(target=server.run, args=([bound],))
        thread.start()
        try:
            yield port, server
        finally:
            server.should_exit = True
            thread.join()
