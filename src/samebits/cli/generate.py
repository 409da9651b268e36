"""`samebits generate`."""

import contextlib
import itertools
import json
import queue
import sys
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple, TextIO

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from samebits import LLM, Completion, Job, SamplingParams, Update
from samebits.cli.options import EngineOptions, SamplingOptions
from samebits.cli.prompts import Entry, read_entries
from samebits.prompts import Prompt

# Prompts handed to the engine at a time: enough to keep its batch full, however long the file.
WINDOW = 2048
NOT_FINITE = "the logits were not finite; float16 may have overflowed"


class Result(NamedTuple):
    place: int  # of its prompt, from 0
    done: Completion


def generate(
    engine: EngineOptions,
    sampling: SamplingOptions,
    prompts: Annotated[list[str] | None, typer.Argument(help="Prompts, which run as a batch.")] = None,
    source: Annotated[
        Path | None, typer.Option("--input", help="A file with a prompt a line, as text or (.jsonl) JSON.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="Write each result to this new file, as a JSON line, as it finishes.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")] = False,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text itself, with no chat template.")
    ] = False,
) -> None:
    """Answer prompts. Each is a user's message if the model has a chat template."""
    params = sampling.params()
    if bool(prompts) == bool(source):
        raise ValueError("give either prompts or --input")
    given = [Entry(f"prompt {i}", {"prompt": text}, params) for i, text in enumerate(prompts or [], 1)]
    entries = read_entries(source, params) if source else given
    if output:
        _check_output(output, source, overwrite)
    total = sum(entry.params.n for entry in entries)
    llm = engine.load(total)
    checked = [entry.checked_prompt(llm, raw) for entry in entries]

    with contextlib.closing(_as_finished(llm, checked, entries)) as results:
        if output:
            with output.open("w" if overwrite else "x", encoding="utf-8") as file:
                failed = _write_lines(results, entries, total, file)
        elif source:
            failed = _write_lines(results, entries, total, sys.stdout)
        else:
            failed = _print_texts(results, entries)
    if failed:
        raise ValueError(f"{entries[min(failed)].place}: {NOT_FINITE}")


def _check_output(output: Path, source: Path | None, overwrite: bool) -> None:
    if output.is_dir() or not output.parent.is_dir():
        raise ValueError(f"--output is {output}; it must be a file in a folder that exists")
    if output.exists() and source and output.samefile(source):
        raise ValueError(f"--output is {output}, which is the input")
    if output.exists() and not overwrite:
        raise ValueError(f"{output} exists; choose another --output, or pass --overwrite")


def _as_finished(
    llm: LLM, prompts: Sequence[Prompt], entries: Sequence[Entry]
) -> Generator[Result, None, None]:
    finished: queue.SimpleQueue[Result] = queue.SimpleQueue()

    def collect(place: int, update: Update) -> None:
        if update.completion is not None:
            finished.put(Result(place, update.completion))

    jobs: dict[int, Job] = {}
    left: dict[int, int] = {}
    waiting = iter(enumerate(zip(prompts, entries, strict=True)))
    try:
        while True:
            for place, (prompt, entry) in itertools.islice(waiting, WINDOW - len(jobs)):
                jobs[place] = llm.submit(prompt, entry.params, partial(collect, place))
                left[place] = entry.params.n
            if not jobs:
                return
            result = finished.get()
            if error := jobs[result.place].error:
                raise error
            yield result
            left[result.place] -= 1
            if not left[result.place]:
                del jobs[result.place], left[result.place]
    finally:
        for job in jobs.values():
            job.cancel()


def _write_lines(results: Iterator[Result], entries: Sequence[Entry], total: int, file: TextIO) -> list[int]:
    """Returns the places of the prompts that failed."""
    failed = []
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # Results that go to the terminal are their own progress.
    hidden = not console.is_terminal or file.isatty()
    with Progress(*columns, console=console, redirect_stdout=False, disable=hidden) as bar:
        for place, done in bar.track(results, total, description="Generating"):
            entry, fields = entries[place], vars(done).copy()
            record = {"index": place, "sample": fields.pop("index")}
            if "id" in entry.fields:
                record["id"] = entry.fields["id"]
            # How much was cached depends on timing, and a result must not.
            del fields["cached_tokens"]
            print(json.dumps(record | fields), file=file, flush=True)
            if done.finish_reason == "error":
                failed.append(place)
    return failed


def _print_texts(results: Iterator[Result], entries: Sequence[Entry]) -> list[int]:
    """Returns the places of the prompts that failed."""
    ordered = sorted(results, key=lambda result: result.place)
    print(*(done.text for _, done in ordered), sep="\n\n", flush=True)
    for place, done in ordered:
        show_drawn_seed(entries[place].params, done)
    return [place for place, done in ordered if done.finish_reason == "error"]


def show_drawn_seed(params: SamplingParams, done: Completion) -> None:
    if params.temperature and params.seed is None:
        print(f"seed {done.seed}", file=sys.stderr)
