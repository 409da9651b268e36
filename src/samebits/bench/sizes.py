"""A whole model beside vLLM, at batch sizes and prompt lengths that are no powers of two."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

from samebits.bench import vllm
from samebits.bench.models import free_memory, generate_with, random_for_both
from samebits.bench.report import ABSENT, Measurement, peers_at
from samebits.bench.shapes import SHAPES
from samebits.bench.steps import Generate
from samebits.bench.turns import Case, time_in_turns
from samebits.llm import LLM

MODEL, PEERS, CACHE_TOKENS = "qwen3-4b", ("vLLM", "vLLM with samebits"), 44 << 10
CASES = tuple(Case(*size, 48) for size in ((3, 100), (3, 5000), (13, 700), (50, 300), (100, 200), (200, 100)))
FIGURES = ("a step", "first token")


def _time_cases(cases: Sequence[Case], generate: Generate, vocabulary: int) -> list[float]:
    timed = (time_in_turns([generate], case, vocabulary, time.perf_counter) for case in cases)
    return [figure for figures in timed for (figure,) in figures]


def prepare(cases: Sequence[Case], generate: Generate, vocabulary: int) -> Callable[[], list[float]]:
    """Warm an engine up, and return what times it."""
    for case in cases:
        generate([[row % vocabulary] * case.prompt_tokens for row in range(case.batch)], 2)
    return partial(_time_cases, cases, generate, vocabulary)


def measure(
    suite: str, name: str, config: dict[str, Any], vllm_options: dict[str, Any], cases: Sequence[Case] = CASES
) -> Iterator[Measurement]:
    loaded, model = random_for_both(config, CACHE_TOKENS)
    with LLM(loaded, speculate=False, cache_tokens=CACHE_TOKENS) as llm:
        ours = prepare(cases, generate_with(llm), model.vocabulary)()
    del loaded
    peers: dict[str, list[float] | str] = dict.fromkeys(PEERS, ABSENT)
    if find_spec("vllm"):
        longest = max(case.prompt_tokens + case.steps + 1 for case in cases)
        given = vllm.sized_options(sorted({case.batch for case in cases}), longest, vllm_options)
        peers = vllm.time_modes(model, given, free_memory(), prepare=partial(prepare, cases), modes=PEERS)
    labels = (f"{case.batch} x {case.prompt_tokens}, {figure}" for case in cases for figure in FIGURES)
    for index, label in enumerate(labels):
        yield Measurement(
            suite, f"{name} (random weights), {label}", ours[index], peers=peers_at(peers, index)
        )


def sizes_suite(suite: str, vllm_options: dict[str, Any]) -> Iterator[Measurement]:
    return measure(suite, MODEL, SHAPES[MODEL], vllm_options)
