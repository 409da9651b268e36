"""One vLLM engine with the plugin, in a process of its own, since vLLM's invariant mode patches torch."""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

from samebits.integrations.vllm import WORKER

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {"VLLM_BATCH_INVARIANT": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
ON_CPU = {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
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
    "compilation_config": {
        "mode": 0,
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "decode_cudagraph_capture_request_sizes": [1, 4, 16],
    },
}


def run(model, device, prompts, tokens, batches, **options):
    """What `_serve` returns. Each of `batches` lists some of the `prompts` by index."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        job = json.dumps([str(model), device.type, prompts, tokens, batches, options])
        command = [sys.executable, "-m", "tests.integrations.vllm_engine", job, result]
        environment = os.environ | ENVIRONMENT | (ON_CPU if device.type == "cpu" else {})
        subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=900)
        return json.loads(result.read_text())


def _count_calls(step):
    from samebits.integrations.vllm import calls, layers, paged

    ops = {"linear": calls, "rms_norm": calls, "experts": layers, "attention": paged}
    spies = {name: mock.patch.object(file, name, wraps=getattr(file, name)) for name, file in ops.items()}
    counters = {name: spy.start() for name, spy in spies.items()}
    step()
    mock.patch.stopall()
    counts = Counter({name: counter.call_count for name, counter in counters.items()})
    counts["swiglu"] = sum(
        call.kwargs["activation"] == "swiglu" for call in counters["linear"].call_args_list
    )
    return +counts


def _serve(model, device, prompts, tokens, batches, options):
    if device == "cpu":
        from tests.integrations.vllm_on_cpu import OPTIONS

        options = OPTIONS | options
    import vllm

    llm = vllm.LLM(model, **SMALL | options)

    def generate(inputs, settings):
        params = [vllm.SamplingParams(detokenize=False, ignore_eos=True, **each) for each in settings]
        return llm.generate([{"prompt_token_ids": ids} for ids in inputs], params, use_tqdm=False)

    def answers(indices):
        """Odd prompts are sampled, and answers differ in length so that the batch shrinks."""
        settings = [
            {"max_tokens": tokens - i % 3, "temperature": 0.8 * (i % 2), "seed": i, "logprobs": 0}
            for i in indices
        ]
        done = [request.outputs[0] for request in generate([prompts[i] for i in indices], settings)]
        return [[[t, at[t].logprob] for t, at in zip(d.token_ids, d.logprobs, strict=True)] for d in done]

    together, apart = answers(range(len(prompts))), []
    for turn, batch in enumerate(batches):
        if turn % 2:
            llm.reset_prefix_cache()
        apart.append(answers(batch))
    texts = [
        prompt + [token for token, _ in answer] for prompt, answer in zip(prompts, together, strict=True)
    ]
    scored = generate(texts, [{"max_tokens": 1, "prompt_logprobs": 0}] * len(texts))
    return {
        "together": together,
        "apart": apart,
        "texts": texts,
        "scores": [
            [at[t].logprob for t, at in zip(text[1:], request.prompt_logprobs[1:], strict=True)]
            for text, request in zip(texts, scored, strict=True)
        ],
        "calls": _count_calls(lambda: generate([[1, 2, 3]], [{"max_tokens": 1}])),
    }


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(_serve(*json.loads(sys.argv[1]))))
