"""The check of `Host` and `Origin`, which keeps web pages from using a server through a visitor's browser."""

import functools
import ipaddress
import re
import socket
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from samebits.server.errors import ApiError

LOCAL_HOSTS = ("localhost", "*.localhost", "127.0.0.1", "[::1]", "host.docker.internal")


def host_patterns(allowed_hosts: Sequence[str]) -> list[str]:
    """The names that a server answers to: those given, and this machine's own."""
    names = [allowed_hosts] if isinstance(allowed_hosts, str) else allowed_hosts
    for name in names:
        if not re.fullmatch(r"\*|(\*\.)?[\w.-]+", name, re.ASCII):
            raise ValueError(
                f"an allowed host is {name!r}; it must be like llm.example.com, *.example.com or *, "
                "with no scheme or port"
            )
    return [name.lower() for name in (*names, *LOCAL_HOSTS, socket.gethostname())]


@functools.lru_cache(maxsize=16)
def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
    return True


class HostCheck:
    """Middleware. Starlette's own judges each name, and this puts its refusals in OpenAI's form."""

    def __init__(self, app: ASGIApp, patterns: Sequence[str]) -> None:
        self._app = app
        self._trusted = TrustedHostMiddleware(Response(), patterns, www_redirect=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = await self._refusal(scope, receive) if scope["type"] == "http" else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    async def _refusal(self, scope: Scope, receive: Receive) -> ApiError | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        advice = "is not one that this server answers; add its name with --allowed-host"
        # A page can point its own name at this server, but it cannot do that with the server's address.
        direct = host == (scope.get("server") or [None])[0] or _is_address(host)
        if not direct and not await self._trusts(host, receive):
            return ApiError(400, f"the Host {host!r} {advice}", code="host_not_allowed")
        if origin is not None:
            page = origin.lower().partition("://")[2]
            if not (page and page == host) and not await self._trusts(page, receive):
                return ApiError(403, f"the Origin {origin!r} {advice}", code="origin_not_allowed")
        return None

    async def _trusts(self, host: str, receive: Receive) -> bool:
        answer: list[Message] = []

        async def keep(message: Message) -> None:
            answer.append(message)

        await self._trusted({"type": "http", "headers": [(b"host", host.encode("latin-1"))]}, receive, keep)
        return answer[0]["status"] == 200
