"""Strings, conversations and lists of ids, checked and turned into the token ids that the engine takes."""

import functools
import operator
from collections.abc import Collection, Mapping, Sequence, Sized
from itertools import takewhile
from numbers import Integral
from typing import Any

from samebits.text.answer_format import ChatPrompt
from samebits.text.chat import ChatTemplate
from samebits.text.escaping import Escaper

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]

NO_TOKENIZER = "this checkpoint has no tokenizer (it needs a tokenizer.json, tokenizer.model or vocab.json)"

MAX_MESSAGES = 10_000
# A text may have this many characters for each token of the context, and always `_MIN_TEXT_LIMIT`.
_CHARACTERS_PER_TOKEN, _MIN_TEXT_LIMIT = 16, 1 << 20
# A conversation may be this many times as large, because templates leave out earlier turns' reasoning.
_CONVERSATION_FACTOR = 4
# A long text's tokens are first counted in slices of this many characters.
_SLICE = 1 << 15


def prompt_list(name: str, prompts: Any) -> Sequence[Any]:
    """One prompt or several, as several."""
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if not isinstance(prompts, Sequence):
        raise TypeError(f"{name} is a {type(prompts).__name__}; it must be a list")
    single = isinstance(prompts, str) or (prompts and isinstance(prompts[0], Integral))
    return [prompts] if single else prompts


def conversation_list(conversations: Any) -> Sequence[Any]:
    """One message, one conversation or several, as several conversations."""
    if isinstance(conversations, Mapping):
        return [[conversations]]
    if isinstance(conversations, str) or not isinstance(conversations, Sequence):
        raise TypeError(
            f"conversations is a {type(conversations).__name__}; it must be a list of messages, "
            'such as [{"role": "user", "content": "Hello"}]'
        )
    return [conversations] if conversations and isinstance(conversations[0], Mapping) else conversations


def _is_message(message: Any) -> bool:
    """A message with tool calls may have no content."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str) or message.get("tool_calls") is not None


def _with_text_content(name: str, message: Any) -> Any:
    """Content may be a list of parts, as in OpenAI's API. They are joined by newlines."""
    if not isinstance(message, Mapping) or not isinstance(parts := message.get("content"), list):
        return message
    for part in parts:
        if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            raise ValueError(f"{name} has a part of type {kind}; only text is implemented")
    return {**message, "content": "\n".join(part["text"] for part in parts)}


class PromptEncoder:
    """A tokenizer, or None, with a model's limits. Errors begin with the `name` that a method is given."""

    def __init__(
        self,
        tokenizer: Any,
        vocabulary_size: int,
        context: int,
        stop_tokens: Collection[int] = (),
        date: str | None = None,
    ) -> None:
        self._tokenizer, self._vocabulary_size, self._context = tokenizer, vocabulary_size, context
        self._date = date
        self._text_limit = max(_CHARACTERS_PER_TOKEN * context, _MIN_TEXT_LIMIT)
        self._template = functools.lru_cache(maxsize=8)(
            functools.partial(ChatTemplate, tokenizer, stop_tokens=stop_tokens)
        )

    def encode(self, name: str, prompt: Any, room: int = 0) -> list[int]:
        """A new list of the ids of a string or a list of ids, which must leave `room` in the context."""
        if isinstance(prompt, str):
            prompt = self.encode_text(name, prompt)
        if isinstance(prompt, bytes | bytearray):
            raise TypeError(f"{name} is bytes; decode it to a string, or pass a list of token ids")
        if isinstance(prompt, list | tuple | range):
            self._check_length(name, prompt, room)
        try:
            ids = list(map(operator.index, prompt))
        except TypeError:
            raise TypeError(f"{name} must be a string or a list of integer token ids") from None
        self._check_length(name, ids, room)
        for token in (min(ids), max(ids)):
            if not 0 <= token < self._vocabulary_size:
                most = self._vocabulary_size - 1
                raise ValueError(f"{name} holds token id {token}; it must be from 0 to {most}")
        return ChatPrompt(ids, prompt.answer) if isinstance(prompt, ChatPrompt) else ids

    def encode_text(self, name: str, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of a string, which may be somewhat too long for the context."""
        ids = self._tokenize(name, text)
        opening = self._opening_tokens if add_special_tokens else []
        return ids if ids[:1] == opening[:1] else opening + ids

    def encode_chat(self, name: str, messages: Any, keywords: Mapping[str, Any]) -> ChatPrompt:
        """The ids of a conversation, in which only the template can write a control token."""
        if self._tokenizer is None:
            raise ValueError(f"there is no chat template, as {NO_TOKENIZER}")
        if not (self._tokenizer.chat_template or keywords.get("chat_template")):
            raise ValueError("this checkpoint has no chat template; use generate")
        if isinstance(messages, Sequence) and not isinstance(messages, str) and len(messages) > MAX_MESSAGES:
            raise ValueError(f"{name} has {len(messages)} messages; it must have at most {MAX_MESSAGES}")
        if isinstance(messages, list | tuple):
            messages = [_with_text_content(name, message) for message in messages]
        if not isinstance(messages, Sequence) or not messages or not all(map(_is_message, messages)):
            raise ValueError(f'{name} must list messages with a "role" and a text "content"')
        # A checkpoint may have a second template for chats with tools.
        tools = None if keywords.get("tool_choice") == "none" else keywords.get("tools") or None
        source = self._tokenizer.get_chat_template(keywords.get("chat_template"), tools)
        template = self._template(source)
        escaper = Escaper(name, _CONVERSATION_FACTOR * self._text_limit)
        try:
            parts, answer = template.render(messages, keywords, self._date, escaper)
        except RecursionError:
            raise ValueError(f"{name} is nested too deeply") from None
        ids = self._tokenize(name, "".join(parts))
        if not template.control.agree(parts, ids):
            ids = template.control.encode(parts)
        return ChatPrompt(ids, answer)

    def _check_length(self, name: str, ids: Sized, room: int) -> None:
        limit = self._context - room
        if not 0 < len(ids) <= limit:
            raise ValueError(
                f"{name} has {len(ids)} tokens; it must have from 1 to {limit} (context {self._context})"
            )

    @functools.cached_property
    def _opening_tokens(self) -> list[int]:
        """What the tokenizer puts before a text, such as BOS. What it puts after one would end the prompt."""
        probe = self._tokenizer("a", return_special_tokens_mask=True)
        return probe["input_ids"][: len(list(takewhile(bool, probe["special_tokens_mask"])))]

    def _tokenize(self, name: str, text: str) -> list[int]:
        if self._tokenizer is None:
            raise ValueError(f"{name} is a string, but {NO_TOKENIZER}; pass token ids")
        too_long = f"{name} has {len(text)} characters, far past the context of {self._context} tokens"
        if len(text) > self._text_limit:
            raise ValueError(too_long)
        try:
            text.encode()
        except UnicodeEncodeError as error:  # The tokenizer would not say that it is a lone surrogate.
            raise ValueError(f"{name} is not valid text: {error}") from None
        # transformers encodes even one text as a batch, for which the tokenizers library releases the GIL.
        encode = functools.partial(self._tokenizer.encode, add_special_tokens=False, verbose=False)
        if len(text) > max(_SLICE, self._context):
            # Tokenizing takes hundreds of bytes for each character, so a text is not taken whole until it is
            # likely to fit. Cutting it adds a few tokens, which the margin allows for.
            count = 0
            for start in range(0, len(text), _SLICE):
                count += len(encode(text[start : start + _SLICE]))
                if count > 2 * self._context:
                    raise ValueError(too_long)
        return encode(text)
