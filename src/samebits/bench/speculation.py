"""Tokens a step with speculation, on real weights, and on a GPU the time beside plain decoding.

`python -m samebits.bench.speculation` takes any model, and runs on the CPU too.
"""

import time
from collections.abc import Iterator
from typing import NamedTuple

import typer

from samebits import checkpoint
from samebits.bench.report import Measurement
from samebits.bench.speculation_prompts import PROMPTS
from samebits.engine.request import Completion, SamplingParams
from samebits.llm import LLM, pick_device

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
MAX_TOKENS = 128


class Outcome(NamedTuple):
    task: str
    tokens: int
    steps: int
    time: float  # microseconds a token, prefill included
    plain_time: float | None  # on a GPU

    def __str__(self) -> str:
        return f"{self.task}, {self.tokens} tokens, {self.tokens / self.steps:.2f} a step"


def _answer(llm: LLM, prompts: list[str], params: SamplingParams) -> tuple[list[Completion], float]:
    """One at a time and only once, since a drafter remembers what it has seen. Also the microseconds."""
    asked = [llm.chat_prompt([{"role": "user", "content": prompt}]) for prompt in prompts]
    start = time.perf_counter()
    answers = [done for ids in asked for done in llm.generate([ids], params)]
    return answers, (time.perf_counter() - start) * 1e6


def measure(model: str, speculate: str, params: SamplingParams) -> Iterator[Outcome]:
    loaded = checkpoint.load(model, pick_device(None))
    llm = LLM(loaded, speculate=speculate, max_batch=1, cache_tokens=2048)
    plain = LLM(loaded, max_batch=1, cache_tokens=2048) if llm.device.type == "cuda" else None
    for engine in (llm, plain) if plain else ():
        _answer(engine, ["Hello"], params)
    for task, prompts in PROMPTS.items():
        before = llm.stats().accepted_tokens
        answers, took = _answer(llm, prompts, params)
        tokens, plain_time = sum(len(done.token_ids) for done in answers), None
        if plain:
            wanted, plain_took = _answer(plain, prompts, params)
            if answers != wanted:
                raise AssertionError(f"speculation changed an answer to a {task} prompt")
            plain_time = plain_took / tokens
        yield Outcome(
            task, tokens, tokens - (llm.stats().accepted_tokens - before), took / tokens, plain_time
        )


def speculation_suite(suite: str) -> Iterator[Measurement]:
    for model, speculate in ((SMALL, "auto"), (LARGER, "auto"), (LARGER, SMALL)):
        names = " with ".join(name.rpartition("/")[2] for name in (model, speculate))
        for outcome in measure(model, speculate, SamplingParams(max_tokens=MAX_TOKENS, seed=0)):
            assert outcome.plain_time is not None
            yield Measurement(suite, f"{names}, {outcome}", outcome.time, peers={"plain": outcome.plain_time})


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
