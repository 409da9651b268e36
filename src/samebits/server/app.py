"""The routes."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from samebits import LLM
from samebits.server.answers import Answer, ChatAnswer, CompletionAnswer, Json, Served
from samebits.server.bodies import ChatBody, CompletionBody
from samebits.server.clients import Clients
from samebits.server.errors import ApiError, handle_errors
from samebits.server.hosts import HostCheck, host_patterns
from samebits.server.limits import Limits
from samebits.server.logprobs import Speller
from samebits.server.metrics import Metrics
from samebits.server.orders import Order, Orders
from samebits.server.reading import B, BodyReader
from samebits.server.reply import Reply
from samebits.server.samples import Queue
from samebits.server.tenants import Tenants


class _Routes:
    def __init__(self, llm: LLM, name: str, tenants: Tenants, limits: Limits) -> None:
        self._llm, self._served, self._tenants = llm, Served(name, llm, Speller(llm)), tenants
        self._reader, self._orders = BodyReader(limits), Orders(llm, limits)
        self._queue, self.metrics = Queue(llm, limits.max_queue), Metrics(llm)
        self._encoding = asyncio.Lock()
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

    async def authorize(self, request: Request) -> None:
        self._tenants.authenticate(request)

    async def health(self) -> Json:
        return {"status": "ok"}

    def report(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> Json:
        return {"object": "list", "data": [self._card()]}

    async def model(self, name: str) -> Json:
        self._check_model(name)
        return self._card()

    async def complete(self, request: Request) -> Response:
        body = await self._parse(request, CompletionBody)
        prepare = partial(self._orders.for_completion, body, body.params(self._llm.sampling_defaults))
        return self._reply(request, len(body.prompt), prepare, CompletionAnswer(self._served, body))

    async def chat(self, request: Request) -> Response:
        body = await self._parse(request, ChatBody)
        params = body.params(self._llm.sampling_defaults, self._llm.context)
        prepare = partial(self._orders.for_chat, body, params)
        return self._reply(request, 1, prepare, ChatAnswer(self._served, body))

    def _reply(self, request: Request, prompts: int, prepare: Callable[[], Order], answer: Answer) -> Reply:
        body = answer.body
        run = self._queue.run(prompts, body.n, prepare, self._tenants.cache_scope(request, body), body.stream)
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
    keyed = APIRouter(dependencies=[Depends(routes.authorize)])
    keyed.get("/metrics")(routes.report)
    keyed.get("/v1/models")(routes.models)
    keyed.get("/v1/models/{name:path}")(routes.model)
    keyed.post("/v1/completions")(routes.complete)
    keyed.post("/v1/chat/completions")(routes.chat)

    app = FastAPI(openapi_url=None)
    app.get("/health")(routes.health)
    app.include_router(keyed)
    # Each middleware wraps those that were added before it.
    if api_key is None or allowed_hosts:
        app.add_middleware(HostCheck, host_patterns(allowed_hosts))
    app.state.clients = Clients(limits)
    app.add_middleware(app.state.clients.watch)
    app.add_middleware(routes.metrics.count_responses)
    handle_errors(app)
    return app
