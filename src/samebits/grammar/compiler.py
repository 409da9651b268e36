"""From a request's settings and tools to its grammar."""

import threading
from collections.abc import Collection, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from samebits.grammar.answers import answer_grammar
from samebits.grammar.matcher import Grammar
from samebits.grammar.threads import THREADS
from samebits.sampling_params import SamplingParams
from samebits.text import ChatPrompt, Vocabulary
from samebits.text.answer_format import AnswerFormat
from samebits.text.detokenizer import drops_first_space


def grammar_field(prompt: Sequence[int], params: SamplingParams) -> str | None:
    """The setting for which a request needs a grammar, if it does."""
    if params.structured:
        return "json_schema" if params.regex is None else "regex"
    tools = prompt.answer.tools if isinstance(prompt, ChatPrompt) else None
    return "tools" if tools and tools.need_grammar else None


class GrammarCompiler:
    """For one model, whose logits have `size` columns. Any thread may call it, and only that one waits."""

    def __init__(self, vocabulary: Vocabulary, size: int, stop_tokens: Collection[int]) -> None:
        self._vocabulary, self._size = vocabulary, size
        self._stop_tokens = frozenset(token for token in stop_tokens if 0 <= token < size)
        self._preparing = threading.Lock()
        self._tokenizer: Any = None

    def prepare(self) -> None:
        """Index the vocabulary, which is done once and holds the GIL for part of a second."""
        # A user of the ops alone does not need this.
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._preparing:
            if self._tokenizer is None and self._stop_tokens:
                # Our own bytes for each token keep the grammar in step with the text that is shown.
                marked = {
                    *self._vocabulary.special,
                    *self._vocabulary.markers.ids.values(),
                    *self._stop_tokens,
                }
                described = SimpleNamespace(
                    tokens=self._vocabulary.all_bytes(self._size),
                    special_token_ids=sorted(token for token in marked if token < self._size),
                    eos_token_id=min(self._stop_tokens),
                    bos_token_id=None,
                )
                self._tokenizer = LLTokenizer(
                    TokenizerWrapper(described), eos_token=sorted(self._stop_tokens)
                )

    def compile(self, prompt: Sequence[int], params: SamplingParams) -> Grammar | None:
        """None if any answer will do. An error begins with the name of the setting at fault."""
        if (field := grammar_field(prompt, params)) is None:
            return None
        for name in ("min_tokens", "ignore_eos"):
            if getattr(params, name):
                raise ValueError(f"{name} cannot go with {field}, whose grammar decides where an answer ends")
        if not self._stop_tokens:
            raise ValueError(f"{field} needs an end-of-text token, and this checkpoint names none")
        self.prepare()
        answer = prompt.answer if isinstance(prompt, ChatPrompt) else None
        source = partial(
            answer_grammar,
            self._vocabulary.markers,
            params,
            answer,
            drops_first_space(self._vocabulary, prompt),
        )
        first = None
        try:
            first = source(follow_loose_schemas=True)
            return self._compile(first, field, answer)
        except ValueError:
            # A tool that is not strict asks for no check, so its schema is never a reason to refuse.
            if (second := source(follow_loose_schemas=False)) == first:
                raise
        return self._compile(second, field, answer)

    def _compile(self, source: str, field: str, answer: AnswerFormat | None) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        build = partial(LLMatcher, self._tokenizer, source, log_level=0, limits=limits)
        try:
            return THREADS.run_alone(partial(Grammar, build, self._size, self._stop_tokens))
        except ValueError as error:
            also = " or tools" if field != "tools" and answer and answer.tools else ""
            raise ValueError(f"{field}{also} cannot be made into a grammar: {error}") from None
