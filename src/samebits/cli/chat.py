"""`samebits chat`."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from samebits import LLM, SamplingParams
from samebits.cli.generate import cause_of, show_drawn_seed
from samebits.cli.inputs.entry import located
from samebits.cli.options import EngineOptions, SamplingOptions


def chat(
    engine: EngineOptions,
    sampling: SamplingOptions,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    think: Annotated[
        bool | None,
        typer.Option(help="Whether a model that can reason does so. By default as its template says."),
    ] = None,
) -> None:
    """Talk to a model, a line a turn. /clear starts afresh, Ctrl-C cuts an answer short, and Ctrl-D ends."""
    # A bad option is refused before the model loads.
    sampling.params()
    opening = [] if system is None else [{"role": "system", "content": system}]
    with engine.load(1) as llm:
        # A model that cannot chat is refused before anything is typed.
        with located(engine.model):
            llm.chat_prompt([*opening, {"role": "user", "content": "Hello"}])
        switches = {} if think is None else {"enable_thinking": think, "thinking": think}
        _converse(llm, opening, sampling.params(**llm.sampling_defaults), switches)


def _converse(
    llm: LLM, opening: list[dict[str, str]], params: SamplingParams, switches: dict[str, bool]
) -> None:
    messages = opening
    for line in _lines():
        if line == "/clear":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            text = _answer(llm, llm.chat_prompt(asked, **switches), params)
            messages = [*asked, {"role": "assistant", "content": text}]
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


def _answer(llm: LLM, prompt: list[int], params: SamplingParams) -> str:
    """Reasoning goes to standard error, so that standard output has only answers."""
    text, done, reasoned = "", None, False
    stream = llm.stream(prompt, params)
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(stream):
        for update in stream:
            reasoned |= bool(update.reasoning)
            gap = "\n\n" if reasoned and not text and (update.text or update.completion) else ""
            print(update.reasoning, end=gap, file=sys.stderr, flush=True)
            print(update.text, end="", flush=True)
            text, done = text + update.text, update.completion
    print(flush=True)
    if done is not None:
        if done.finish_reason == "error":
            raise ValueError(cause_of(done))
        if done.finish_reason == "length":
            print("cut short by --max-tokens or the end of the context", file=sys.stderr)
        show_drawn_seed(params, done)
    return text
