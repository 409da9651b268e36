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
from samebits.models.cache import PAGE_SIZE, page_bytes
from samebits.models.spec import Projection, Spec, Weights
from samebits.operands import Mxfp4Weight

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


_QWEN3_30B = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
}
_GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "quantization_config": {"quant_method": "mxfp4"},
}

# Timed with random weights.
SHAPES = {
    "llama-3.2-1b": _llama(2048, 8192, 16, True),
    "llama-3.1-8b": _llama(4096, 14336, 32, False),
    "qwen3-30b-a3b": _QWEN3_30B,
    "gpt-oss-20b": _GPT_OSS_20B,
}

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


def _matrix_bytes(*projections: Projection) -> int:
    """But for biases and FP8's scales. Those of MXFP4 are a sixteenth of its values, so they count."""
    weights = (projection.weight for projection in projections)
    return sum(
        w.blocks.nbytes + w.scales.nbytes if isinstance(w, Mxfp4Weight) else w.data.nbytes for w in weights
    )


def step_bytes(spec: Spec, weights: Weights, batch: int, length: int) -> int:
    """What a step is expected to read, with sequences of `length` tokens that pick their experts evenly."""
    token_bytes = page_bytes(spec, weights.embedding.dtype) / PAGE_SIZE / len(spec.layers)
    total = float(_matrix_bytes(weights.head))
    for kind, layer in zip(spec.layers, weights.layers, strict=True):
        keys = (length - 1) % kind.chunk + 1 if kind.chunk else min(length, kind.window or length)
        total += _matrix_bytes(*layer.projections) + batch * keys * token_bytes
        if (m := spec.mixture) and (experts := layer.experts):
            visited = m.experts * (1 - (1 - m.active / m.experts) ** batch) + experts.shared
            total += _matrix_bytes(experts.gate_up, experts.down) * visited / (m.experts + experts.shared)
    return round(total)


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
    reads = [step_bytes(loaded.spec, loaded.weights, batch, PROMPT_TOKENS + STEPS // 2) for batch in BATCHES]
    return times, ready, reads, llm.spec.vocabulary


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
