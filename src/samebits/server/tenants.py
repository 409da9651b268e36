"""Who a request is from, and so whose pages in the prefix cache it may share."""

import secrets
from collections.abc import Hashable, Sequence

from fastapi import Request

from samebits.server.bodies import Body
from samebits.server.connections import connection_of
from samebits.server.errors import ApiError

PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")


class Tenants:
    def __init__(self, api_key: str | Sequence[str] | None) -> None:
        keys = [api_key] if isinstance(api_key, str) else api_key
        if keys is not None and not (keys and all(isinstance(key, str) and key for key in keys)):
            raise ValueError("api_key must be None, a string or a list of strings, and not empty")
        self._keys = [key.encode() for key in keys or ()]
        # Two apps can serve one `LLM`, and the first key of one is not the first key of the other.
        self._identities = [object() for _ in self._keys]

    def authenticate(self, request: Request) -> Hashable:
        """What stands for the request's API key, or None if the server has no keys."""
        if not self._keys:
            return None
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = [secrets.compare_digest(given.encode(), key) for key in self._keys]
        if scheme.lower() != "bearer" or not any(matches):
            message = "the Authorization header must be Bearer, followed by this server's API key"
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        return self._identities[matches.index(True)]

    def cache_scope(self, request: Request, body: Body) -> Hashable:
        """A cache hit shows in `cached_tokens` and in timing, so it tells a client what others have sent."""
        tenant = (self.authenticate(request), body.prompt_cache_key or None, body.cache_salt or None)
        if any(tenant):
            return tenant
        connection = connection_of(request.scope)
        # A proxy can send many clients' requests down one connection.
        if connection is None or any(name in request.headers for name in PROXY_HEADERS):
            return object()
        return connection.identity
