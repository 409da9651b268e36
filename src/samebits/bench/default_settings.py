"""Whole models with `LLM`'s default settings, beside the same with speculation off.

Random weights say nothing about acceptance, but drafts share the model's noise, so they are right more often
the higher the temperature. Each model is timed at the temperature that gives a stated acceptance, with text
matching off. `python -m samebits.bench.default_settings` takes any shape and rate.
"""

import gc
import random
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import torch
import typer

from samebits import checkpoint
from samebits.bench import steps
from samebits.bench.policies import Counting, describe, force, narrow
from samebits.bench.report import Measurement, show
from samebits.bench.shapes import SHAPES
from samebits.bench.updates import time_update
from samebits.engine.draft_policy import COPY, PLAIN, DraftPolicy, DraftShape
from samebits.llm import LLM
from samebits.ops.checks import need_choice
from samebits.ops.launch import pick_device
from samebits.sampling_params import SamplingParams
from samebits.settings import check_number

# The copy's mean rate on SmolLM2-1.7B-Instruct, which is lower than its rate on SmolLM3-3B.
ACCEPTANCE = 0.92
# A search for the temperature has this many rounds, each of so many sequences and tokens.
ROUNDS, SEQUENCES, TOKENS = 6, 8, 192


def find_temperature(llm: LLM, acceptance: float) -> float:
    """Wrong drafts go roughly as one over the temperature, so each round scales it by their excess."""
    rng, temperature = random.Random(0), 1.0
    prompts = [rng.choices(range(llm.spec.vocabulary), k=steps.PROMPT_TOKENS) for _ in range(SEQUENCES)]
    for seed in range(ROUNDS):
        counted = force(llm, DraftShape(6, True, COPY), SEQUENCES)
        llm.generate(
            prompts, SamplingParams(max_tokens=TOKENS, temperature=temperature, seed=seed, ignore_eos=True)
        )
        factor = min(max((1 - counted.acceptance) / (1 - acceptance), 1 / 4), 4)
        # The later rounds take shorter steps, and so average their noise.
        temperature *= factor ** (1 / max(seed - ROUNDS // 2 + 1, 1))
    return temperature


def _token_times(llm: LLM, temperature: float, batches: Sequence[int]) -> list[float]:
    def generate(prompts: list[list[int]], tokens: int) -> None:
        llm.generate(
            prompts, SamplingParams(max_tokens=tokens, temperature=temperature, seed=0, ignore_eos=True)
        )

    return steps.time_cases(generate, llm.spec.vocabulary, batches)[:-1]


def _form_costs(suite: str, label: str, policy: DraftPolicy, batches: Sequence[int]) -> Iterator[Measurement]:
    """As they were timed at start-up."""
    for size in (size for size in batches if size in policy.costs):
        peers: dict[str, float | str] = {"off": policy.costs[size][PLAIN] * 1e3}
        for form, cost in policy.costs[size].items():
            if form.drafts:
                yield Measurement(
                    suite, f"{label}, a round at batch {size}: {describe(form)}", cost * 1e3, peers=peers
                )


def measure(
    suite: str, name: str, config: dict[str, Any], acceptance: float, batches: Sequence[int] = steps.BATCHES
) -> Iterator[Measurement]:
    """Where "auto" makes no 4-bit copy, one is asked for, and the rows say so."""
    gc.collect()
    device = pick_device(None)
    on_gpu = device.type == "cuda"
    loaded = checkpoint.random_checkpoint(config, device, pack=False)
    size, start = torch.cuda.memory_allocated() if on_gpu else 0, time.perf_counter()
    llm, label = LLM(loaded), f"{name} (random weights)"
    ready = (time.perf_counter() - start) * 1e6
    if not (llm.engine.drafting and llm.engine.drafting.copy):
        llm.close()
        llm, label = LLM(loaded, speculate="self"), f'{label}, speculate="self"'
    measured = llm.engine.scheduler.policy
    assert measured is not None
    with llm:
        if on_gpu:
            yield from _form_costs(suite, label, measured, batches)
        temperature = find_temperature(llm, acceptance)
        counted: Counting = narrow(llm, measured, COPY)
        drafted = _token_times(llm, temperature, batches)
        if on_gpu:
            llm.release_cache()
            memory = {"weights as loaded": size, "as run, with the copy": torch.cuda.memory_allocated()}
            yield Measurement(suite, f"{name} (random weights), getting ready", ready, memory=memory)
            if update := time_update(llm, loaded):
                yield Measurement(suite, f"{label}, update_weights", update)
    with LLM(loaded, speculate=False) as plain:
        off = _token_times(plain, temperature, batches)
    label += f", temperature {temperature:.3g}, acceptance {counted.acceptance:.3f}"
    for batch, ours, theirs in zip(batches, drafted, off, strict=True):
        yield Measurement(suite, f"{label}, a token at batch {batch}", ours, peers={"off": theirs})


def default_settings_suite(suite: str) -> Iterator[Measurement]:
    return measure(suite, "llama-3.1-8b", SHAPES["llama-3.1-8b"], ACCEPTANCE)


def main(
    model: str = "llama-3.1-8b",
    acceptance: float = ACCEPTANCE,
    batch: Annotated[list[int] | None, typer.Option(help="Repeatable. By default 1, 8 and 32.")] = None,
) -> None:
    """Print the microseconds a token, and what each form of step costs."""
    need_choice("--model", model, SHAPES)
    check_number("--acceptance", acceptance, 0.5, 0.99)
    show(measure("default-settings", model, SHAPES[model], acceptance, batch or steps.BATCHES))


if __name__ == "__main__":
    typer.run(main)
