"""`samebits generate`."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from samebits import LLM, Completion, SamplingParams
from samebits.cli.batch import as_finished
from samebits.cli.inputs import STANDARD_INPUT, Format, read_entries
from samebits.cli.inputs.entry import Entry
from samebits.cli.inputs.fields import EntryBuilder
from samebits.cli.options import EngineOptions, SamplingOptions
from samebits.cli.output import Output
from samebits.cli.results import result_line
from samebits.cli.resume import Finished, read_finished
from samebits.engine.request import NOT_FINITE
from samebits.progress import progress_bar

# The notice of extra fields names no more than this many.
NAMES_SHOWN = 20


def generate(
    engine: EngineOptions,
    sampling: SamplingOptions,
    prompts: Annotated[list[str] | None, typer.Argument(help="Prompts, which run as a batch.")] = None,
    source: Annotated[
        Path | None,
        typer.Option("--input", help="A text, JSON, CSV or OpenAI batch file, or - for standard input."),
    ] = None,
    input_format: Annotated[
        Format | None,
        typer.Option("--format", help="The input's format. By default from its name or content."),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(help="Carry this column through as data, though it looks like a setting. Repeatable."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="Write each result to this new file, as a JSON line, as it finishes.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Add the results that the output lacks.")] = False,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text itself, with no chat template.")
    ] = False,
) -> None:
    """Answer prompts. Each is a user's message if the model has a chat template."""
    builder = EntryBuilder(sampling.params(), raw, keep or ())
    if bool(prompts) == bool(source):
        raise ValueError("give either prompts or --input")
    if resume and (overwrite or not output):
        raise ValueError("--resume needs --output, and cannot go with --overwrite")
    given = [builder.build(f"prompt {i}", {"prompt": text}) for i, text in enumerate(prompts or [], 1)]
    entries = read_entries(source, builder, input_format) if source else given
    if names := list(builder.extra_names)[:NAMES_SHOWN]:
        print(f'Not settings, so copied to each result\'s "extra": {", ".join(names)}', file=sys.stderr)
    if source and output and _is_same_file(source, output):
        raise ValueError(f"--output is {output}, which is the input")

    with (
        contextlib.closing(
            Output(output, "resume" if resume else "overwrite" if overwrite else "create")
        ) as out,
        engine.load(sum(entry.params.n for entry in entries)) as llm,
    ):
        for entry in entries:
            entry.check(llm)
        failed = _write_lines(llm, entries, out) if source or output else _print_texts(llm, entries)
    if failed:
        raise ValueError(f"{entries[min(failed)].place}: {failed[min(failed)]}")


def _is_same_file(source: Path, output: Path) -> bool:
    source = Path("/dev/stdin") if source == STANDARD_INPUT else source
    return output.is_file() and source.exists() and output.samefile(source)


def _write_lines(llm: LLM, entries: Sequence[Entry], output: Output) -> dict[int, str]:
    """Returns the cause by index for each prompt that failed, in this run or in the one that it resumes."""
    finished = read_finished(output.earlier_lines(), output.name, entries, llm)
    total, failed = sum(entry.params.n for entry in entries), dict(finished.failed)
    output.start(keep=finished.size)
    if finished.needs_newline:
        output.write(b"\n")
    if finished.samples:
        _show_resumption(finished, total, llm)
    # Results that go to the terminal are their own progress.
    shown = Console(stderr=True).is_terminal and not output.is_terminal()
    with (
        progress_bar(total - len(finished.samples), shown) as show,
        contextlib.closing(as_finished(llm, entries, finished)) as results,
    ):
        for count, (index, done) in enumerate(results, 1):
            output.write(result_line(index, entries[index], done, llm))
            show(count)
            if done.finish_reason == "error":
                failed[index] = cause_of(done)
    return failed


def _show_resumption(finished: Finished, total: int, llm: LLM) -> None:
    print(f"{len(finished.samples)} of {total} samples are done already", file=sys.stderr)
    if others := sorted(each or "samebits 0.4.0" for each in finished.fingerprints - {llm.fingerprint}):
        print(
            f"Lines from {' and '.join(others)} are kept, though {llm.fingerprint} may give them other bits",
            file=sys.stderr,
        )


def _print_texts(llm: LLM, entries: Sequence[Entry]) -> dict[int, str]:
    """Returns the cause by index for each prompt that failed."""
    ordered = sorted(as_finished(llm, entries, Finished()), key=lambda result: result.prompt_index)
    for _, done in ordered:
        if done.reasoning:
            print(done.reasoning, end="\n\n", file=sys.stderr)
    print(*(done.text for _, done in ordered), sep="\n\n", flush=True)
    for index, done in ordered:
        show_drawn_seed(entries[index].params, done)
    return {index: cause_of(done) for index, done in ordered if done.finish_reason == "error"}


def cause_of(failed: Completion) -> str:
    return failed.grammar_error or NOT_FINITE


def show_drawn_seed(params: SamplingParams, done: Completion) -> None:
    if params.temperature and params.seed is None:
        print(f"seed {done.seed}", file=sys.stderr)
