"""`samebits chat`."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from samebits import LLM, SamplingParams
from samebits.cli.generate import show_drawn_seed
from samebits.cli.inputs.entry import located
from samebits.cli.options import EngineOptions, SamplingOptions
from samebits.engine.request import NOT_FINITE


def chat(
    engine: EngineOptions,
    sampling: SamplingOptions,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
) -> None:
    """Talk to a model, a line a turn. /clear starts afresh, Ctrl-C cuts an answer short, and Ctrl-D ends."""
    # A bad option is refused before the model loads.
    sampling.params()
    opening = [] if system is None else [{"role": "system", "content": system}]
    with engine.load(1) as llm:
        # A model that cannot chat is refused before anything is typed.
        with located(engine.model):
            llm.chat_prompt([*opening, {"role": "user", "content": "Hello"}])
        _converse(llm, opening, sampling.params(**llm.sampling_defaults))


def _converse(llm: LLM, opening: list[dict[str, str]], params: SamplingParams) -> None:
    messages = opening
    for line in _lines():
        if line == "/clear":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            messages = [*asked, {"role": "assistant", "content": _answer(llm, asked, params)}]
        except ValueError as error:
            if not sys.stdin.isatty():
                raise
            print(f"{error}. That turn is dropped; /clear starts afresh.", file=sys.stderr)


def _lines() -> Iterator[str]:
    typed = sys.stdin.isatty()
    if typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives `input` its editing keys and history)
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if typed else "").strip():
                yield line


def _answer(llm: LLM, messages: list[dict[str, str]], params: SamplingParams) -> str:
    text, done = "", None
    stream = llm.stream(llm.chat_prompt(messages), params)
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(stream):
        for update in stream:
            print(update.text, end="", flush=True)
            text, done = text + update.text, update.completion
    print(flush=True)
    if done is not None:
        if done.finish_reason == "error":
            raise ValueError(NOT_FINITE)
        if done.finish_reason == "length":
            print("cut short by --max-tokens or the end of the context", file=sys.stderr)
        show_drawn_seed(params, done)
    return text
