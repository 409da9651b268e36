"""Whole models beside vLLM, by the wall clock through `generate`."""

import gc
import time
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from samebits import checkpoint
from samebits.bench import vllm
from samebits.bench.report import ABSENT, Measurement, peers_at
from samebits.bench.shapes import SHAPES
from samebits.bench.steps import BATCHES, PREFILL_BATCH, PROMPT_TOKENS, STEPS, Generate, time_cases
from samebits.bench.updates import time_update
from samebits.checkpoint.packing import pack_weights
from samebits.engine.request import SamplingParams
from samebits.formats import stored_bytes
from samebits.llm import LLM
from samebits.models.cache import PAGE_SIZE, page_bytes, token_bytes
from samebits.models.spec import Projection, Spec, Weights
from samebits.models.states import state_bytes
from samebits.ops.launch import pick_device


def _matrix_bytes(*projections: Projection) -> int:
    return sum(stored_bytes(projection.weight) for projection in projections)


def step_bytes(spec: Spec, weights: Weights, batch: int, length: int) -> int:
    """What a step is expected to read, with sequences of `length` tokens that pick their experts evenly."""
    # Recurrent states are read and then written.
    total = float(_matrix_bytes(weights.head) + 2 * batch * state_bytes(spec))
    for kind, layer in zip(spec.layers, weights.layers, strict=True):
        cache = kind.mixer.cache
        keys = (length - 1) % cache.chunk + 1 if cache.chunk else min(length, cache.window or length)
        total += _matrix_bytes(*layer.projections) + batch * keys * token_bytes(
            cache, weights.embedding.dtype
        )
        if (m := kind.mlp.mixture) and (experts := kind.mlp.experts_of(layer.mlp)):
            visited = m.experts * (1 - (1 - m.active / m.experts) ** batch) + experts.shared
            total += _matrix_bytes(experts.gate_up, experts.down) * visited / (m.experts + experts.shared)
    return round(total)


def vllm_token_bytes(loaded: checkpoint.Checkpoint) -> int:
    """What a token takes of vLLM's cache, which also keeps a few recurrent states of each sequence."""
    keys = page_bytes(loaded.spec, loaded.weights.embedding.dtype) // PAGE_SIZE
    return keys + 3 * state_bytes(loaded.spec) // PROMPT_TOKENS


class _Ours(NamedTuple):
    times: list[float]
    reads: list[int]  # bytes, for each decode step
    ready: float  # from the weights' arrival, so packing is included
    update: float | None
    memory: dict[str, int]
    for_vllm: vllm.Model


def free_memory() -> int:
    """Give back what earlier engines held, and return the bytes that the GPU then has free."""
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else 0


def random_for_both(config: dict[str, Any], cache_tokens: int) -> tuple[checkpoint.Checkpoint, vllm.Model]:
    """Random weights for `LLM`, and the same shape for vLLM. Its weights are as large as ours unpacked."""
    free_memory()
    before = torch.cuda.memory_allocated()
    loaded = checkpoint.random_checkpoint(config, pick_device(None), pack=False)
    size, vocabulary = torch.cuda.memory_allocated() - before, loaded.spec.vocabulary
    return loaded, vllm.Model(config, None, vocabulary, size, vllm_token_bytes(loaded), cache_tokens)


def _held() -> tuple[int, int]:
    """The bytes in tensors, and those taken from the card, which include the gaps between tensors."""
    torch.cuda.synchronize()
    return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


def generate_with(llm: LLM) -> Generate:
    return lambda prompts, tokens: llm.generate(prompts, SamplingParams(max_tokens=tokens, ignore_eos=True))


def _time_ours(model: str, quantize: str | None, pack: bool) -> _Ours:
    device, (allocated, reserved) = torch.device("cuda"), _held()
    if model in SHAPES:
        loaded = checkpoint.random_checkpoint(SHAPES[model], device, quantize=quantize, pack=False)
    else:
        loaded = checkpoint.load(model, device, quantize=quantize, pack=False)
    size, start = _held()[0] - allocated, time.perf_counter()
    if pack:
        pack_weights(loaded.weights)
    torch.cuda.empty_cache()
    kept, taken = _held()
    memory = {"weights as loaded": size, "as run": kept - allocated, "with gaps": taken - reserved}
    llm = LLM(loaded, speculate=False, pack=pack)
    ready = (time.perf_counter() - start) * 1e6
    times = time_cases(generate_with(llm), llm.spec.vocabulary)
    reads = [step_bytes(loaded.spec, loaded.weights, batch, PROMPT_TOKENS + STEPS // 2) for batch in BATCHES]
    for_vllm = vllm.Model(
        SHAPES.get(model, model), quantize, llm.spec.vocabulary, size, vllm_token_bytes(loaded)
    )
    return _Ours(times, reads, ready, time_update(llm, loaded) if model in SHAPES else None, memory, for_vllm)


def model_suite(
    model: str, quantize: str | None, vllm_options: dict[str, Any], pack: bool = True
) -> Iterator[Measurement]:
    free_memory()
    ours = _time_ours(model, quantize, pack)
    free_bytes = free_memory()
    peers: dict[str, list[float] | str] = dict.fromkeys(vllm.MODES, ABSENT)
    if find_spec("vllm") and (model in SHAPES or quantize != vllm.INT4):
        peers = vllm.time_modes(ours.for_vllm, vllm_options, free_bytes)

    notes = (quantize, None if pack else "unpacked", "(random weights)" if model in SHAPES else None)
    label = " ".join(filter(None, (model, *notes)))
    cases = [
        *(f"step at batch {batch}" for batch in BATCHES),
        f"prefill of {PREFILL_BATCH} x {PROMPT_TOKENS}",
    ]
    for index, (case, size) in enumerate(zip(cases, [*ours.reads, None], strict=True)):
        yield Measurement("model", f"{label}, {case}", ours.times[index], size, peers_at(peers, index))
    yield Measurement("model", f"{label}, getting ready", ours.ready, memory=ours.memory)
    if ours.update is not None:
        yield Measurement("model", f"{label}, update_weights", ours.update)
