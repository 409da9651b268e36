"""Which requests share pages of the prefix cache, and which hosts and origins are answered."""

import itertools
import socket
import struct

import pytest

from tests.support.serving import COMPLETIONS, NAME, create_app, receive_on, send_on, serving, wait_until

pytestmark = [pytest.mark.large, pytest.mark.xdist_group("server")]

TOKENS = itertools.count(100)
ALICE, BOB = ({"Authorization": f"Bearer {key}"} for key in ("alice", "bob"))


@pytest.fixture
def hits():
    """Sends a prompt that no other test has sent, and says whether it was found in the cache."""
    asked = {"prompt": [next(TOKENS)] * 70, "max_tokens": 1}

    def ask(connection, headers=None, **fields):
        send_on(connection, COMPLETIONS, asked | fields, headers)
        return receive_on(connection).json["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    return ask


def test_without_keys_only_a_connection_shares(server, hits):
    with server.connect() as first, server.connect() as second:
        assert [hits(first), hits(first), hits(second), hits(second)] == [False, True, False, True]


def test_a_later_connection_from_the_same_port_shares_nothing(llm, hits):
    with serving(llm) as server:
        with server.connect(source_address=("127.0.0.1", 0)) as first:
            address = first.sock.getsockname()
            assert [hits(first), hits(first)] == [False, True]
            # This closes with a reset, which frees the port at once.
            first.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        wait_until(lambda: not server.state.connections)
        with server.connect(source_address=address) as second:
            assert not hits(second)


@pytest.mark.parametrize("header", ["X-Forwarded-For", "Forwarded", "Via"])
def test_a_proxys_connection_shares_only_by_cache_key(server, hits, header):
    with server.connect() as proxy:
        assert [hits(proxy), hits(proxy, {header: "192.0.2.1"}), hits(proxy, {header: "192.0.2.1"})] == [
            False
        ] * 3
        assert [hits(proxy, {header: "192.0.2.1"}, cache_salt="a") for _ in range(2)] == [False, True]


@pytest.mark.parametrize("field", ["prompt_cache_key", "cache_salt"])
def test_a_cache_key_shares_across_connections(server, hits, field):
    with server.connect() as first, server.connect() as second:
        assert [hits(first, **{field: "a"}), hits(second, **{field: "a"})] == [False, True]
        assert [hits(first, **{field: "b"}), hits(first, **{field: ""}), hits(second)] == [False] * 3


def test_api_keys_share_nothing_with_each_other(llm, hits):
    with serving(llm, ["alice", "bob"]) as server, server.connect() as first, server.connect() as second:
        assert [hits(first, ALICE), hits(second, ALICE), hits(first, BOB)] == [False, True, False]
        assert [hits(first, key, cache_salt="a") for key in (ALICE, BOB, BOB)] == [False, False, True]
        assert server.call("/v1/models", headers={"Authorization": "Bearer eve"}).status == 401
    with serving(llm, "bob") as server, server.connect() as connection:
        assert not hits(connection, BOB)


@pytest.mark.parametrize("keys", ["", [], ["a", ""]])
def test_empty_api_keys_do_not_leave_the_server_open(llm, keys):
    with pytest.raises(ValueError, match="not empty"):
        create_app(llm, NAME, keys)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "192.0.2.1:8000"}, 200),
        ({"Host": socket.gethostname()}, 200),
        ({"Origin": "http://localhost:3000"}, 200),
        ({"Host": "192.0.2.1:8000", "Origin": "http://192.0.2.1:8000"}, 200),
        ({"Host": "evil.example"}, 400),
        ({"Host": "evil.example", "Origin": "http://evil.example"}, 400),
        ({"Host": "localhost.evil.example"}, 400),
        ({"Host": "127.0.0.1.evil.example", "X-Forwarded-Host": "localhost"}, 400),
        ({"Host": "[é"}, 400),
        ({"Origin": "https://evil.example"}, 403),
        ({"Origin": "http://192.0.2.1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_a_keyless_server_refuses_foreign_hosts_and_origins(server, headers, status):
    got = server.call(COMPLETIONS, {"prompt": "the", "max_tokens": 1}, headers)
    assert got.status == status
    if status != 200:
        assert got.json["error"]["code"] == {400: "host_not_allowed", 403: "origin_not_allowed"}[status]


@pytest.mark.parametrize(
    ("key", "allowed", "status"),
    [
        (None, ["LLM.example.com"], 200),
        (None, ["*.example.com"], 200),
        (None, ["*"], 200),
        ("alice", [], 200),
        ("alice", ["other.example.com"], 400),
    ],
)
def test_a_proxys_name_needs_a_key_or_a_place_in_the_list(llm, key, allowed, status):
    headers = ALICE | {"Host": "llm.example.com", "Origin": "https://llm.example.com"}
    with serving(llm, key, allowed) as server:
        assert server.call("/v1/models", headers=headers).status == status
