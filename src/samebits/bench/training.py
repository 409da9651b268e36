"""A forward and a backward pass to token log-probabilities, with and without `patch`, by the wall clock."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from samebits.bench.report import FAILED, Measurement
from samebits.bench.shapes import SHAPES
from samebits.integrations.transformers import patch, token_logprobs

MODELS, BATCH, TOKENS = ("llama-3.2-1b", "qwen3-8b"), 8, 1024
WARMUPS, REPEATS = 2, 5
# Both sides round to 16 bits in every layer, on the way there and back.
TOLERANCE = 0.25


class _Step(NamedTuple):
    time: float  # in microseconds
    peak: int  # the most bytes that were allocated on the GPU, with the weights and their gradients
    gradients: list[torch.Tensor]  # of the first layer's matrices, which every other gradient flows into


def _their_logprobs(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """As transformers computes its own loss."""
    logits = model(tokens, use_cache=False).logits.float()
    losses = F.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten(), reduction="none")
    return -losses.view(tokens.shape)[:, :-1]


def _time_step(
    model: Any, logprobs: Callable[..., torch.Tensor], tokens: torch.Tensor, advantages: torch.Tensor
) -> _Step:
    def run() -> float:
        model.zero_grad()
        start = time.perf_counter()
        (logprobs(model, tokens) * advantages).mean().backward()
        if tokens.is_cuda:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6

    for _ in range(WARMUPS):
        run()
    if tokens.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    median = statistics.median(run() for _ in range(REPEATS))
    gradients = [x.grad.cpu().float() for x in model.model.layers[0].parameters() if x.dim() == 2]
    model.zero_grad()
    return _Step(median, torch.cuda.max_memory_allocated() if tokens.is_cuda else 0, gradients)


def _measure(suite: str, name: str, device: str) -> Measurement:
    config = AutoConfig.for_model(**SHAPES[name])
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
        batch = torch.randint(config.vocab_size, (BATCH, TOKENS)), torch.randn(BATCH, 1)
    try:
        theirs = _time_step(model.train(), _their_logprobs, *batch)
    except torch.OutOfMemoryError:
        theirs = None
    model.zero_grad()
    torch.cuda.empty_cache()
    ours = _time_step(patch(model), token_logprobs, *batch)
    case, memory = f"{name} (random weights), {BATCH} x {TOKENS} tokens", {f"{name}, samebits": ours.peak}
    if theirs is None:
        return Measurement(suite, case, ours.time, None, {"transformers": FAILED}, memory)
    for got, want in zip(ours.gradients, theirs.gradients, strict=True):
        if not (error := (got - want).norm() / want.norm()) < TOLERANCE:
            raise RuntimeError(f"a gradient of {name} is wrong: its relative error is {error:.3g}")
    memory[f"{name}, transformers"] = theirs.peak
    return Measurement(suite, case, ours.time, None, {"transformers": theirs.time}, memory)


def training_suite(suite: str, device: str = "cuda") -> Iterator[Measurement]:
    for name in MODELS:
        # A patched model refers to itself, so only the collector frees the one before.
        gc.collect()
        yield _measure(suite, name, device)
