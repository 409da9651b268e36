"""The CPU back end beside transformers at its default settings, through `generate`. It needs no GPU."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from samebits.bench.report import Measurement
from samebits.bench.speculation import SMALL
from samebits.bench.steps import Generate
from samebits.bench.turns import Case, time_in_turns
from samebits.engine.request import SamplingParams
from samebits.llm import LLM

PEER = "transformers"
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
    """Each case's decode step and its prefill."""
    llm = LLM(model, device="cpu", speculate=False)
    engines: list[Generate] = [
        lambda prompts, tokens: llm.generate(prompts, SamplingParams(max_tokens=tokens, ignore_eos=True)),
        _transformers(model),
    ]
    name = model.rpartition("/")[2]
    for case in cases:
        steps, prefills = time_in_turns(engines, case, llm.spec.vocabulary, clock)
        for label, (ours, theirs) in (
            (f"step at batch {case.batch} after {case.prompt_tokens} tokens", steps),
            (f"prefill of {case.batch} x {case.prompt_tokens}", prefills),
        ):
            yield Measurement(suite, f"{name}, {label}", ours, peers={PEER: theirs})


def cpu_suite(suite: str) -> Iterator[Measurement]:
    return measure(suite, SMALL)
