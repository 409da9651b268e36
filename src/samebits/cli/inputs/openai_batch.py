"""Turns a line of OpenAI's batch format into a plain record."""

from collections.abc import Collection
from typing import Any

# Each endpoint is listed with the field that holds its prompt.
ENDPOINTS = {"/v1/chat/completions": "messages", "/v1/completions": "prompt"}
# These cannot change an answer. The command's `--model` takes the place of the line's.
IGNORED = {
    "metadata",
    "model",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "stream",
    "stream_options",
    "user",
}
# With these values, a field that has no setting here asks for nothing.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
}


def is_request(record: dict[str, Any]) -> bool:
    return "body" in record and "prompt" not in record and "messages" not in record


def flatten(request: dict[str, Any], settings: Collection[str]) -> dict[str, Any]:
    """The body's prompt and settings, beside the line's other fields. Nothing in a body is extra data."""
    outer = dict(request)
    method, url, body = outer.pop("method", "POST"), outer.pop("url", None), outer.pop("body")
    if method != "POST":
        raise ValueError(f'method is {method!r}; it must be "POST"')
    if not isinstance(url, str) or url not in ENDPOINTS:
        raise ValueError(f"url is {url!r}; a line with a body must be for {' or '.join(ENDPOINTS)}")
    field = ENDPOINTS[url]
    if not isinstance(body, dict) or body.get(field) is None:
        raise ValueError(f'body must be an object with "{field}"')
    given = {
        name: value
        for name, value in body.items()
        if name not in IGNORED
        and value is not None
        and (name in settings or value not in NEUTRAL.get(name, ()))
    }
    if not given.get("tools"):
        idle = given.get("tool_choice") in ("none", "auto")
        given = {
            k: v for k, v in given.items() if k != "parallel_tool_calls" and not (idle and k == "tool_choice")
        }
    schema = _schema(given.pop("response_format", {"type": "text"}))
    if schema is not None and given.setdefault("json_schema", schema) is not schema:
        raise ValueError("body has both response_format and json_schema")
    if "max_completion_tokens" in given:
        given["max_tokens"] = given.pop("max_completion_tokens")
    # Every result has its tokens' log-probabilities, so only a count of alternatives asks for more.
    if not isinstance(count := given.pop("logprobs", False), bool):
        given["top_logprobs"] = count
    if unknown := sorted(given.keys() - {field, *settings}):
        raise ValueError(
            f"body.{unknown[0]} is not supported; the settings are {', '.join(sorted(settings))}"
        )
    if twice := sorted(given.keys() & outer.keys()):
        raise ValueError(f"{twice[0]!r} is both in the body and beside it")
    content = given[field]
    if isinstance(content, list):
        given[field] = list(map(_message, content)) if field == "messages" else _only_prompt(content)
    return outer | given


def _schema(response_format: Any) -> Any:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return schema
    raise ValueError(
        'body.response_format must be of type "text", "json_object", or "json_schema" with a schema'
    )


def _only_prompt(prompt: list[Any]) -> Any:
    if not prompt or isinstance(prompt[0], int):
        return prompt
    if len(prompt) > 1:
        raise ValueError(f"body.prompt lists {len(prompt)} prompts; give each a line of its own")
    return prompt[0]


def _message(message: Any) -> Any:
    """A message as chat templates take it. The engine refuses what is not a message."""
    if not isinstance(message, dict):
        return message
    if message.get("role") == "developer":
        message = message | {"role": "system"}
    if isinstance(parts := message.get("content"), list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            raise ValueError("body.messages has a part that is not text")
        message = message | {"content": "\n".join(part["text"] for part in parts)}
    return message
