"""A real uvicorn server on a loopback port, and plain HTTP calls to it. Importing this skips without it."""

import contextlib
import http.client
import json
import threading
import time
from typing import Any, NamedTuple

import pytest

for module in ("fastapi", "prometheus_client", "uvicorn"):
    pytest.importorskip(module)

from samebits.server.app import create_app  # noqa: E402
from samebits.server.limits import Limits  # noqa: E402
from samebits.server.listen import in_background  # noqa: E402

NAME = "tiny/talker"
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
# Only a hang takes this long.
PATIENCE = 120


class Received(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        return [event.removeprefix("data: ") for event in self.text.split("\n\n")[:-1]]


def send_on(connection, path, body=None, headers=None):
    data = json.dumps(body) if isinstance(body, dict) else body
    headers = {"Content-Type": "application/json", **(headers or {})}
    connection.request("GET" if body is None else "POST", path, data, headers)


def receive_on(connection):
    response = connection.getresponse()
    return Received(response.status, response.headers, response.read().decode())


class Address(NamedTuple):
    port: int
    state: Any = None  # uvicorn's, if it runs in this process
    app: Any = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/v1"

    def connect(self, **options):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE, **options)
        connection.connect()
        return contextlib.closing(connection)

    def send(self, path, body=None, headers=None):
        """Returns the open connection. Closing it drops the client."""
        opened = self.connect()
        send_on(opened.thing, path, body, headers)
        return opened

    def call(self, path, body=None, headers=None):
        with self.send(path, body, headers) as connection:
            return receive_on(connection)


@contextlib.contextmanager
def serving(llm, api_key=None, allowed_hosts=(), **limits):
    with in_background(create_app(llm, NAME, api_key, Limits(**limits), allowed_hosts)) as (port, server):
        yield Address(port, server.server_state, server.config.app)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextlib.contextmanager
def stalled(llm):
    """Inside, the engine's thread is held in a callback, so whatever is submitted stays unfinished."""
    held, released = threading.Event(), threading.Event()

    def hold(update):
        held.set()
        released.wait()

    job = llm.submit([1], on_update=hold)
    try:
        held.wait()
        yield
    finally:
        job.cancel()
        released.set()
