"""Strings, conversations and lists of ids, checked and turned into the token ids that the engine takes."""

import operator
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]


def _is_message(message: Any) -> bool:
    """A call of tools may have no content."""
    if not isinstance(message, Mapping) or "role" not in message:
        return False
    return isinstance(message.get("content"), str) or "tool_calls" in message


def listed(name: str, prompts: Any) -> Sequence[Any]:
    """One prompt or several, as several."""
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if not isinstance(prompts, Sequence):
        raise TypeError(f"{name} is a {type(prompts).__name__}; it must be a list")
    return (
        [prompts] if isinstance(prompts, str) or (prompts and isinstance(prompts[0], Integral)) else prompts
    )


class Codec(NamedTuple):
    """A tokenizer, or None, with a model's limits. Errors begin with the `name` that a method is given."""

    tokenizer: Any
    vocabulary: int
    context: int

    def token_ids(self, name: str, prompt: Any, room: int) -> list[int]:
        """The prompt must leave `room` in the context."""
        if isinstance(prompt, str):
            prompt = self._encode(name, prompt, True)
        if isinstance(prompt, bytes | bytearray):
            raise TypeError(f"{name} is bytes; decode it to a string, or pass a list of token ids")
        try:
            ids = list(map(operator.index, prompt))
        except TypeError:
            raise TypeError(f"{name} must be a string or a list of integer token ids") from None
        limit = self.context - room
        if not 0 < len(ids) <= limit:
            raise ValueError(
                f"{name} has {len(ids)} tokens; it must have from 1 to {limit} (context {self.context})"
            )
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.vocabulary:
                raise ValueError(f"{name} holds token id {token}; it must be from 0 to {self.vocabulary - 1}")
        return ids

    def chat_ids(self, name: str, messages: Any, template: Mapping[str, Any]) -> list[int]:
        if getattr(self.tokenizer, "chat_template", None) is None:
            raise ValueError("this checkpoint has no chat template; use generate")
        if not isinstance(messages, Sequence) or not messages or not all(map(_is_message, messages)):
            raise ValueError(f'{name} must list messages with a "role" and a text "content"')
        options = {"add_generation_prompt": True, **template, "tokenize": False}
        return self._encode(name, self.tokenizer.apply_chat_template(messages, **options), False)

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _encode(self, name: str, text: str, special: bool) -> list[int]:
        if self.tokenizer is None:
            raise ValueError(f"{name} is a string, but this checkpoint has no tokenizer; pass token ids")
        try:
            text.encode()
        except UnicodeEncodeError as error:  # a lone surrogate, which the tokenizer would not name
            raise ValueError(f"{name} is not valid text: {error}") from None
        options = {"add_special_tokens": special, "verbose": False}
        # Tokenizing is slow, so a huge text is judged by its start.
        start = text[: 16 * self.context]
        if len(start) < len(text) and len(self.tokenizer.encode(start, **options)) > 2 * self.context:
            raise ValueError(
                f"{name} has {len(text)} characters, far past the context of {self.context} tokens"
            )
        return self.tokenizer.encode(text, **options)
