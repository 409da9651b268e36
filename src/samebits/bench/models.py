"""Whole models beside vLLM, by the wall clock through `generate`."""

import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from samebits import checkpoint
from samebits.bench.report import ABSENT, Measurement
from samebits.engine.request import SamplingParams
from samebits.llm import LLM
from samebits.models.decoder import PAGE_SIZE, page_bytes
from samebits.models.spec import Weights

PROMPT_TOKENS, STEPS, REPEATS = 1024, 128, 3
BATCHES, PREFILL_BATCH = (1, 8, 32), 8


def _llama(hidden: int, mlp: int, layers: int, tied: bool) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "dtype": "bfloat16",
        "vocab_size": 128256,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": tied,
    }


# Timed with random weights.
SHAPES = {"llama-3.2-1b": _llama(2048, 8192, 16, True), "llama-3.1-8b": _llama(4096, 14336, 32, False)}

# Takes prompts, and the number of tokens to add to each.
Generate = Callable[[list[list[int]], int], object]


def _time_cases(generate: Generate, vocabulary: int) -> list[float]:
    """Microseconds for a decode step at each batch size, then for the prefill. Every prompt is new."""
    rng = random.Random(0)

    def run(batch: int, tokens: int) -> float:
        prompts = [rng.choices(range(vocabulary), k=PROMPT_TOKENS) for _ in range(batch)]
        start = time.perf_counter()
        generate(prompts, tokens)
        return (time.perf_counter() - start) * 1e6

    def median(batch: int, tokens: int) -> float:
        return statistics.median(run(batch, tokens) for _ in range(REPEATS))

    run(max(BATCHES), 2)
    return [
        *((median(batch, STEPS + 1) - median(batch, 1)) / STEPS for batch in BATCHES),
        median(PREFILL_BATCH, 1),
    ]


def _weight_bytes(weights: Weights) -> int:
    """What a step reads, but for scales, norms and biases."""
    layers = [p for layer in weights.layers for p in layer.projections]
    matrices: list[Any] = [p.weight for p in (*layers, weights.head)]
    return sum(matrix.data.nbytes for matrix in matrices)


def _time_ours(model: str, quantize: str | None) -> tuple[list[float], float, list[int], int]:
    """The times, the time to get ready, the bytes that each decode step reads, and the vocabulary."""
    device = torch.device("cuda")
    if model in SHAPES:
        loaded = checkpoint.random_checkpoint(SHAPES[model], device, quantize=quantize)
    else:
        loaded = checkpoint.load(model, device, quantize=quantize)
    torch.cuda.synchronize()
    start = time.perf_counter()
    llm = LLM(loaded)
    ready = (time.perf_counter() - start) * 1e6
    times = _time_cases(
        lambda prompts, n: llm.generate(prompts, SamplingParams(max_tokens=n, ignore_eos=True)),
        llm.spec.vocabulary,
    )
    cached = (PROMPT_TOKENS + STEPS // 2) * page_bytes(llm.spec, torch.bfloat16) // PAGE_SIZE
    return (
        times,
        ready,
        [_weight_bytes(loaded.weights) + batch * cached for batch in BATCHES],
        llm.spec.vocabulary,
    )


def _time_vllm(
    model: str, quantize: str | None, vocabulary: int, invariant: bool, options: Any
) -> list[float]:
    """In a process of its own, because vLLM reads its mode at import and keeps the memory it takes."""
    os.environ.update(VLLM_BATCH_INVARIANT=str(int(invariant)), VLLM_LOGGING_LEVEL="ERROR")
    import vllm

    with tempfile.TemporaryDirectory() as folder:
        if model in SHAPES:
            Path(folder, "config.json").write_text(json.dumps(SHAPES[model]))
            model, options = folder, {"load_format": "dummy", **options}
        limits = {"max_model_len": 2048, "max_num_seqs": max(BATCHES), "gpu_memory_utilization": 0.8}
        llm = vllm.LLM(
            model, skip_tokenizer_init=True, quantization=quantize and "fp8", **{**limits, **options}
        )

        def generate(prompts: list[list[int]], tokens: int) -> None:
            params = vllm.SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False)
            llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)

        return _time_cases(generate, vocabulary)


def model_suite(model: str, quantize: str | None, vllm_options: dict[str, Any]) -> Iterator[Measurement]:
    times, ready, reads, vocabulary = _time_ours(model, quantize)
    torch.cuda.empty_cache()
    peers: dict[str, list[Any]] = {}
    for name, invariant in (("vLLM", False), ("vLLM invariant", True)):
        peers[name] = [ABSENT] * len(times)
        if find_spec("vllm"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peers[name] = process.submit(
                    _time_vllm, model, quantize, vocabulary, invariant, vllm_options
                ).result()

    label = " ".join(filter(None, (model, quantize, "(random weights)" if model in SHAPES else None)))
    cases = [
        *(f"step at batch {batch}" for batch in BATCHES),
        f"prefill of {PREFILL_BATCH} x {PROMPT_TOKENS}",
    ]
    for index, (case, size) in enumerate(zip(cases, [*reads, None], strict=True)):
        yield Measurement(
            "model", f"{label}, {case}", times[index], size, {k: v[index] for k, v in peers.items()}
        )
    yield Measurement("model", f"{label}, getting ready", ready)
