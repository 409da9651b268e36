"""One vLLM engine with the plugin, in a process of its own, since vLLM's invariant mode patches torch."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

from samebits.integrations.vllm import WORKER
from samebits.integrations.vllm.refusals import OUR_FORMATS

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {
    "VLLM_BATCH_INVARIANT": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
ON_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
# Prompts are cut into chunks, requests queue, and decode steps are padded to a graph's size.
SMALL = {
    "max_model_len": 192,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 64,
    "kv_cache_memory_bytes": 128 << 20,
    "gpu_memory_utilization": 0.005,
    "skip_tokenizer_init": True,
    "kernel_config": {"enable_jit_warmup": False},
    "worker_cls": WORKER,
}
FULL_DECODE_GRAPHS = {
    "mode": 0,
    "cudagraph_mode": "FULL_DECODE_ONLY",
    "decode_cudagraph_capture_request_sizes": [1, 4, 16],
}
IN_OUR_FORMATS = {"additional_config": {OUR_FORMATS: True}}
# How many of the likeliest tokens are reported at each position.
TOP = 3
LOG_LINES = 100
PACK_EVERYTHING = "SAMEBITS_TEST_PACK_EVERYTHING"


class Engine:
    """Starts at once, so that several can run side by side. Each of `batches` lists `prompts` by index."""

    def __init__(self, model, device, prompts, tokens, batches=(), packed=False, **options):
        """`options` are vLLM's, and these: a LoRA `adapter`, a model to `reload` before any prompt is run,
        and `packed`, which packs matrices of any size.
        """
        self.folder = tempfile.TemporaryDirectory()
        self.log, self.output = (Path(self.folder.name, name) for name in ("log.txt", "result.json"))
        job = json.dumps([str(model), device.type, prompts, tokens, batches, options])
        command = [sys.executable, "-X", "faulthandler", "-m", __name__, job, self.output]
        environment = os.environ | ENVIRONMENT | (ON_CPU if device.type == "cpu" else {})
        environment |= {PACK_EVERYTHING: "1"} if packed else {}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)

    def result(self, seconds=900):
        """What `_serve` returns. The end of vLLM's log is printed, which pytest shows if the test fails."""
        try:
            status = self.process.wait(seconds)
        finally:
            if self.process.poll() is None:
                # The fault handler then prints where each thread is.
                self.process.send_signal(signal.SIGABRT)
                self.process.wait()
            lines = self.log.read_text(errors="replace").splitlines()
            print(*(line[:400] for line in lines[-LOG_LINES:]), sep="\n")
        assert self.output.exists(), f"vLLM ended with status {status}; its log is in the captured output"
        return json.loads(self.output.read_text())

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        self.folder.cleanup()


def run(*args, **options):
    with Engine(*args, **options) as engine:
        return engine.result()


def _watch(step):
    """How often `step` calls each of our ops, outside CUDA graphs and compiled code, and its head's rows."""
    from samebits.models.layers import context
    from samebits.ops.dispatch import Op

    with (
        mock.patch.object(Op, "call", autospec=True, side_effect=Op.call) as ops,
        mock.patch.object(context, "linear", wraps=context.linear) as linear,
    ):
        step()
    calls = Counter(call.args[0]._name for call in ops.call_args_list)
    calls["fused norms"] = sum(call.kwargs.get("norm") is not None for call in linear.call_args_list)
    return {"calls": +calls, "head_rows": linear.call_args and linear.call_args.args[1].shape[0]}


def _count_graphs():
    """From now on, how many steps run in each of vLLM's graph modes."""
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    counts, dispatch = Counter(), CudaGraphManager.dispatch

    def counted(*args, **options):
        chosen = dispatch(*args, **options)
        counts[chosen.cg_mode.name] += 1
        return chosen

    CudaGraphManager.dispatch = counted
    return counts


def _inspect(model):
    """A rank's matrices in our formats, the plain ones that it has left, and what `load_weights` says."""
    from samebits.integrations.vllm.operands import encoded

    formats = Counter(type(p.weight).__name__ for m in model.modules() for p in encoded(m).values())
    plain = [
        name.split(".")[-2]
        for name, p in model.named_parameters()
        if name.endswith("weight") and p.dim() > 1 and type(p).__name__ != "PackedParameter"
    ]
    refusal = None
    if formats:
        try:
            model.load_weights([])
        except RuntimeError as error:
            refusal = str(error)
    return {"formats": dict(formats), "plain": sorted(set(plain)), "refusal": refusal}


def best_first(pairs):
    """The likeliest of some tokens, each with its log-probability. Ties go to the lower id."""
    return [list(pair) for pair in sorted(pairs, key=lambda pair: (-pair[1], pair[0]))[:TOP]]


def _top(positions):
    return [best_first((token, entry.logprob) for token, entry in at.items()) for at in positions]


def _serve(model, device, prompts, tokens, batches, options):
    started = time.monotonic()
    if device == "cpu":
        from tests.integrations.vllm_on_cpu import OPTIONS

        options = OPTIONS | options
    import vllm
    from vllm.lora.request import LoRARequest

    adapter, reload = options.pop("adapter", None), options.pop("reload", None)
    llm = vllm.LLM(model, **SMALL | options)
    compilation = llm.llm_engine.vllm_config.compilation_config
    print(f"Started in {time.monotonic() - started:.0f} s.", flush=True)
    graphs = _count_graphs()

    def generate(inputs, settings):
        params = [vllm.SamplingParams(detokenize=False, ignore_eos=True, **each) for each in settings]
        requests = [{"prompt_token_ids": ids} for ids in inputs]
        lora = adapter and LoRARequest("adapter", 1, adapter)
        return llm.generate(requests, params, use_tqdm=False, lora_request=lora)

    def complete(indices):
        """Odd prompts are sampled, and answers differ in length so that the batch shrinks."""
        settings = [
            {"max_tokens": tokens - i % 3, "temperature": 0.8 * (i % 2), "seed": i, "logprobs": TOP}
            for i in indices
        ]
        return [request.outputs[0] for request in generate([prompts[i] for i in indices], settings)]

    def answers(done):
        return [[[t, at[t].logprob] for t, at in zip(d.token_ids, d.logprobs, strict=True)] for d in done]

    if reload:
        # Compiled code and graphs have run on the old weights by the time that they are replaced.
        complete([0])
        llm.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
        llm.collective_rpc("reload_weights", kwargs={"weights_path": reload})
        llm.reset_prefix_cache()
    together, apart = complete(range(len(prompts))), []
    for turn, batch in enumerate(batches):
        if turn % 2:
            llm.reset_prefix_cache()
        apart.append(answers(complete(batch)))
    texts = [prompt + list(done.token_ids) for prompt, done in zip(prompts, together, strict=True)]
    scored = generate(texts, [{"max_tokens": 1, "prompt_logprobs": TOP}] * len(texts))
    steps = dict(graphs)
    return {
        "together": answers(together),
        "top": [_top(done.logprobs) for done in together],
        "apart": apart,
        "texts": texts,
        "scores": [
            [at[t].logprob for t, at in zip(text[1:], request.prompt_logprobs[1:], strict=True)]
            for text, request in zip(texts, scored, strict=True)
        ],
        "prompt_top": [_top(request.prompt_logprobs[1:]) for request in scored],
        **_watch(lambda: generate([[1, 2, 3]], [{"max_tokens": 1}])),
        "ranks": llm.apply_model(_inspect),
        "setup": {
            "compile": compilation.mode.name,
            "graphs": compilation.cudagraph_mode.name,
            "breakable": compilation.use_breakable_cudagraph,
            "steps": steps,
            "seconds": round(time.monotonic() - started),
        },
    }


if __name__ == "__mp_main__" and os.environ.get("VLLM_TARGET_DEVICE") == "cpu":
    # This is one of vLLM's worker processes, which needs the stand-ins before it imports the rest of vLLM.
    import tests.integrations.vllm_on_cpu  # noqa: F401

if __name__ in ("__main__", "__mp_main__") and os.environ.get(PACK_EVERYTHING):
    from tests.support.engines import packing_everything

    packing_everything().start()

if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(_serve(*json.loads(sys.argv[1]))))
