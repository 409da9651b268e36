"""How often a drafter is right on real weights, and the time a token beside plain decoding.

`python -m samebits.bench.acceptance` takes any model and drafter, and runs on the CPU too.
"""

from collections.abc import Iterator

import typer

from samebits import checkpoint
from samebits.bench.policies import describe, force
from samebits.bench.report import Measurement, show
from samebits.bench.speculation import MAX_TOKENS, answer
from samebits.bench.speculation_prompts import OPEN_PROMPTS
from samebits.llm import LLM
from samebits.ops.launch import pick_device
from samebits.sampling_params import SamplingParams

MODELS = ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct")
TEMPERATURES, DEPTH = (0.0, 1.0), 3


def measure(suite: str, model: str, speculate: str, max_tokens: int = MAX_TOKENS) -> Iterator[Measurement]:
    """At batch 1, prefill included: with that drafter in every step, and with the default settings."""
    loaded, name = checkpoint.load(model, pick_device(None)), model.rstrip("/").rpartition("/")[2]
    plain, forced, default = (
        LLM(loaded, speculate=choice, max_batch=1, cache_tokens=2048, prefix_cache=False)
        for choice in (False, speculate, "auto")
    )
    assert forced.engine.scheduler.policy is not None
    offered = (form for form in forced.engine.scheduler.policy.costs[1] if form.drafts)
    form = min(offered, key=lambda form: abs(form.depth - DEPTH))
    for llm in (plain, forced, default):
        answer(llm, ["Hello"], SamplingParams(max_tokens=8, temperature=1))
    for temperature in TEMPERATURES:
        params = SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=0)
        for task, prompts in OPEN_PROMPTS.items():
            (want, plain_took), counted = answer(plain, prompts, params), force(forced, form)
            tokens = sum(len(done.token_ids) for done in want)
            for llm in (forced, default):
                before = llm.stats().accepted_tokens
                got, took = answer(llm, prompts, params)
                if got != want:
                    raise AssertionError(f"speculation changed an answer to a {task} prompt")
                steps = tokens - (llm.stats().accepted_tokens - before)
                how = f"{describe(form)}, acceptance {counted.acceptance:.3f}" if llm is forced else "auto"
                case = (
                    f"{name}, {task} at {temperature:g}, {how}, {tokens} tokens, {tokens / steps:.2f} a step"
                )
                yield Measurement(suite, case, took / tokens, peers={"plain": plain_took / tokens})
    for llm in (plain, forced, default):
        llm.close()


def acceptance_suite(suite: str) -> Iterator[Measurement]:
    for model in MODELS:
        yield from measure(suite, model, "self")


def main(model: str = MODELS[0], speculate: str = "self", max_tokens: int = MAX_TOKENS) -> None:
    """Print the acceptance, and the microseconds a token, for each task and temperature."""
    show(measure("acceptance", model, speculate, max_tokens))


if __name__ == "__main__":
    typer.run(main)
