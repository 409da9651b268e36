"""The `samebits` command."""

import json
import sys
from pathlib import Path
from typing import Annotated, Literal

import torch
import typer
from rich.console import Console

from samebits.engine.request import SamplingParams
from samebits.llm import LLM, pick_device
from samebits.ops import linear_rule
from samebits.ops.checks import need_choice
from samebits.ops.launch import Target, target_of

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Quantize = Annotated[
    Literal["fp8", "fp8-weights"] | None, typer.Option(help="Quantise a 16-bit checkpoint as it loads.")
]


@app.callback()
def samebits() -> None:
    """Low-latency LLM decoding that gives the same bits in any batch."""


@app.command()
def generate(
    prompts: Annotated[list[str], typer.Argument(help="One or more prompts, which run as a batch.")],
    model: Annotated[str, typer.Option(help="A Hugging Face Hub id, or a folder.")],
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text itself, with no chat template.")
    ] = False,
    max_tokens: Annotated[int, typer.Option(help="The most tokens to add.")] = SamplingParams.max_tokens,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    top_k: Annotated[int, typer.Option(help="0 keeps every token.")] = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    seed: Annotated[int | None, typer.Option(help="Drawn, and shown, if not given.")] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N. By default the GPU, if any.")
    ] = None,
    dtype: Literal["bfloat16", "float16"] | None = None,
    quantize: Quantize = None,
    kv_dtype: Annotated[
        Literal["fp8", "int8"] | None, typer.Option(help="Store the cache in 8 bits.")
    ] = None,
) -> None:
    """Answer prompts. Each is a user's message if the model has a chat template."""
    params = SamplingParams(
        max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=seed
    )
    llm = LLM(
        model,
        device,
        getattr(torch, dtype) if dtype else None,
        kv_dtype=kv_dtype,
        quantize=quantize,
        max_batch=min(len(prompts), 256),
    )
    if raw or getattr(llm.tokenizer, "chat_template", None) is None:
        completions = llm.generate(prompts, params)
    else:
        completions = llm.chat([[{"role": "user", "content": prompt}] for prompt in prompts], params)
    print(*(completion.text for completion in completions), sep="\n\n", flush=True)
    for index, completion in enumerate(completions):
        if completion.finish_reason == "error":
            raise ValueError(
                f"the logits for prompt {index + 1} were not finite; float16 may have overflowed"
            )
        if temperature and seed is None:
            print(f"seed {completion.seed}", file=sys.stderr)


def _need_gpu(command: str) -> Target:
    target = target_of(pick_device(None))
    if target is None:
        raise ValueError(f"{command} times the GPU kernels, and torch sees no GPU")
    return target


@app.command()
def bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(
            help="linear, linear-batch, linear-formats, linear-unseen, attention, attention-prefill, "
            "attention-sharing, merge, routing, experts, or all."
        ),
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(
            help="A Hub id, a folder, or with random weights llama-3.2-1b, llama-3.1-8b, qwen3-30b-a3b or "
            "gpt-oss-20b. Repeatable."
        ),
    ] = None,
    quantize: Quantize = None,
    json_path: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Also write JSON here.")
    ] = None,
    vllm_options: Annotated[str, typer.Option(help="A JSON object of keywords for vllm.LLM.")] = "{}",
) -> None:
    """Time ops and whole models beside their peers. With no arguments: linear, attention and llama-3.2-1b."""
    from samebits.bench import models, ops, report, timing

    if not suites and not model:
        suites, model = ["linear", "attention"], ["llama-3.2-1b"]
    suites = list(ops.SUITES) if suites == ["all"] else suites or []
    for suite in suites:
        need_choice("suite", suite, ops.SUITES)
    options = json.loads(vllm_options)
    _need_gpu("bench")
    bandwidth = timing.read_bandwidth()
    runs = [(suite, ops.SUITES[suite](suite)) for suite in suites]
    runs += [("model", models.model_suite(name, quantize, options)) for name in model or []]
    measurements: list[report.Measurement] = []
    for suite, run in runs:
        measured = list(run)
        measurements += measured
        Console(width=None if sys.stdout.isatty() else 200).print(report.as_table(suite, measured, bandwidth))
        if json_path is not None:
            json_path.write_text(json.dumps(report.as_json(measurements, bandwidth), indent=1))


@app.command()
def tune(
    output: Annotated[Path, typer.Argument(dir_okay=False, help="Where to write the new linear_table.json.")],
    formats: Annotated[
        list[str] | None, typer.Option("--format", help="Tune only this weight format, and keep the rest.")
    ] = None,
    rows: Annotated[
        list[int] | None, typer.Option(help="Tune only the class of up to this many rows.")
    ] = None,
) -> None:
    """Time the tilings of linear on this GPU, and write the table of the best. No result's bits change."""
    from samebits.bench import tuner

    for form in formats or []:
        need_choice("--format", form, tuner.FORMATS)
    for count in rows or []:
        need_choice("--rows", count, linear_rule.ROW_CLASSES)
    jobs = tuner.plan(formats or list(tuner.FORMATS), rows or linear_rule.ROW_CLASSES, _need_gpu("tune"))
    best = tuner.best_tilings(tuner.measure(jobs))
    output.write_text(tuner.table_text({**linear_rule.table(), **best}))


def main() -> None:
    try:
        app()
    except (ValueError, OSError, torch.OutOfMemoryError) as error:
        sys.exit(f"samebits: {error}")
