"""Whole models beside vLLM, by the wall clock through `generate`."""

import gc
import time
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import torch

from samebits import checkpoint
from samebits.bench import vllm
from samebits.bench.report import ABSENT, Measurement
from samebits.bench.shapes import SHAPES
from samebits.bench.steps import BATCHES, PREFILL_BATCH, PROMPT_TOKENS, STEPS, time_cases
from samebits.engine.request import SamplingParams
from samebits.formats import stored_bytes
from samebits.llm import LLM
from samebits.models.cache import PAGE_SIZE, page_bytes
from samebits.models.layers.mixture import MixtureSpec
from samebits.models.spec import Projection, Spec, Weights


def _matrix_bytes(*projections: Projection) -> int:
    return sum(stored_bytes(projection.weight) for projection in projections)


def step_bytes(spec: Spec, weights: Weights, batch: int, length: int) -> int:
    """What a step is expected to read, with sequences of `length` tokens that pick their experts evenly."""
    token_bytes = page_bytes(spec, weights.embedding.dtype) / PAGE_SIZE / len(spec.layers)
    total = float(_matrix_bytes(weights.head))
    for kind, layer in zip(spec.layers, weights.layers, strict=True):
        cache = kind.mixer.cache
        keys = (length - 1) % cache.chunk + 1 if cache.chunk else min(length, cache.window or length)
        total += _matrix_bytes(*layer.projections) + batch * keys * token_bytes
        if isinstance(kind.mlp, MixtureSpec):
            m, experts = kind.mlp, layer.mlp
            visited = m.experts * (1 - (1 - m.active / m.experts) ** batch) + experts.shared
            total += _matrix_bytes(experts.gate_up, experts.down) * visited / (m.experts + experts.shared)
    return round(total)


def _time_ours(model: str, quantize: str | None) -> tuple[list[float], float, list[int], vllm.Model]:
    """The times, the time to get ready, the bytes that each decode step reads, and what vLLM is to run."""
    device, held = torch.device("cuda"), torch.cuda.memory_allocated()
    if model in SHAPES:
        loaded = checkpoint.random_checkpoint(SHAPES[model], device, quantize=quantize)
    else:
        loaded = checkpoint.load(model, device, quantize=quantize)
    torch.cuda.synchronize()
    size, start = torch.cuda.memory_allocated() - held, time.perf_counter()
    llm = LLM(loaded, speculate=False)
    ready = (time.perf_counter() - start) * 1e6
    times = time_cases(
        lambda prompts, n: llm.generate(prompts, SamplingParams(max_tokens=n, ignore_eos=True)),
        llm.spec.vocabulary,
    )
    reads = [step_bytes(loaded.spec, loaded.weights, batch, PROMPT_TOKENS + STEPS // 2) for batch in BATCHES]
    token = page_bytes(loaded.spec, loaded.weights.embedding.dtype) // PAGE_SIZE
    return (
        times,
        ready,
        reads,
        vllm.Model(SHAPES.get(model, model), quantize, llm.spec.vocabulary, size, token),
    )


def model_suite(model: str, quantize: str | None, vllm_options: dict[str, Any]) -> Iterator[Measurement]:
    times, ready, reads, described = _time_ours(model, quantize)
    gc.collect()
    torch.cuda.empty_cache()
    peers: dict[str, list[float] | str] = dict.fromkeys(vllm.MODES, ABSENT)
    if find_spec("vllm"):
        peers = vllm.time_modes(described, vllm_options, torch.cuda.mem_get_info()[0])

    label = " ".join(filter(None, (model, quantize, "(random weights)" if model in SHAPES else None)))
    cases = [
        *(f"step at batch {batch}" for batch in BATCHES),
        f"prefill of {PREFILL_BATCH} x {PROMPT_TOKENS}",
    ]
    for index, (case, size) in enumerate(zip(cases, [*reads, None], strict=True)):
        theirs = {name: got if isinstance(got, str) else got[index] for name, got in peers.items()}
        yield Measurement("model", f"{label}, {case}", times[index], size, theirs)
    yield Measurement("model", f"{label}, getting ready", ready)
