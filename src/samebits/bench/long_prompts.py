"""The time to the first token after one prompt, up to a long one, beside vLLM."""

import random
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

from samebits.bench import vllm
from samebits.bench.models import free_memory, generate_with, random_for_both
from samebits.bench.report import ABSENT, Measurement, peers_at
from samebits.bench.shapes import SHAPES
from samebits.bench.steps import REPEATS, Generate, time_call
from samebits.llm import LLM

MODEL, LENGTHS, CACHE_TOKENS = "llama-3.1-8b", (100, 300, 700, 1500, 3000, 8000, 32000), 40 << 10


def _time_prompts(generate: Generate, vocabulary: int, lengths: tuple[int, ...]) -> list[float]:
    rng = random.Random(0)
    return [
        statistics.median(
            time_call(generate, [rng.choices(range(vocabulary), k=n)], 1) for _ in range(REPEATS)
        )
        for n in lengths
    ]


def prepare(lengths: tuple[int, ...], generate: Generate, vocabulary: int) -> Callable[[], list[float]]:
    """Warm an engine up, and return what times it."""
    for token, length in enumerate(lengths):
        generate([[token] * length], 1)
    return partial(_time_prompts, generate, vocabulary, lengths)


def long_prompts_suite(suite: str, vllm_options: dict[str, Any]) -> Iterator[Measurement]:
    loaded, model = random_for_both(SHAPES[MODEL], CACHE_TOKENS)
    ours = []
    for kv_dtype in (None, "fp8"):
        with LLM(loaded, speculate=False, max_batch=1, cache_tokens=CACHE_TOKENS, kv_dtype=kv_dtype) as llm:
            ours.append(prepare(LENGTHS, generate_with(llm), model.vocabulary)())
    del loaded
    peers: dict[str, list[float] | str] = {"vLLM": ABSENT}
    if find_spec("vllm"):
        given = {"max_model_len": max(LENGTHS) + 1, **vllm_options}
        peers = vllm.time_modes(
            model, given, free_memory(), prepare=partial(prepare, LENGTHS), modes=["vLLM"]
        )
    for index, length in enumerate(LENGTHS):
        case = f"{MODEL} (random weights), first token after {length}"
        yield Measurement(suite, case, ours[0][index], peers=peers_at(peers, index))
        yield Measurement(suite, f"{case}, FP8 cache", ours[1][index], peers={"16-bit cache": ours[0][index]})
