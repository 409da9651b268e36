"""Clients that send slowly or stop reading, and a server that stops before its requests end."""

import contextlib
import http.client
import json
import socket
import time

import pytest

from tests.support.engines import is_idle
from tests.support.serving import (
    COMPLETIONS,
    NAME,
    PATIENCE,
    Address,
    create_app,
    in_background,
    receive_on,
    send_on,
    serving,
    stalled,
    wait_until,
)

pytestmark = [pytest.mark.large, pytest.mark.xdist_group("server")]

SHORT = {"prompt": "the", "max_tokens": 1}
# About 400 KiB of JSON.
WIDE = {"prompt": [7] * 100, "n": 8, "max_tokens": 1, "echo": True, "logprobs": 20}
WIDE_LOGPROBS = 8 * 101 * 21


@contextlib.contextmanager
def narrow(server, body):
    """A request on a connection with small buffers, so that the server's writes soon wait."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.sock = socket.socket()
        connection.sock.settimeout(PATIENCE)
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.sock.connect(("127.0.0.1", server.port))
        wait_until(lambda: peers(server, connection))
        accepted = peers(server, connection)[0].transport.get_extra_info("socket")
        accepted.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        send_on(connection, COMPLETIONS, body)
        yield connection


def peers(server, connection):
    """The server's end of the connection, while it is open."""
    return [p for p in list(server.state.connections) if p.client == connection.sock.getsockname()]


def wait_for_stall(server, connection):
    wait_until(lambda: peers(server, connection)[0].flow.write_paused)


@pytest.mark.parametrize("stream", [False, True])
def test_finished_samples_free_their_slots_though_nobody_reads_them(llm, stream):
    with (
        serving(llm, max_queue=8, client_timeout=3600) as server,
        narrow(server, WIDE | {"stream": stream}) as deaf,
    ):
        wait_for_stall(server, deaf)
        wait_until(lambda: server.call(COMPLETIONS, SHORT | {"n": 8}).status == 200)
        assert peers(server, deaf)[0].flow.write_paused
        assert receive_on(deaf).text.count('"finish_reason":"') == 8
        with stalled(llm), server.send(COMPLETIONS, SHORT | {"n": 8}):
            wait_until(lambda: llm.stats().waiting == 8)
            assert server.call(COMPLETIONS, SHORT).status == 429


def test_stalled_clients_are_dropped(llm):
    with serving(llm, client_timeout=2) as server, contextlib.ExitStack() as stack:
        # The last of these replies fits in the server's buffer, so the app never waits for it.
        bodies = (WIDE, WIDE | {"stream": True}, WIDE | {"n": 1})
        deaf = [stack.enter_context(narrow(server, body)) for body in bodies]
        silent, half_headers, half_body = (stack.enter_context(server.connect()) for _ in range(3))
        half_headers.send(b"GET /health HTTP/1.1\r\n")
        send_on(half_body, COMPLETIONS, b"{", {"Content-Length": "100"})
        late = receive_on(half_body)
        assert late.status == 408 and "2 seconds" in late.json["error"]["message"]
        wait_until(lambda: not server.state.connections and not server.state.tasks and is_idle(llm))
        assert silent.sock.recv(1) == half_headers.sock.recv(1) == b""
        for connection in deaf:
            with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
                receive_on(connection)


def test_neither_a_slow_engine_nor_a_slow_reader_times_out(llm):
    with serving(llm, client_timeout=2) as server, contextlib.ExitStack() as stack:
        with stalled(llm):
            connection = stack.enter_context(narrow(server, WIDE | {"n": 16}))
            time.sleep(2.2)
        response, text = connection.getresponse(), b""
        while part := response.read(32 << 10):
            text += part
            time.sleep(0.1)
        assert len(text) > 22 * (32 << 10) and len(json.loads(text)["choices"]) == 16


def test_the_longest_stalled_replies_go_when_together_they_hold_too_much(llm):
    with (
        serving(llm, max_reply_logprobs=WIDE_LOGPROBS, client_timeout=3600) as server,
        contextlib.ExitStack() as stack,
    ):
        deaf = []
        for _ in range(3):
            deaf.append(stack.enter_context(narrow(server, WIDE)))
            wait_for_stall(server, deaf[-1])
        wait_until(lambda: not peers(server, deaf[0]))
        assert [len(receive_on(connection).json["choices"]) for connection in deaf[1:]] == [8, 8]


def test_unfinished_bodies_hold_a_bounded_amount_and_keep_out_no_small_request(llm):
    body = json.dumps(SHORT).encode().ljust(100_000)
    with serving(llm, max_body_bytes=len(body)) as server:
        clients = server.app.state.clients
        with contextlib.ExitStack() as stack:
            for _ in range(32):
                stack.enter_context(server.send(COMPLETIONS, body[:-1], {"Content-Length": str(len(body))}))
            wait_until(lambda: clients.body_bytes == 32 * (len(body) - 1))
            assert [server.call(COMPLETIONS, each).status for each in (body, SHORT)] == [429, 200]
        wait_until(lambda: not server.state.tasks)
        assert server.call(COMPLETIONS, body).status == 200


def test_requests_that_outlast_the_grace_period_get_an_error(llm, monkeypatch):
    monkeypatch.setattr("samebits.server.listen.GRACE_SECONDS", 0.2)
    with in_background(create_app(llm, NAME)) as (port, running), contextlib.ExitStack() as stack:
        server = Address(port)
        with stalled(llm):
            whole, stream = (
                stack.enter_context(server.send(COMPLETIONS, SHORT | {"stream": flag}))
                for flag in (False, True)
            )
            wait_until(lambda: llm.stats().waiting == 2)
            running.should_exit = True
            whole, stream = receive_on(whole), receive_on(stream)
    assert (whole.status, whole.json["error"]["code"]) == (503, "shutting_down")
    assert list(map(json.loads, stream.events)) == [whole.json]
    wait_until(lambda: is_idle(llm))


def test_headers_that_never_end_are_cut_off(server):
    with server.connect() as connection, pytest.raises(OSError):
        connection.sock.sendall(b"GET /health HTTP/1.1\r\nX-Long: ")
        for _ in range(1000):
            connection.sock.sendall(b"a" * (64 << 10))
    assert server.call("/health").status == 200
