"""The CPU back end beside transformers at its default settings, through `generate`. It needs no GPU.

`python -m samebits.bench.cpu` takes any model, and prints milliseconds.
"""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import typer
from transformers import AutoModelForCausalLM

from samebits.bench.report import Measurement
from samebits.bench.speculation import SMALL
from samebits.bench.steps import REPEATS, Generate
from samebits.engine.request import SamplingParams
from samebits.llm import LLM

PEER = "transformers"


class Case(NamedTuple):
    batch: int
    prompt_tokens: int
    steps: int = 32


CASES = (Case(1, 16), Case(8, 16), Case(1, 400))


def _transformers(model: str) -> Generate:
    peer: Any = AutoModelForCausalLM.from_pretrained(model)

    def generate(prompts: list[list[int]], tokens: int) -> None:
        ids = torch.tensor(prompts)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        peer.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)

    return generate


def measure(
    suite: str, model: str, cases: Sequence[Case] = CASES, clock: Callable[[], float] = time.perf_counter
) -> Iterator[Measurement]:
    """Each case's decode step and its prefill. The engines take turns, so that other load falls on both."""
    llm, rng = LLM(model, device="cpu"), random.Random(0)
    engines: list[Generate] = [
        lambda prompts, tokens: llm.generate(prompts, SamplingParams(max_tokens=tokens, ignore_eos=True)),
        _transformers(model),
    ]

    def run(generate: Generate, case: Case, tokens: int) -> float:
        prompts = [rng.choices(range(llm.spec.vocabulary), k=case.prompt_tokens) for _ in range(case.batch)]
        start = clock()
        generate(prompts, tokens)
        return (clock() - start) * 1e6

    def best(case: Case, tokens: int) -> list[float]:
        rounds = [[run(generate, case, tokens) for generate in engines] for _ in range(REPEATS)]
        return [min(times) for times in zip(*rounds, strict=True)]

    name = model.rpartition("/")[2]
    for case in cases:
        prefills, wholes = best(case, 1), best(case, case.steps + 1)
        steps = [(whole - prefill) / case.steps for whole, prefill in zip(wholes, prefills, strict=True)]
        for label, (ours, theirs) in (
            (f"step at batch {case.batch} after {case.prompt_tokens} tokens", steps),
            (f"prefill of {case.batch} x {case.prompt_tokens}", prefills),
        ):
            yield Measurement(suite, f"{name}, {label}", ours, peers={PEER: theirs})


def cpu_suite(suite: str) -> Iterator[Measurement]:
    return measure(suite, SMALL)


def main(model: str = SMALL, one_thread: bool = False) -> None:
    """With --one-thread the clock is the process's CPU time, which other programs disturb less."""
    if one_thread:
        torch.set_num_threads(1)
    for m in measure("cpu", model, clock=time.process_time if one_thread else time.perf_counter):
        peer = float(m.peers[PEER])
        print(f"{m.case}: {m.time / 1e3:.1f} ms, {PEER} {peer / 1e3:.1f} ms, {m.ratio:.2f}x", flush=True)


if __name__ == "__main__":
    typer.run(main)
