"""The HTTP server on loopback beside `LLM.generate` on the same engine, by the wall clock."""

import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from samebits import checkpoint
from samebits.bench import http_client
from samebits.bench.report import Measurement
from samebits.bench.shapes import SHAPES
from samebits.bench.turns import Case, time_in_turns
from samebits.engine.request import SamplingParams
from samebits.llm import LLM
from samebits.ops.launch import pick_device
from samebits.server.app import create_app
from samebits.server.listen import in_background

MODEL, PEER = "llama-3.2-1b", "LLM"
CASES = (Case(1, 128, 256), Case(8, 128, 256))
# Whether each kind of answer is a stream.
ANSWERS = {"whole": False, "streamed": True}


def with_words(loaded: checkpoint.Checkpoint) -> checkpoint.Checkpoint:
    """With a made-up word for each token, since turning tokens into text is part of a server's work."""
    words = Tokenizer(WordLevel({f"w{token}": token for token in range(loaded.spec.vocabulary)}, "w0"))
    return replace(loaded, tokenizer=PreTrainedTokenizerFast(tokenizer_object=words))


@contextlib.contextmanager
def _client_of(llm: LLM) -> Iterator[subprocess.Popen[str]]:
    with in_background(create_app(llm, MODEL)) as (port, _):
        command = [sys.executable, "-I", http_client.__file__, str(port)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as client:
            yield client


def _ask(client: subprocess.Popen[str], stream: bool, prompts: list[list[int]], tokens: int) -> list[str]:
    assert client.stdin and client.stdout
    settings = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": stream}
    print(json.dumps([{"prompt": prompt, **settings} for prompt in prompts]), file=client.stdin, flush=True)
    if not (texts := client.stdout.readline()):
        raise RuntimeError("the HTTP client failed, and has printed why")
    return json.loads(texts)


def measure(suite: str, name: str, llm: LLM, cases: Sequence[Case] = CASES) -> Iterator[Measurement]:
    """A request for each prompt, all at once, beside one `generate` of them all."""

    def generate(prompts: list[list[int]], tokens: int) -> list[str]:
        params = SamplingParams(max_tokens=tokens, ignore_eos=True)
        return [done.text for done in llm.generate(prompts, params)]

    with _client_of(llm) as client:
        served = {kind: partial(_ask, client, stream) for kind, stream in ANSWERS.items()}
        for case in cases:
            prompts = [[row] * case.prompt_tokens for row in range(case.batch)]
            want = generate(prompts, min(case.steps, 32))
            for kind, ask in served.items():
                if ask(prompts, min(case.steps, 32)) != want:
                    raise RuntimeError(f"the server's {kind} answers are not those of generate")
            times = time_in_turns([generate, *served.values()], case, llm.spec.vocabulary, time.perf_counter)
            for figure, (direct, *ours) in zip(("each later token", "first token"), times, strict=True):
                for kind, took in zip(served, ours, strict=True):
                    label = f"{name}, {case.batch} at once, {kind}, {figure}"
                    yield Measurement(suite, label, took, peers={PEER: direct})


def server_suite(suite: str) -> Iterator[Measurement]:
    loaded = with_words(checkpoint.random_checkpoint(SHAPES[MODEL], pick_device(None)))
    llm = LLM(loaded, speculate=False)
    try:
        yield from measure(suite, f"{MODEL} (random weights)", llm)
    finally:
        # The app can outlive its server, and later suites need the memory.
        llm.release_cache()
