"""Requests that arrive over time, and how long they wait for an engine's stream of tokens."""

import asyncio
import gc
import itertools
import math
import random
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple

import numpy as np

# Takes a prompt and the number of tokens to add, and gives the number of new tokens in each update.
Stream = Callable[[list[int], int], AsyncIterator[int]]

LATENCIES = ("first token", "per token", "gap between tokens")
PERCENTILES = {"median": 50, "p99": 99}
FIGURES = [f"{latency}, {percentile}" for latency in LATENCIES for percentile in PERCENTILES]


class Load(NamedTuple):
    rate: float  # requests a second
    requests: int


class Arrival(NamedTuple):
    at: float  # seconds from the start
    prompt: list[int]
    tokens: int


class Workload(NamedTuple):
    warm_up: Sequence[Load]
    timed: Sequence[Load]
    # The least and the most. An answer needs two tokens to have a gap.
    prompt_tokens: tuple[int, int]
    answer_tokens: tuple[int, int]

    def arrivals(self, load: Load, vocabulary: int) -> list[Arrival]:
        """A Poisson process with log-uniform lengths. The load is the seed, so each has its own prompts."""
        rng = random.Random(str(load))

        def length(least: int, most: int) -> int:
            return round(math.exp(rng.uniform(math.log(least), math.log(most))))

        # Given their number, Poisson arrivals are uniform over their span. So the rate is just as stated.
        times = sorted(rng.uniform(0, load.requests / load.rate) for _ in range(load.requests))
        lengths = [(length(*self.prompt_tokens), length(*self.answer_tokens)) for _ in times]
        return [
            Arrival(at, rng.choices(range(vocabulary), k=prompt), answer)
            for at, (prompt, answer) in zip(times, lengths, strict=True)
        ]


async def replay(stream: Stream, arrivals: Sequence[Arrival]) -> list[list[float]]:
    """For each request, the seconds from its planned arrival to each token. None waits for another."""
    start = time.perf_counter()

    async def send(arrival: Arrival) -> list[float]:
        planned = start + arrival.at
        await asyncio.sleep(planned - time.perf_counter())
        times: list[float] = []
        async for count in stream(arrival.prompt, arrival.tokens):
            times += [time.perf_counter() - planned] * count
        if len(times) != arrival.tokens:
            raise RuntimeError(f"a request for {arrival.tokens} tokens got {len(times)}")
        return times

    return await asyncio.gather(*map(send, arrivals))


def figures(answers: Sequence[Sequence[float]]) -> list[float]:
    """Microseconds for each of `FIGURES`, from the result of `replay`."""
    first = [times[0] for times in answers]
    per_token = [(times[-1] - times[0]) / (len(times) - 1) for times in answers]
    # Tokens that come in one update share one gap, so that an engine gains nothing by holding them back.
    gaps = [b - a for times in answers for a, b in itertools.pairwise(times) if b > a]
    return [
        float(np.percentile(seconds, percentile)) * 1e6
        for seconds in (first, per_token, gaps)
        for percentile in PERCENTILES.values()
    ]


def prepare(workload: Workload, stream: Stream, vocabulary: int) -> Callable[[], list[float]]:
    """Warm the engine up. The result is called once, and gives the `figures` of each timed load in turn."""
    # An engine may be bound to the event loop of its first request.
    runner = asyncio.Runner()

    def run(load: Load) -> list[list[float]]:
        return runner.run(replay(stream, workload.arrivals(load, vocabulary)))

    def measure() -> list[float]:
        # Both engines' servers do this, since a full collection would stall every stream.
        gc.collect()
        gc.freeze()
        try:
            with runner:
                return [figure for load in workload.timed for figure in figures(run(load))]
        finally:
            gc.unfreeze()

    for load in workload.warm_up:
        run(load)
    return measure
