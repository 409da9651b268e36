"""transformers' `generate` with and without `patch`, by the wall clock."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from samebits.bench.report import Measurement
from samebits.bench.shapes import SHAPES
from samebits.bench.steps import REPEATS
from samebits.integrations.transformers import patch
from samebits.ops.launch import compile_ahead

MODEL, PROMPT_TOKENS, STEPS = "llama-3.2-1b", 128, 16
# The left padding of each row.
CASES = {"batch 1": [0], "batch 8": [0] * 8, "batch 8, padded": list(range(0, 64, 8))}
# Both sides round to 16 bits in every layer.
TOLERANCE = 0.1


def _generate(model: Any, prompts: dict[str, torch.Tensor], tokens: int) -> torch.Tensor:
    """The logits of the first new token, once the last is done."""
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    out = model.generate(**prompts, max_new_tokens=tokens, **options)
    out.sequences.cpu()
    return out.logits[0]


def _time_step(model: Any, prompts: dict[str, torch.Tensor]) -> tuple[float, torch.Tensor]:
    """Microseconds for a decode step, at lengths that have run before; and the prefill's logits."""

    def run(tokens: int) -> float:
        start = time.perf_counter()
        _generate(model, prompts, tokens)
        return (time.perf_counter() - start) * 1e6

    logits = _generate(model, prompts, STEPS + 1)
    return statistics.median(run(STEPS + 1) - run(1) for _ in range(REPEATS)) / STEPS, logits


def transformers_suite(suite: str, device: str = "cuda") -> Iterator[Measurement]:
    config = AutoConfig.for_model(**SHAPES[MODEL], eos_token_id=None, pad_token_id=0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        batches = [
            {
                "input_ids": torch.randint(1, config.vocab_size, (len(padding), PROMPT_TOKENS)),
                "attention_mask": (torch.arange(PROMPT_TOKENS) >= torch.tensor(padding)[:, None]).long(),
            }
            for padding in CASES.values()
        ]
    layers = config.num_hidden_layers
    theirs = [_time_step(model, prompts) for prompts in batches]
    patch(model)
    # One layer asks for every kernel.
    model.config.num_hidden_layers = 1
    with compile_ahead(model.device):
        for prompts in batches:
            _generate(model, prompts, 2)
    model.config.num_hidden_layers = layers
    for case, prompts, (peer, want) in zip(CASES, batches, theirs, strict=True):
        ours, got = _time_step(model, prompts)
        error = (got - want).norm() / want.norm()
        if not error < TOLERANCE:
            raise RuntimeError(f"the patched model is wrong at {case}: its relative error is {error:.3g}")
        label = f"{MODEL} (random weights), a token of generate at {case}"
        yield Measurement(suite, label, ours, None, {"transformers": peer})
