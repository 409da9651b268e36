"""The real model of the tests, seeded prompts, and settings that mix every way of sampling."""

import os
import random

import samebits as sb

# The variable may name a local copy, for a machine with no network.
MODEL = os.environ.get("SAMEBITS_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
STYLES = [
    {},
    {"temperature": 0.8},
    {"temperature": 1.0, "top_k": 20},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.2, "min_p": 0.05, "top_p": 0.95, "top_k": 50},
]


def random_prompts(count, vocabulary, longest):
    rng = random.Random(count)
    return [rng.choices(range(vocabulary), k=rng.randint(1, longest)) for _ in range(count)]


def mixed_params(count, most_tokens):
    rng = random.Random(count)
    return [
        sb.SamplingParams(
            max_tokens=rng.randint(1, most_tokens) if i else most_tokens,
            seed=i,
            **STYLES[(i + 1) % len(STYLES)],
        )
        for i in range(count)
    ]
