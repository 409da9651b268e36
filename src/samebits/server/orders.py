"""What a request asks of the engine: its prompts as token ids, and settings that keep its reply in bounds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from jinja2 import TemplateError

from samebits import LLM, SamplingParams
from samebits.server.bodies import Body, CompletionBody
from samebits.server.chats import ConversationBody
from samebits.server.errors import ApiError, blaming
from samebits.server.limits import Limits
from samebits.text import PromptEncoder

# One token can stand for a long run of spaces, so an echo counts at least a token for this many characters.
ECHO_CHARACTERS = 8
# A request within these is tokenized in less time than it takes to hand it to a thread and back.
QUICK_BYTES, QUICK_SAMPLES = 2 << 10, 4


class Order(NamedTuple):
    prompts: Mapping[str, Sequence[int]]  # keyed by the field that each came from
    params: SamplingParams
    size: float  # the most that the reply can hold, as a fraction of the largest allowed
    renamed: Mapping[str, str] | None = None  # the body's names for settings of `params`


class Work(NamedTuple):
    """What is known of a request before `prepare` tokenizes it."""

    prepare: Callable[[], Order]
    prompts: int
    n: int
    has_grammar: bool
    is_quick: bool


def _work(prepare: Callable[[], Order], body: Body, prompts: int, has_grammar: bool) -> Work:
    small = body.size <= QUICK_BYTES and prompts * body.n <= QUICK_SAMPLES
    return Work(prepare, prompts, body.n, has_grammar, small and not has_grammar)


class Orders:
    def __init__(self, llm: LLM, limits: Limits) -> None:
        self._llm, self._limits = llm, limits
        self.encoder = PromptEncoder(llm.tokenizer, llm.spec.vocabulary, llm.context)

    def for_completion(self, body: CompletionBody) -> Work:
        params = body.params(self._llm.sampling_defaults)
        return _work(partial(self._completion, body, params), body, len(body.prompt), params.structured)

    def for_chat(self, body: ConversationBody) -> Work:
        params = body.params(self._llm.sampling_defaults, self._llm.context)
        return _work(partial(self._chat, body, params), body, 1, params.structured or body.constrains_calls)

    def chat_prompt(self, body: ConversationBody) -> list[int]:
        with blaming(body.FIELD, "tools", "tool_choice"):
            try:
                return self._llm.chat_prompt(body.conversation(), **body.template_options())
            except TemplateError as error:
                raise ValueError(f"the chat template refuses them: {error}") from error

    def size_of_text(self, characters: int) -> float:
        """As `Order.size`, for a reply that has been written."""
        return min(characters / ECHO_CHARACTERS / self._limits.max_reply_tokens, 1)

    def _completion(self, body: CompletionBody, params: SamplingParams) -> Order:
        prompts: dict[str, list[int]] = {}
        tokens = logprobs = 0
        for place, prompt in enumerate(body.prompt):
            field = f"prompt[{place}]" if len(body.prompt) > 1 else "prompt"
            with blaming(field):
                ids = prompts[field] = self.encoder.encode(field, prompt, room=min(params.max_tokens, 1))
            new = min(params.max_tokens, self._llm.context - len(ids))
            echoed = self._characters(prompt) // ECHO_CHARACTERS if body.echo else 0
            tokens += params.n * (max(len(ids), echoed) + new)
            if body.logprobs is not None:
                logprobs += params.n * (len(ids) * body.echo + new) * (1 + body.logprobs)
            self._size(tokens, logprobs, "logprobs")
        return Order(prompts, params, self._size(tokens, logprobs, "logprobs"), body.renamed)

    def _chat(self, body: ConversationBody, params: SamplingParams) -> Order:
        prompt = self.chat_prompt(body)
        if not 0 < len(prompt) < self._llm.context:
            # The engine has the words for this refusal.
            return Order({body.FIELD: prompt}, params, 0)
        new = min(params.max_tokens, self._llm.context - len(prompt))
        each = params.n * (1 + body.top_logprobs) * body.wants_logprobs
        if body.token_limit is None:
            # The client named no length, so it gets the longest that a reply may have.
            new = min(new, self._limits.max_reply_tokens // params.n - len(prompt))
            new = max(min(new, self._limits.max_reply_logprobs // each) if each else new, 1)
        size = self._size(params.n * (len(prompt) + new), each * new, "top_logprobs")
        params = replace(params, max_tokens=new, min_tokens=min(params.min_tokens, new))
        return Order({body.FIELD: prompt}, params, size, body.renamed)

    def _characters(self, prompt: str | list[int]) -> int:
        if isinstance(prompt, str):
            return len(prompt)
        return len(self._llm.tokenizer.decode(prompt)) if self._llm.tokenizer is not None else 0

    def _size(self, tokens: int, logprobs: int, logprobs_field: str) -> float:
        counts = (
            ("max_tokens", tokens, self._limits.max_reply_tokens, "tokens of prompt and answer"),
            (logprobs_field, logprobs, self._limits.max_reply_logprobs, "log-probabilities"),
        )
        for field, count, most, what in counts:
            if count > most:
                message = (
                    f"{field}: the samples could hold {count} {what} or more, and a reply may have {most}; "
                    f"lower {field} or n, or split the request"
                )
                raise ApiError(400, message, field, "reply_too_large")
        return max(count / most for _, count, most, _ in counts)
