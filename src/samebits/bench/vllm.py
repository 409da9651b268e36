"""vLLM on a whole model: as it comes, in its invariant mode, and with our plugin.

Each engine has a process of its own, because vLLM reads its mode at import and keeps the memory it takes. As
many as fit on the GPU start side by side. They are then timed in turn, while the others are idle.
"""

import contextlib
import itertools
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, cast

from samebits.bench.report import FAILED
from samebits.bench.steps import BATCHES, PROMPT_TOKENS, STEPS, Generate, time_cases
from samebits.bench.traffic import Stream
from samebits.integrations.vllm import WORKER

# Whether the mode is invariant, and its keywords for `vllm.LLM`.
MODES: dict[str, tuple[bool, dict[str, Any]]] = {
    "vLLM": (False, {}),
    "vLLM invariant": (True, {}),
    "vLLM with samebits": (True, {"worker_cls": WORKER}),
}
# vLLM cannot round to int4 as it loads, so its random weights are those of such a checkpoint.
INT4 = "int4-weights"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
GREEDY = {"temperature": 0, "ignore_eos": True, "detokenize": False}
# Room for the largest batch, and for the rounding of its pages.
CACHE_TOKENS = max(BATCHES) * (PROMPT_TOKENS + 2 * STEPS)
# What an engine takes beside its weights and cache: a CUDA context, activations and graphs.
WORKING_BYTES = 4 << 30
# How long an engine may take to start, and again to be timed.
PATIENCE_SECONDS = 600


class Model(NamedTuple):
    source: str | dict[str, Any]  # a Hub id or folder, or the config of one with random weights
    quantize: str | None
    vocabulary: int
    weight_bytes: int
    token_bytes: int  # of cache
    cache_tokens: int = CACHE_TOKENS

    @property
    def cache_bytes(self) -> int:
        return self.cache_tokens * self.token_bytes


def _merged(ours: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    added = {k: ours[k] | v for k, v in given.items() if isinstance(v, dict) and type(ours.get(k)) is dict}
    return ours | given | added


def keywords(model: Model, mode: str, given: dict[str, Any]) -> dict[str, Any]:
    """Those of `vllm.LLM`. One that is `given` replaces ours, or if both are dictionaries is added to it."""
    ours = {
        "skip_tokenizer_init": True,
        "quantization": None if model.quantize in (None, INT4) else "fp8",
        "max_model_len": 2048,
        "max_num_seqs": max(BATCHES),
        # With the cache's size given, the share is only what must be free at the start.
        "kv_cache_memory_bytes": model.cache_bytes,
        "gpu_memory_utilization": 0.01,
        "kernel_config": {"enable_jit_warmup": False},
        "compilation_config": {
            "decode_cudagraph_capture_request_sizes": list(BATCHES),
            "prefill_cudagraph_capture_token_sizes": [],
        },
        **({} if isinstance(model.source, str) else {"load_format": "dummy"}),
        **MODES[mode][1],
    }
    return _merged(ours, given)


def serving_options(max_batch: int, given: dict[str, Any]) -> dict[str, Any]:
    """What `keywords` is given when batches come in every size: vLLM then picks its own graphs."""
    sizes = {"decode_cudagraph_capture_request_sizes": None, "prefill_cudagraph_capture_token_sizes": None}
    return _merged({"max_num_seqs": max_batch, "compilation_config": sizes, "disable_log_stats": True}, given)


def sized_options(batches: Sequence[int], longest: int, given: dict[str, Any]) -> dict[str, Any]:
    """What `keywords` is given for a graph of each of those batch sizes, and sequences of up to `longest`."""
    graphs = {"decode_cudagraph_capture_request_sizes": list(batches)}
    return _merged(
        {"max_num_seqs": max(batches), "max_model_len": longest, "compilation_config": graphs}, given
    )


def _set_up(model: Model, mode: str, folder: str) -> str:
    """Set vLLM's environment, ahead of its import. Returns the Hub id or folder for it to load."""
    os.environ["VLLM_BATCH_INVARIANT"] = str(int(MODES[mode][0]))
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if isinstance(model.source, str):
        return model.source
    config = model.source | ({"quantization_config": GPTQ} if model.quantize == INT4 else {})
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


def start_vllm(model: Model, mode: str, given: dict[str, Any], folder: str) -> Generate:
    source = _set_up(model, mode, folder)
    import vllm

    llm = vllm.LLM(source, **keywords(model, mode, given))

    def generate(prompts: list[list[int]], tokens: int) -> None:
        params = vllm.SamplingParams(max_tokens=tokens, **GREEDY)
        llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)

    return generate


def start_streaming(model: Model, mode: str, given: dict[str, Any], folder: str) -> Stream:
    """The engine of `vllm serve`, with that command's limit on the tokens in a step."""
    source = _set_up(model, mode, folder)
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.inputs import tokens_input
    from vllm.sampling_params import RequestOutputKind
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.async_llm import AsyncLLM

    arguments = AsyncEngineArgs(model=source, **keywords(model, mode, given))
    llm = AsyncLLM.from_engine_args(arguments, usage_context=UsageContext.OPENAI_API_SERVER)
    request_ids = map(str, itertools.count())

    async def stream(prompt: list[int], tokens: int) -> AsyncIterator[int]:
        params = SamplingParams(max_tokens=tokens, output_kind=RequestOutputKind.DELTA, **GREEDY)
        async for update in llm.generate(tokens_input(prompt), params, next(request_ids)):
            yield len(update.outputs[0].token_ids)

    return stream


# Starts an engine, and returns the function that runs it: a `Generate` or a `Stream`.
Start = Callable[[Model, str, dict[str, Any], str], Any]
# Takes that function and the vocabulary's size, warms the engine up, and returns what times it.
Prepare = Callable[[Any, int], Callable[[], list[float]]]


def _prepare_steps(generate: Generate, vocabulary: int) -> Callable[[], list[float]]:
    for batch in BATCHES:
        generate([[batch] * PROMPT_TOKENS] * batch, 2)
    return partial(time_cases, generate, vocabulary)


def _serve(
    pipe: Connection,
    start: Start,
    prepare: Prepare,
    model: Model,
    mode: str,
    given: dict[str, Any],
    folder: str,
) -> None:
    # vLLM starts processes too, and the group holds them all.
    os.setpgrp()
    # Whatever compiles on first use does so now, beside the other engines.
    measure = prepare(start(model, mode, given, folder), model.vocabulary)
    pipe.send("ready")
    pipe.recv()
    pipe.send(measure())
    # Shutting down now would disturb the next engine's timing.
    pipe.poll(None)


class _Engine:
    """One mode's process. If that fails it prints why, and the mode has no figures."""

    def __init__(
        self, start: Start, prepare: Prepare, model: Model, mode: str, given: dict[str, Any]
    ) -> None:
        context = multiprocessing.get_context("spawn")
        self.mode, self.folder = mode, tempfile.TemporaryDirectory()
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(
            target=_serve, args=(theirs, start, prepare, model, mode, given, self.folder.name)
        )
        self.process.start()
        theirs.close()

    def answer(self, since: float) -> Any:
        """The process's next message, or `FAILED` once it has been stopped for giving none."""
        # The pipe alone would not show a death, since vLLM's own processes may hold it open.
        while self.process.is_alive() and time.monotonic() < since + PATIENCE_SECONDS:
            if self.pipe.poll(0.2):
                break
        try:
            message = self.pipe.recv() if self.pipe.poll() else FAILED
        except (EOFError, OSError):
            message = FAILED
        if message == FAILED:
            self.stop()
        print(f"{self.mode}, after {time.monotonic() - since:.0f} s: {message}", file=sys.stderr)
        return message

    def measure(self) -> list[float] | str:
        with contextlib.suppress(OSError):
            self.pipe.send("go")
        return self.answer(time.monotonic())

    def stop(self) -> None:
        if not self.pipe.closed:
            self.pipe.close()
            # A process that has failed gets time to say why.
            self.process.join(5)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(cast(int, self.process.pid), signal.SIGKILL)
            self.process.kill()
            self.process.join()
            self.folder.cleanup()


def time_modes(
    model: Model,
    given: dict[str, Any],
    free_bytes: int,
    start: Start = start_vllm,
    prepare: Prepare = _prepare_steps,
    modes: Sequence[str] = tuple(MODES),
) -> dict[str, list[float] | str]:
    """Each mode's figures, which by default are those of `time_cases`, or `FAILED`."""
    at_once = max(free_bytes // (model.weight_bytes + model.cache_bytes + WORKING_BYTES), 1)
    results: dict[str, list[float] | str] = dict.fromkeys(modes, FAILED)
    for first in range(0, len(modes), at_once):
        with contextlib.ExitStack() as stack:
            since, engines = time.monotonic(), []
            for mode in modes[first : first + at_once]:
                engines.append(_Engine(start, prepare, model, mode, given))
                stack.callback(engines[-1].stop)
            ready = [engine for engine in engines if engine.answer(since) != FAILED]
            results |= {engine.mode: engine.measure() for engine in ready}
    return results
