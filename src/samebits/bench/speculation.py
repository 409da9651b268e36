"""Tokens a step with speculation, on real weights, and on a GPU the time beside plain decoding.

`python -m samebits.bench.speculation` takes any model, and runs on the CPU too.
"""

import random
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import typer

from samebits import checkpoint
from samebits.bench.policies import force
from samebits.bench.report import Measurement
from samebits.bench.shapes import SHAPES
from samebits.bench.speculation_prompts import PROMPTS
from samebits.bench.steps import BATCHES, PROMPT_TOKENS, REPEATS
from samebits.engine.draft_policy import MODEL, DraftShape
from samebits.engine.request import Completion, SamplingParams
from samebits.llm import LLM
from samebits.models.cache import PAGE_SIZE
from samebits.ops.launch import pick_device
from samebits.speculation import Speculate

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
MAX_TOKENS = 128
STEPS = {
    "no drafts": DraftShape(0),
    "a chain of 4 tokens": DraftShape(3),
    "a chain of 8": DraftShape(7),
    "a chain of 16": DraftShape(15),
}
PAIRS = (
    (SMALL, "auto", None),
    (LARGER, "auto", None),
    (LARGER, SMALL, None),
    (LARGER, SMALL, DraftShape(3, source=MODEL)),
)


class Outcome(NamedTuple):
    task: str
    tokens: int
    steps: int
    time: float  # microseconds a token, prefill included
    plain_time: float | None  # on a GPU

    def __str__(self) -> str:
        return f"{self.task}, {self.tokens} tokens, {self.tokens / self.steps:.2f} a step"


def answer(llm: LLM, prompts: list[str], params: SamplingParams) -> tuple[list[Completion], float]:
    """Answer the prompts one at a time. Also returns the microseconds that it took."""
    asked = [llm.chat_prompt([{"role": "user", "content": prompt}]) for prompt in prompts]
    # The first prompt of each length has its prefill planned, which only one of two engines would pay for.
    for ids in asked:
        llm.generate([[0] * len(ids)], SamplingParams(max_tokens=1))
    start = time.perf_counter()
    answers = [done for ids in asked for done in llm.generate([ids], params)]
    return answers, (time.perf_counter() - start) * 1e6


def measure(
    model: str, speculate: str, params: SamplingParams, form: DraftShape | None = None
) -> Iterator[Outcome]:
    """A `form` is used in every step, whether or not it pays."""
    loaded = checkpoint.load(model, pick_device(None))
    llm = LLM(loaded, speculate=speculate, max_batch=1, cache_tokens=2048)
    if form:
        force(llm, form)
    plain = (
        LLM(loaded, speculate=False, max_batch=1, cache_tokens=2048) if llm.device.type == "cuda" else None
    )
    for engine in (llm, plain) if plain else ():
        answer(engine, ["Hello"], params)
    for task, prompts in PROMPTS.items():
        before = llm.stats().accepted_tokens
        answers, took = answer(llm, prompts, params)
        tokens, plain_time = sum(len(done.token_ids) for done in answers), None
        if plain:
            wanted, plain_took = answer(plain, prompts, params)
            if answers != wanted:
                raise AssertionError(f"speculation changed an answer to a {task} prompt")
            plain_time = plain_took / tokens
        yield Outcome(
            task, tokens, tokens - (llm.stats().accepted_tokens - before), took / tokens, plain_time
        )


def speculation_suite(suite: str) -> Iterator[Measurement]:
    for model, speculate, forced in PAIRS:
        names = " with ".join(name.rpartition("/")[2] for name in (model, speculate))
        names += f", always a chain of {forced.nodes} tokens" if forced else ""
        params = SamplingParams(max_tokens=MAX_TOKENS, seed=0)
        for outcome in measure(model, speculate, params, forced):
            assert outcome.plain_time is not None
            yield Measurement(suite, f"{names}, {outcome}", outcome.time, peers={"plain": outcome.plain_time})


def step_times(
    loaded: checkpoint.Checkpoint,
    forms: Sequence[DraftShape],
    prompt_tokens: int,
    tokens: int,
    speculate: Speculate = "lookup",
) -> tuple[list[float], float]:
    """Microseconds at batch 1 for a step of each form, its drafting included, and with speculation off."""
    rng = random.Random(0)

    def run(llm: LLM, count: int) -> tuple[float, int]:
        prompt, before = rng.choices(range(llm.spec.vocabulary), k=prompt_tokens), llm.stats().accepted_tokens
        start = time.perf_counter()
        llm.generate([prompt], SamplingParams(max_tokens=count, ignore_eos=True))
        return time.perf_counter() - start, count - 1 - (llm.stats().accepted_tokens - before)

    def step_time(llm: LLM) -> float:
        prefill = statistics.median(run(llm, 1)[0] for _ in range(REPEATS))
        runs = [run(llm, tokens) for _ in range(REPEATS)]
        return statistics.median((took - prefill) / steps for took, steps in runs) * 1e6

    cache_tokens = 4 * (prompt_tokens + tokens)
    drafting = LLM(loaded, speculate=speculate, max_batch=1, cache_tokens=cache_tokens)
    times = []
    for form in forms:
        force(drafting, form)
        times.append(step_time(drafting))
    return times, step_time(LLM(loaded, speculate=False, max_batch=1, cache_tokens=cache_tokens))


def futile_times(loaded: checkpoint.Checkpoint, tokens: int) -> Iterator[tuple[int, float, float]]:
    """Each batch size, with microseconds a token for "auto" and for off, where the tokens are pure noise."""
    options = {"max_batch": max(BATCHES), "cache_tokens": 2 * max(BATCHES) * (tokens + PAGE_SIZE)}
    engines = [LLM(loaded, speculate=speculate, **options) for speculate in ("auto", False)]  # type: ignore[arg-type]

    def run(llm: LLM, batch: int) -> float:
        start = time.perf_counter()
        llm.generate([[0]] * batch, SamplingParams(max_tokens=tokens, temperature=1e4, ignore_eos=True))
        return (time.perf_counter() - start) * 1e6 / tokens

    for batch in BATCHES:
        auto, off = zip(*([run(llm, batch) for llm in engines] for _ in range(2)), strict=True)
        yield batch, min(auto), min(off)


def futile_suite(suite: str) -> Iterator[Measurement]:
    for model in ("qwen3-0.6b", "llama-3.2-1b"):
        loaded = checkpoint.random_checkpoint(SHAPES[model], pick_device(None))
        for batch, auto, off in futile_times(loaded, 2 * MAX_TOKENS):
            yield Measurement(suite, f"{model} (random weights), batch {batch}", auto, peers={"plain": off})


def draft_step_suite(suite: str) -> Iterator[Measurement]:
    for model in ("llama-3.2-1b", "llama-3.1-8b"):
        loaded = checkpoint.random_checkpoint(SHAPES[model], pick_device(None))
        times, plain = step_times(loaded, list(STEPS.values()), PROMPT_TOKENS, 2 * MAX_TOKENS)
        for name, drafted in zip(STEPS, times, strict=True):
            yield Measurement(suite, f"{model} (random weights), {name}", drafted, peers={"plain": plain})


def main(
    model: str = SMALL, speculate: str = "auto", max_tokens: int = MAX_TOKENS, temperature: float = 0.0
) -> None:
    """Print the tokens a step for each task, and on a GPU the speed-up."""
    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=0)
    for outcome in measure(model, speculate, params):
        speed_up = f", {outcome.plain_time / outcome.time:.2f}x plain decoding" if outcome.plain_time else ""
        print(f"{outcome}{speed_up}", flush=True)


if __name__ == "__main__":
    typer.run(main)
