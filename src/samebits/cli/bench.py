"""`samebits bench` and `samebits tune`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from samebits.cli.options import Quantize
from samebits.llm import pick_device
from samebits.ops import linear_rule
from samebits.ops.checks import need_choice
from samebits.ops.launch import Target, target_of


def _need_gpu(command: str) -> Target:
    target = target_of(pick_device(None))
    if target is None:
        raise ValueError(f"{command} times the GPU kernels, and torch sees no GPU")
    return target


def bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(
            help="linear, linear-batch, linear-formats, linear-unseen, attention, attention-prefill, "
            "attention-sharing, merge, routing, experts, draft-step, speculation, or all."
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
