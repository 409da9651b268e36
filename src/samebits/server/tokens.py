"""`/tokenize` and `/detokenize`, whose bodies are vLLM's. Their answers are made off the event loop."""

from typing import ClassVar, Self

from fastapi import Response
from pydantic import Field, model_validator

from samebits.server.answers import Json, Served
from samebits.server.bodies import Neutral, Whole
from samebits.server.chats import MAX_MESSAGES, ChatBody, Message
from samebits.server.errors import ApiError, blaming
from samebits.server.json_text import dump_long
from samebits.server.orders import Orders
from samebits.text.prompts import NO_TOKENIZER


def _response(answer: Json) -> Response:
    return Response(b"".join(dump_long(answer)), media_type="application/json")


class TokenizeBody(ChatBody):
    """It takes a whole chat request, so that a client can count the very one that it will send."""

    NEUTRAL: ClassVar[Neutral] = {k: v for k, v in ChatBody.NEUTRAL.items() if k != "add_special_tokens"}

    prompt: str | None = None
    messages: list[Message] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _need_one_input(self) -> Self:
        if (self.prompt is None) != bool(self.messages):
            raise ValueError("it must have either prompt or messages")
        if self.messages and self.add_special_tokens:
            raise ValueError("add_special_tokens is for a prompt, since a chat's template writes them")
        return self

    def answer(self, served: Served, orders: Orders) -> Response:
        if self.prompt is None:
            ids = orders.chat_prompt(self)
        else:
            with blaming("prompt"):
                ids = orders.encoder.encode_text("prompt", self.prompt, self.add_special_tokens is not False)
        names = list(map(served.speller.name, ids)) if self.return_token_strs else None
        counts = {"count": len(ids), "max_model_len": served.llm.context}
        return _response({**counts, "tokens": ids, "token_strs": names})


class DetokenizeBody(Whole):
    tokens: list[int] = Field(fail_fast=True)

    def answer(self, served: Served, orders: Orders) -> Response:
        if served.llm.tokenizer is None:
            raise ApiError(400, f"tokens have no text, as {NO_TOKENIZER}", "tokens")
        with blaming("tokens"):
            ids = self.tokens and orders.encoder.encode("tokens", self.tokens)
        return _response({"prompt": served.speller.text(ids)})
