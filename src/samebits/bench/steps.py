"""How an engine's decode steps and prefill are timed: by the wall clock through `generate`."""

import random
import statistics
import time
from collections.abc import Callable, Sequence

PROMPT_TOKENS, STEPS, REPEATS = 1024, 128, 3
BATCHES, PREFILL_BATCH = (1, 8, 32), 8

# Takes prompts, and the number of tokens to add to each.
Generate = Callable[[list[list[int]], int], object]


def time_call(generate: Generate, prompts: list[list[int]], tokens: int) -> float:
    start = time.perf_counter()
    generate(prompts, tokens)
    return (time.perf_counter() - start) * 1e6


def time_cases(generate: Generate, vocabulary: int, batches: Sequence[int] = BATCHES) -> list[float]:
    """Microseconds for a decode step at each batch size, then for the prefill. Every prompt is new."""
    rng = random.Random(0)

    def run(batch: int, tokens: int) -> float:
        return time_call(
            generate, [rng.choices(range(vocabulary), k=PROMPT_TOKENS) for _ in range(batch)], tokens
        )

    def median(batch: int, tokens: int) -> float:
        return statistics.median(run(batch, tokens) for _ in range(REPEATS))

    run(max(batches), 2)
    return [
        *((median(batch, STEPS + 1) - median(batch, 1)) / STEPS for batch in batches),
        median(PREFILL_BATCH, 1),
    ]
