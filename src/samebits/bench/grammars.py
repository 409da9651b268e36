"""Decoding under a JSON schema, beside decoding with none, by the wall clock."""

import random
import string
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from samebits import checkpoint
from samebits.bench.report import Measurement
from samebits.bench.shapes import SHAPES
from samebits.bench.steps import PROMPT_TOKENS, STEPS, Generate
from samebits.bench.turns import Case, time_in_turns
from samebits.llm import LLM
from samebits.ops.launch import pick_device
from samebits.sampling_params import SamplingParams
from samebits.speculation import Speculate

MODEL = "llama-3.1-8b"
CASES = (Case(1, PROMPT_TOKENS, STEPS), Case(8, PROMPT_TOKENS, STEPS))
PLAIN = SamplingParams(temperature=0.8, seed=0)
_RECORD = {
    "summary": {"type": "string", "maxLength": 400},
    "count": {"type": "integer", "minimum": 0, "maximum": 999},
    "mood": {"enum": ["glad", "sad"]},
}
# It is too long to end within a run.
SCHEMA = {
    "type": "array",
    "minItems": 1000,
    "items": {"type": "object", "properties": _RECORD, "required": [*_RECORD], "additionalProperties": False},
}
_PUNCTUATION = ('{"', '":', '",', '"}', '":"', '","', "},", "[{", '\u0120"', "\u0120{")


def with_vocabulary(loaded: checkpoint.Checkpoint) -> checkpoint.Checkpoint:
    """With a made-up byte-level tokenizer of the model's full size, whose last token ends a text."""
    rng, size = random.Random(0), loaded.spec.vocabulary
    pieces = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *_PUNCTUATION])
    while len(pieces) < size - 1:
        word = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9)))
        pieces[rng.choice(("", "\u0120")) + word] = None
    backend = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")
    return replace(loaded, tokenizer=tokenizer, stop_tokens=frozenset([size - 1]))


def measure(suite: str, name: str, llm: LLM, cases: Sequence[Case] = CASES) -> Iterator[Measurement]:
    """A row's label has the share of drafts that were right, with the schema and without."""
    llm.prepare_grammars()
    for case in cases:
        drafts = [[0, 0], [0, 0]]

        def under(params: SamplingParams, counts: list[int]) -> Generate:
            def generate(prompts: list[list[int]], tokens: int) -> None:
                before = llm.stats()
                answers = llm.generate(prompts, replace(params, max_tokens=tokens))
                if any(done.finish_reason != "length" for done in answers):
                    raise RuntimeError("an answer ended before its last step")
                counts[0] += llm.stats().accepted_tokens - before.accepted_tokens
                counts[1] += llm.stats().drafted_tokens - before.drafted_tokens

            return generate

        sides = map(under, (replace(PLAIN, json_schema=SCHEMA), replace(PLAIN, ignore_eos=True)), drafts)
        (constrained, plain), _ = time_in_turns(list(sides), case, llm.spec.vocabulary, time.perf_counter)
        shares = " and ".join(f"{right / made:.0%}" if made else "none" for right, made in drafts)
        accepted = f", {shares} of drafts accepted" if any(made for _, made in drafts) else ""
        yield Measurement(suite, f"{name}, batch {case.batch}{accepted}", constrained, peers={"plain": plain})


def grammar_suite(suite: str) -> Iterator[Measurement]:
    loaded = with_vocabulary(checkpoint.random_checkpoint(SHAPES[MODEL], pick_device(None)))
    modes: dict[str, Speculate] = {"speculation off": False, "default speculation": "auto"}
    for label, speculate in modes.items():
        with LLM(loaded, speculate=speculate, max_batch=8) as llm:
            yield from measure(suite, f"{MODEL} (random weights), {label}", llm)
