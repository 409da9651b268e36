"""Latency while requests keep arriving, beside vLLM, through each engine's asyncio stream.

Speculation is off in both, since random weights say nothing about how often drafts are right.
"""

import itertools
from collections.abc import AsyncIterator, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

from samebits.bench import traffic, vllm
from samebits.bench.models import free_memory, random_for_both
from samebits.bench.report import ABSENT, Measurement, peers_at
from samebits.bench.shapes import SHAPES
from samebits.bench.traffic import Load, Workload
from samebits.llm import LLM
from samebits.sampling_params import SamplingParams

MODEL, PEERS = "llama-3.1-8b", ("vLLM", "vLLM invariant")
WORKLOAD = Workload(
    # A burst gives full steps, and then every smaller batch as it drains. A trickle gives short prefills.
    warm_up=(Load(1000, 96), Load(10, 20)),
    timed=(Load(10, 100), Load(30, 200)),
    prompt_tokens=(64, 1536),
    answer_tokens=(32, 512),
)
# Every engine has these sizes. The cache holds a full batch of typical requests.
MAX_BATCH, CACHE_TOKENS = 128, 96 << 10


def _time_ours(
    config: dict[str, Any], workload: Workload, cache_tokens: int
) -> tuple[list[float], vllm.Model]:
    loaded, for_vllm = random_for_both(config, cache_tokens)
    with LLM(loaded, speculate=False, max_batch=MAX_BATCH, cache_tokens=cache_tokens) as llm:

        async def stream(prompt: list[int], tokens: int) -> AsyncIterator[int]:
            async for update in llm.astream(prompt, SamplingParams(max_tokens=tokens, ignore_eos=True)):
                yield len(update.token_ids)

        return traffic.prepare(workload, stream, for_vllm.vocabulary)(), for_vllm


def measure(
    suite: str,
    name: str,
    config: dict[str, Any],
    vllm_options: dict[str, Any],
    workload: Workload = WORKLOAD,
    cache_tokens: int = CACHE_TOKENS,
) -> Iterator[Measurement]:
    ours, model = _time_ours(config, workload, cache_tokens)
    peers: dict[str, list[float] | str] = dict.fromkeys(PEERS, ABSENT)
    if find_spec("vllm"):
        given, prepare = vllm.serving_options(MAX_BATCH, vllm_options), partial(traffic.prepare, workload)
        peers = vllm.time_modes(model, given, free_memory(), vllm.start_streaming, prepare, PEERS)
    for index, (load, figure) in enumerate(itertools.product(workload.timed, traffic.FIGURES)):
        case = f"{name} (random weights, no speculation), {load.rate:g} requests/s, {figure}"
        yield Measurement(suite, case, ours[index], peers=peers_at(peers, index))


def serving_suite(suite: str, vllm_options: dict[str, Any]) -> Iterator[Measurement]:
    return measure(suite, MODEL, SHAPES[MODEL], vllm_options)
