"""Runs any number of prompts through the engine, a window at a time."""

import itertools
import queue
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from samebits import LLM, Completion, Job, SamplingParams, Update
from samebits.cli.inputs.entry import Entry
from samebits.cli.resume import Finished

# So many prompts are in the engine at a time, which keeps its batch full however long the input is.
WINDOW = 2048


class Result(NamedTuple):
    prompt_index: int
    done: Completion


def as_finished(llm: LLM, entries: Sequence[Entry], finished: Finished) -> Generator[Result, None, None]:
    """Each sample that is not already `finished`, as soon as it ends. Closing cancels the rest."""
    arrived: queue.SimpleQueue[Result] = queue.SimpleQueue()

    def collect(index: int, update: Update) -> None:
        if update.completion is not None:
            arrived.put(Result(index, update.completion))

    jobs: dict[int, Job] = {}
    left: dict[int, int] = {}
    waiting = _unfinished(entries, finished)
    try:
        while True:
            for index, params in itertools.islice(waiting, WINDOW - len(jobs)):
                jobs[index] = llm.submit(entries[index].engine_prompt(llm), params, partial(collect, index))
                left[index] = params.n
            if not jobs:
                return
            index, done = arrived.get()
            if error := jobs[index].error:
                raise error
            if (index, done.index) not in finished.samples:
                yield Result(index, done)
            left[index] -= 1
            if not left[index]:
                del jobs[index], left[index]
    finally:
        for job in jobs.values():
            job.cancel()


def _unfinished(entries: Sequence[Entry], finished: Finished) -> Iterator[tuple[int, SamplingParams]]:
    """A prompt runs up to its last missing sample, since no sample depends on how many there are."""
    for index, entry in enumerate(entries):
        params = entry.params
        missing = (sample for sample in reversed(range(params.n)) if (index, sample) not in finished.samples)
        if (last := next(missing, None)) is not None:
            seed = finished.seeds.get(index, params.seed)
            # A greedy sample uses no seed, and drawing one would make its line differ from run to run.
            yield index, replace(params, n=last + 1, seed=seed if params.temperature else seed or 0)
