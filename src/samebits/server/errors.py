"""Errors, in the form that OpenAI's clients read."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

# By nginx's custom, the status of a request whose client left. Only logs and metrics see it.
CLIENT_LEFT = 499
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
# An error can quote a name or a value that the client sent, which could be as long as its body.
MAX_QUOTED = 1000


class ApiError(Exception):
    """`param` is the request's field at fault."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message[:MAX_QUOTED])
        self.status, self.param, self.code, self.headers = status, param and param[:MAX_QUOTED], code, headers

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return JSONResponse(self.body(), self.status, self.headers)


def busy(cause: str) -> ApiError:
    return ApiError(429, f"{cause}; try again shortly", code="queue_full", headers={"Retry-After": "1"})


@contextlib.contextmanager
def blaming(field: str, *others: str, renamed: Mapping[str, str] | None = None) -> Iterator[None]:
    """Turn the engine's refusal into a 400 for `field`, or for the one of `others` that it starts with.

    `renamed` has the body's name for any of those that it calls something else.
    """
    try:
        yield
    except (ValueError, TypeError) as error:
        named, _, rest = str(error).partition(" ")
        if named == field or named in others:
            named = (renamed or {}).get(named, named)
            raise ApiError(400, f"{named} {rest}", named) from error
        raise ApiError(400, f"{field}: {error}", field) from error


async def _respond(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.url.path}: {error.detail}"
        return ApiError(error.status_code, message, headers=error.headers).response()
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_LEFT)
    return ApiError(500, "the server failed on this request; its log has the cause").response()


def handle_errors(app: FastAPI) -> None:
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _respond)
