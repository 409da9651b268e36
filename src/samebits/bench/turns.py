"""Engines timed by a clock around `generate`. They take turns, so that other load falls on all of them."""

import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

from samebits.bench.steps import REPEATS, Generate


class Case(NamedTuple):
    batch: int
    prompt_tokens: int
    steps: int = 32


def time_in_turns(
    engines: Sequence[Generate], case: Case, vocabulary: int, clock: Callable[[], float]
) -> tuple[list[float], list[float]]:
    """Each engine's best microseconds for a decode step, then for the first token. Every prompt is new."""
    rng = random.Random(str(case))

    def run(generate: Generate, tokens: int) -> float:
        prompts = [rng.choices(range(vocabulary), k=case.prompt_tokens) for _ in range(case.batch)]
        start = clock()
        generate(prompts, tokens)
        return (clock() - start) * 1e6

    def best(tokens: int) -> list[float]:
        rounds = [[run(generate, tokens) for generate in engines] for _ in range(REPEATS)]
        return [min(times) for times in zip(*rounds, strict=True)]

    firsts, wholes = best(1), best(case.steps + 1)
    return [(whole - first) / case.steps for whole, first in zip(wholes, firsts, strict=True)], firsts
