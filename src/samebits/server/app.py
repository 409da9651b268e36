"""The routes."""

import time
from typing import TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from jinja2 import TemplateError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool

from samebits import LLM
from samebits.server.answers import ChatAnswer, CompletionAnswer, Json, Served
from samebits.server.bodies import Body, ChatBody, CompletionBody
from samebits.server.errors import ApiError, blaming, handle_errors
from samebits.server.guards import check_key, read_body
from samebits.server.limits import Limits
from samebits.server.logprobs import Speller
from samebits.server.metrics import Metrics
from samebits.server.reply import Reply
from samebits.server.samples import Queue

B = TypeVar("B", bound=Body)


class _Routes:
    def __init__(self, llm: LLM, name: str, api_key: str | None, limits: Limits) -> None:
        self._served = Served(name, llm, Speller(llm))
        self._api_key, self._max_body_bytes = api_key, limits.max_body_bytes
        self._queue, self.metrics = Queue(llm, limits.max_queue), Metrics(llm)
        self._card = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "samebits",
            "max_model_len": llm.context,
        }

    async def authorize(self, request: Request) -> None:
        check_key(request, self._api_key)

    async def health(self) -> Json:
        return {"status": "ok"}

    def report(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> Json:
        return {"object": "list", "data": [self._card]}

    async def model(self, name: str) -> Json:
        self._check_model(name)
        return self._card

    async def complete(self, request: Request) -> Response:
        body = await self._parse(request, CompletionBody)
        several = len(body.prompt) > 1
        prompts = {f"prompt[{i}]" if several else "prompt": prompt for i, prompt in enumerate(body.prompt)}
        run = self._queue.run(prompts, body.params(), body.stream)
        return Reply(run, CompletionAnswer(self._served, body), self.metrics)

    async def chat(self, request: Request) -> Response:
        body = await self._parse(request, ChatBody)
        params = body.params(self._served.llm.context)
        run = self._queue.run(
            {"messages": await run_in_threadpool(self._chat_prompt, body)}, params, body.stream
        )
        return Reply(run, ChatAnswer(self._served, body), self.metrics)

    def _chat_prompt(self, body: ChatBody) -> list[int]:
        messages = [message.for_template() for message in body.messages]
        options = body.chat_template_kwargs.model_dump(exclude_none=True)
        with blaming("messages"):
            try:
                return self._served.llm.chat_prompt(messages, **options)
            except TemplateError as error:
                raise ValueError(f"the chat template refuses them: {error}") from error

    async def _parse(self, request: Request, kind: type[B]) -> B:
        body = await run_in_threadpool(kind.parse, await read_body(request, self._max_body_bytes))
        if body.model is not None:
            self._check_model(body.model)
        return body

    def _check_model(self, name: str) -> None:
        if name != self._served.name:
            message = f"model is {name!r}; this server has only {self._served.name!r}"
            raise ApiError(404, message, "model", "model_not_found")


def create_app(llm: LLM, name: str, api_key: str | None = None, limits: Limits | None = None) -> FastAPI:
    """An ASGI app that serves `llm` as the model `name`. With an `api_key`, only /health is open."""
    routes = _Routes(llm, name, api_key, limits or Limits())
    keyed = APIRouter(dependencies=[Depends(routes.authorize)])
    keyed.get("/metrics")(routes.report)
    keyed.get("/v1/models")(routes.models)
    keyed.get("/v1/models/{name:path}")(routes.model)
    keyed.post("/v1/completions")(routes.complete)
    keyed.post("/v1/chat/completions")(routes.chat)

    app = FastAPI(openapi_url=None)
    app.get("/health")(routes.health)
    app.include_router(keyed)
    app.add_middleware(routes.metrics.count_responses)
    handle_errors(app)
    return app
