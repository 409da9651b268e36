"""The routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool

from samebits import LLM
from samebits.server.answers import Answer, ChatAnswer, CompletionAnswer, Json, Served
from samebits.server.bodies import CompletionBody
from samebits.server.chats import ChatBody
from samebits.server.clients import REPLY_SIZE, Clients
from samebits.server.errors import ApiError, handle_errors
from samebits.server.hosts import HostCheck, host_patterns
from samebits.server.limits import Limits
from samebits.server.logprobs import Speller
from samebits.server.metrics import ROUTE, Metrics
from samebits.server.orders import Orders, Work
from samebits.server.reading import B, BodyReader
from samebits.server.reply import Reply
from samebits.server.response_bodies import ResponsesBody
from samebits.server.responses import ResponsesAnswer
from samebits.server.samples import Queue
from samebits.server.tenants import Tenants
from samebits.server.tokens import DetokenizeBody, TokenizeBody

Endpoint = Callable[[Request], Awaitable[Response]]
HEALTH = "/health"
# /tokenize and /detokenize take no place in the queue, so this keeps them from taking every thread.
MAX_CONVERTING = 2


class _Routes:
    def __init__(self, llm: LLM, name: str, tenants: Tenants, limits: Limits) -> None:
        self._llm, self._served, self._tenants = llm, Served(name, llm, Speller(llm)), tenants
        self._reader, self._orders = BodyReader(limits), Orders(llm, limits)
        self._queue, self.metrics = Queue(llm, limits.max_queue), Metrics(llm)
        self._encoding, self._converting = asyncio.Lock(), asyncio.Semaphore(MAX_CONVERTING)
        self._created = int(time.time())

    def _card(self) -> Json:
        return {
            "id": self._served.name,
            "object": "model",
            "created": self._created,
            "owned_by": "samebits",
            "max_model_len": self._llm.context,
            "system_fingerprint": self._llm.fingerprint,
            "revision": self._llm.revision,
        }

    def endpoint(self, path: str, answer: Endpoint) -> Endpoint:
        async def checked(request: Request) -> Response:
            request.scope[ROUTE] = path
            if path != HEALTH:
                self._tenants.authenticate(request)
            return await answer(request)

        return checked

    async def health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def report(self, request: Request) -> Response:
        text = await run_in_threadpool(generate_latest, self.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._card()]})

    async def model(self, request: Request) -> Response:
        self._check_model(request.path_params["name"])
        return JSONResponse(self._card())

    async def complete(self, request: Request) -> Response:
        body = await self._parse(request, CompletionBody)
        return await self._reply(request, self._orders.for_completion, CompletionAnswer(self._served, body))

    async def chat(self, request: Request) -> Response:
        body = await self._parse(request, ChatBody)
        return await self._reply(request, self._orders.for_chat, ChatAnswer(self._served, body))

    async def respond(self, request: Request) -> Response:
        body = await self._parse(request, ResponsesBody)
        return await self._reply(request, self._orders.for_chat, ResponsesAnswer(self._served, body))

    async def tokenize(self, request: Request) -> Response:
        return await self._convert(request, await self._parse(request, TokenizeBody))

    async def detokenize(self, request: Request) -> Response:
        return await self._convert(request, await self._parse(request, DetokenizeBody))

    async def _convert(self, request: Request, body: TokenizeBody | DetokenizeBody) -> Response:
        async with self._converting:
            response = await run_in_threadpool(body.answer, self._served, self._orders)
        request.scope[REPLY_SIZE] = self._orders.size_of_text(len(response.body))
        return response

    async def _reply(self, request: Request, plan: Callable[[Any], Work], answer: Answer) -> Reply:
        # A large schema takes long to check.
        work = await self._reader.run_check(answer.body.size, lambda: plan(answer.body))
        scope = self._tenants.cache_scope(request, answer.body)
        run = partial(self._queue.run, work, scope, answer.body.stream)
        return Reply(run, answer, self.metrics, self._encoding)

    async def _parse(self, request: Request, kind: type[B]) -> B:
        body = await self._reader.parse(request, kind)
        if body.model is not None:
            self._check_model(body.model)
        return body

    def _check_model(self, name: str) -> None:
        if name != self._served.name:
            message = f"model is {name!r}; this server has only {self._served.name!r}"
            raise ApiError(404, message, "model", "model_not_found")


def create_app(
    llm: LLM,
    name: str,
    api_key: str | Sequence[str] | None = None,
    limits: Limits | None = None,
    allowed_hosts: Sequence[str] = (),
) -> FastAPI:
    """An ASGI app that serves `llm` as the model `name`. With an `api_key`, or several, only /health is open.

    With no key, or with `allowed_hosts`, it answers only to those hosts, IP addresses and local names.
    """
    limits = limits or Limits()
    routes = _Routes(llm, name, Tenants(api_key), limits)
    llm.prepare_grammars()
    app = FastAPI(openapi_url=None)
    # These are Starlette's plain routes. FastAPI's own would spend a tenth of a millisecond on no arguments.
    for method, path, endpoint in (
        ("POST", "/v1/chat/completions", routes.chat),
        ("POST", "/v1/completions", routes.complete),
        ("POST", "/v1/responses", routes.respond),
        ("POST", "/tokenize", routes.tokenize),
        ("POST", "/detokenize", routes.detokenize),
        ("GET", "/v1/models", routes.models),
        ("GET", "/v1/models/{name:path}", routes.model),
        ("GET", "/metrics", routes.report),
        ("GET", HEALTH, routes.health),
    ):
        app.add_route(path, routes.endpoint(path, endpoint), [method])
    # Each middleware wraps those that were added before it.
    if api_key is None or allowed_hosts:
        app.add_middleware(HostCheck, host_patterns(allowed_hosts))
    app.state.clients = Clients(limits)
    app.add_middleware(app.state.clients.watch)
    app.add_middleware(routes.metrics.count_responses)
    handle_errors(app)
    return app
