"""A decode step with every penalty, beside the same step with none."""

import time
from collections.abc import Iterator
from dataclasses import replace

from samebits import checkpoint
from samebits.bench.report import Measurement
from samebits.bench.shapes import SHAPES
from samebits.bench.steps import BATCHES, PROMPT_TOKENS, STEPS, Generate
from samebits.bench.turns import Case, time_in_turns
from samebits.llm import LLM
from samebits.ops.launch import pick_device
from samebits.sampling_params import SamplingParams

PLAIN = SamplingParams(temperature=0.8, seed=0, ignore_eos=True)
PENALISED = replace(
    PLAIN,
    presence_penalty=0.5,
    frequency_penalty=0.5,
    repetition_penalty=1.1,
    logit_bias={token: -1 - token / 100 for token in range(100)},
)


def step_times(llm: LLM, case: Case) -> list[float]:
    """Microseconds for a step with penalties, and for one without."""

    def under(params: SamplingParams) -> Generate:
        return lambda prompts, tokens: llm.generate(prompts, replace(params, max_tokens=tokens))

    return time_in_turns([under(PENALISED), under(PLAIN)], case, llm.spec.vocabulary, time.perf_counter)[0]


def penalties_suite(suite: str) -> Iterator[Measurement]:
    model = "llama-3.1-8b"
    loaded = checkpoint.random_checkpoint(SHAPES[model], pick_device(None))
    with LLM(loaded, speculate=False) as llm:
        for batch in BATCHES:
            penalised, plain = step_times(llm, Case(batch, PROMPT_TOKENS, STEPS))
            case = f"{model} (random weights), batch {batch}"
            yield Measurement(suite, case, penalised, peers={"plain": plain})
