"""vLLM on a whole model: as it comes, in its invariant mode, and with our plugin.

Each engine has a process of its own, because vLLM reads its mode at import and keeps the memory it takes. As
many as fit on the GPU start side by side. They are then timed in turn, while the others are idle.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, cast

from samebits.bench.report import FAILED
from samebits.bench.steps import BATCHES, PROMPT_TOKENS, STEPS, Generate, time_cases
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


def keywords(model: Model, mode: str, given: dict[str, Any]) -> dict[str, Any]:
    """Those of `vllm.LLM`. One that is `given` replaces ours, or if both are dictionaries is added to it."""
    ours = {
        "skip_tokenizer_init": True,
        "quantization": None if model.quantize in (None, INT4) else "fp8",
        "max_model_len": 2048,
        "max_num_seqs": max(BATCHES),
        # With the cache's size given, the share is only what must be free at the start.
        "kv_cache_memory_bytes": CACHE_TOKENS * model.token_bytes,
        "gpu_memory_utilization": 0.01,
        "kernel_config": {"enable_jit_warmup": False},
        "compilation_config": {
            "decode_cudagraph_capture_request_sizes": list(BATCHES),
            "prefill_cudagraph_capture_token_sizes": [],
        },
        **({} if isinstance(model.source, str) else {"load_format": "dummy"}),
        **MODES[mode][1],
    }
    merged = {k: ours[k] | v for k, v in given.items() if isinstance(v, dict) and type(ours.get(k)) is dict}
    return ours | given | merged


def start_vllm(model: Model, mode: str, given: dict[str, Any], folder: str) -> Generate:
    os.environ["VLLM_BATCH_INVARIANT"] = str(int(MODES[mode][0]))
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    import vllm

    if not isinstance(model.source, str):
        config = model.source | ({"quantization_config": GPTQ} if model.quantize == INT4 else {})
        Path(folder, "config.json").write_text(json.dumps(config))
    llm = vllm.LLM(model.source if isinstance(model.source, str) else folder, **keywords(model, mode, given))

    def generate(prompts: list[list[int]], tokens: int) -> None:
        params = vllm.SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False)
        llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)

    return generate


Start = Callable[[Model, str, dict[str, Any], str], Generate]


def _serve(
    pipe: Connection, start: Start, model: Model, mode: str, given: dict[str, Any], folder: str
) -> None:
    # vLLM starts processes too, and the group holds them all.
    os.setpgrp()
    generate = start(model, mode, given, folder)
    # Whatever compiles on first use does so now, beside the other engines.
    for batch in BATCHES:
        generate([[batch] * PROMPT_TOKENS] * batch, 2)
    pipe.send("ready")
    pipe.recv()
    pipe.send(time_cases(generate, model.vocabulary))
    # Shutting down now would disturb the next engine's timing.
    pipe.poll(None)


class _Engine:
    """One mode's process. If that fails it prints why, and the mode has no figures."""

    def __init__(self, start: Start, model: Model, mode: str, given: dict[str, Any]) -> None:
        context = multiprocessing.get_context("spawn")
        self.mode, self.folder = mode, tempfile.TemporaryDirectory()
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(
            target=_serve, args=(theirs, start, model, mode, given, self.folder.name)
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
    model: Model, given: dict[str, Any], free_bytes: int, start: Start = start_vllm
) -> dict[str, list[float] | str]:
    """Each mode's `time_cases`, or `FAILED`."""
    at_once = max(free_bytes // (model.weight_bytes + CACHE_TOKENS * model.token_bytes + WORKING_BYTES), 1)
    results: dict[str, list[float] | str] = dict.fromkeys(MODES, FAILED)
    for first in range(0, len(MODES), at_once):
        with contextlib.ExitStack() as stack:
            since, engines = time.monotonic(), []
            for mode in list(MODES)[first : first + at_once]:
                engines.append(_Engine(start, model, mode, given))
                stack.callback(engines[-1].stop)
            ready = [engine for engine in engines if engine.answer(since) != FAILED]
            results |= {engine.mode: engine.measure() for engine in ready}
    return results
