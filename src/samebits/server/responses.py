"""The JSON of the Responses API. A whole answer is built by the same steps as a stream's events."""

import time
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

from samebits import Completion, ToolCall, Update
from samebits.server.answers import Answer, Json, Served, usage_of
from samebits.server.errors import ApiError
from samebits.server.response_bodies import ResponsesBody


class _Kind(NamedTuple):
    """An item of output that holds text."""

    prefix: str  # of its id
    part: str  # the type of its one part, which also names its events
    fields: Json


_REASONING = _Kind("rs", "reasoning_text", {"type": "reasoning", "summary": []})
_MESSAGE = _Kind("msg", "output_text", {"type": "message", "role": "assistant"})


class ResponsesAnswer(Answer):
    """The items are the reasoning, the message and then the calls, which a stream sends at its end."""

    NAMED_EVENTS = True
    body: ResponsesBody

    def __init__(self, served: Served, body: ResponsesBody) -> None:
        super().__init__(served, body)
        self._id, self._created = uuid.uuid4().hex, int(time.time())
        self._output: list[Json] = []
        self._events: list[Json] = []
        self._sent = 0
        self._open: _Kind | None = None
        self._pieces: list[str] = []

    def whole(self, completions: Sequence[Completion]) -> Json:
        (done,) = completions
        self._add(done)
        return self._finish(done)

    def opening(self, prompt_tokens: int) -> list[Json]:
        for name in ("created", "in_progress"):
            self._emit(name, response=self._response("in_progress"))
        return self._take()

    def events(self, index: int, update: Update) -> list[Json]:
        self._add(update)
        return self._take()

    def closing(self, completions: Sequence[Completion]) -> list[Json]:
        response = self._finish(completions[0])
        self._emit(response["status"], response=response)
        return self._take()

    def failure(self, error: ApiError) -> list[Json]:
        """OpenAI's client raises an event that has an "error", and others wait for the response to end."""
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failed = self._response("failed") | {"error": {"code": code, "message": str(error)}}
        self._emit("failed", response=failed, **error.body())
        return self._take()

    def _add(self, part: Update | Completion) -> None:
        for kind, text in ((_REASONING, part.reasoning), (_MESSAGE, part.text)):
            if text:
                self._begin(kind)
                self._pieces.append(text)
                self._emit(f"{kind.part}.delta", **self._part_place(kind), delta=text, **self._logprobs(kind))

    def _finish(self, done: Completion) -> Json:
        cut = done.finish_reason == "length"
        status = "incomplete" if cut else "completed"
        if not (done.text or done.tool_calls or (cut and done.reasoning)):
            self._begin(_MESSAGE)
        self._end(status, done)
        for call in done.tool_calls:
            self._call(call)
        usage = usage_of([done])
        return self._response(status) | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "seed": done.seed,
            "usage": {
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": usage["completion_tokens_details"],
                "total_tokens": usage["total_tokens"],
            },
        }

    def _begin(self, kind: _Kind) -> None:
        if self._open is kind:
            return
        self._end("completed")
        self._open = kind
        self._emit(
            "output_item.added", output_index=len(self._output), item=self._item(kind, "in_progress", [])
        )
        self._emit("content_part.added", **self._part_place(kind), part=self._part(kind, ""))

    def _end(self, status: str, done: Completion | None = None) -> None:
        if (kind := self._open) is None:
            return
        text, self._pieces, self._open = "".join(self._pieces), [], None
        part = self._part(kind, text)
        self._emit(f"{kind.part}.done", **self._part_place(kind), text=text, **self._logprobs(kind))
        self._emit("content_part.done", **self._part_place(kind), part=part)
        self._done(self._item(kind, status, [part]))
        if kind is _MESSAGE and done and self.body.wants_logprobs:
            # They are long, so only the last event has them.
            scored = part | {"logprobs": self.served.speller.for_chat(done)}
            self._output[-1] = self._output[-1] | {"content": [scored]}

    def _call(self, call: ToolCall) -> None:
        function, index = call.as_dict()["function"], len(self._output)
        item = {"id": self._item_id("fc"), "type": "function_call", "call_id": call.id, **function}
        place = {"item_id": item["id"], "output_index": index}
        begun = item | {"arguments": "", "status": "in_progress"}
        self._emit("output_item.added", output_index=index, item=begun)
        self._emit("function_call_arguments.delta", **place, delta=function["arguments"])
        self._emit("function_call_arguments.done", **place, **function)
        self._done(item | {"status": "completed"})

    def _done(self, item: Json) -> None:
        self._emit("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _item_id(self, prefix: str) -> str:
        return f"{prefix}_{self._id}{len(self._output)}"

    def _item(self, kind: _Kind, status: str, content: list[Json]) -> Json:
        return {"id": self._item_id(kind.prefix), **kind.fields, "status": status, "content": content}

    def _part(self, kind: _Kind, text: str) -> Json:
        annotations: Json = {"annotations": []} if kind is _MESSAGE else {}
        return {"type": kind.part, "text": text, **annotations, **self._logprobs(kind)}

    def _logprobs(self, kind: _Kind) -> Json:
        return {"logprobs": []} if kind is _MESSAGE else {}

    def _part_place(self, kind: _Kind) -> Json:
        return {"item_id": self._item_id(kind.prefix), "output_index": len(self._output), "content_index": 0}

    def _emit(self, event: str, **fields: Any) -> None:
        self._events.append({"type": f"response.{event}", "sequence_number": self._sent, **fields})
        self._sent += 1

    def _take(self) -> list[Json]:
        events, self._events = self._events, []
        return events

    def _response(self, status: str) -> Json:
        body, llm = self.body, self.served.llm
        settings = {"temperature": 1.0, "top_p": 1.0} | llm.sampling_defaults
        settings |= {name: getattr(body, name) for name in settings.keys() & body.model_fields_set}
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self.served.name,
            "system_fingerprint": llm.fingerprint,
            "revision": llm.revision,
            "status": status,
            "output": list(self._output),
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "temperature": settings["temperature"],
            "top_p": settings["top_p"],
            "tools": [{"type": "function", **tool.as_tool()["function"]} for tool in body.tools],
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "text": {"format": body.text.given_format},
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "previous_response_id": None,
            "store": False,
            "metadata": {},
        }
