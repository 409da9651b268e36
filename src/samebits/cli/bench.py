"""`samebits bench` and `samebits tune`."""

import json
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from samebits.bench import ops, report, results
from samebits.bench.shapes import SHAPES
from samebits.cli.options import Pack, Quantize
from samebits.ops.checks import need_choice
from samebits.ops.launch import Target, pick_device, target_of
from samebits.ops.linear import choice as linear_choice
from samebits.ops.linear import rule as linear_rule


def _need_gpu(command: str) -> Target:
    target = target_of(pick_device(None))
    if target is None:
        raise ValueError(f"{command} times the GPU kernels, and torch sees no GPU")
    return target


def _chart_writer(path: Path) -> Callable[[dict[str, Any]], None]:
    """It takes the JSON of runs, by name."""
    need_choice("the suffix of --chart", path.suffix.lower(), (".svg", ".png"))
    try:
        from samebits.bench import chart
    except ModuleNotFoundError as error:
        raise ValueError(f"--chart needs {error.name}, which pip install 'samebits[bench]' adds") from error
    return lambda runs: chart.draw(results.step_table(runs), path)


def _run(
    runs: list[tuple[str, Iterator[report.Measurement]]], json_path: Path | None
) -> tuple[dict[str, Any], list[str]]:
    """The JSON, and the suites that failed. Such a one keeps the rows that it had, and the rest still run."""
    from samebits.bench import timing

    bandwidth = None
    if any(suite not in ops.WITHOUT_GPU for suite, _ in runs):
        _need_gpu("bench")
        bandwidth = timing.read_bandwidth()
    measurements: list[report.Measurement] = []
    failed = []
    for suite, run in runs:
        first = len(measurements)
        try:
            for measurement in run:
                measurements.append(measurement)
                if json_path is not None:
                    json_path.write_text(json.dumps(report.as_json(measurements, bandwidth), indent=1))
        except Exception as error:
            # These two are the user's to mend, and say how.
            plain = isinstance(error, ValueError | OSError)
            print(f"samebits: {error}" if plain else traceback.format_exc(), file=sys.stderr)
            failed.append(suite)
        if measured := measurements[first:]:
            table = report.as_table(suite, measured, None if suite in ops.WITHOUT_GPU else bandwidth)
            Console(width=None if sys.stdout.isatty() else 200).print(table)
    return report.as_json(measurements, bandwidth), failed


def bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(help=f"{', '.join(ops.SUITES)}, or all. With --from, more JSON files."),
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(
            help=f"A Hub id, a folder, or with random weights one of {', '.join(SHAPES)}. Repeatable."
        ),
    ] = None,
    quantize: Quantize = None,
    pack: Pack = True,
    json_path: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Also write JSON here.")
    ] = None,
    vllm_options: Annotated[str, typer.Option(help="A JSON object of keywords for vllm.LLM.")] = "{}",
    chart: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Draw the models' step times in this SVG or PNG file.")
    ] = None,
    saved: Annotated[
        list[Path] | None, typer.Option("--from", help="Time nothing, and draw --chart from this saved JSON.")
    ] = None,
) -> None:
    """Time ops and whole models beside their peers. With no arguments: linear, attention and llama-3.2-1b."""
    for option, path in (("--json", json_path), ("--chart", chart)):
        if path is not None and not path.parent.is_dir():
            raise ValueError(f"{option} is {path}, but there is no folder {path.parent}")
    draw = None if chart is None else _chart_writer(chart)
    if saved:
        if draw is None or model or quantize or json_path:
            raise ValueError(
                "--from only draws: it needs --chart, and takes no --model, --quantize or --json"
            )
        draw({str(path): results.read_run(path) for path in [*saved, *map(Path, suites or [])]})
        return

    if not suites and not model:
        suites, model = ["linear", "attention"], ["llama-3.2-1b"]
    suites = list(ops.SUITES) if suites == ["all"] else suites or []
    for suite in suites:
        need_choice("suite", suite, ops.SUITES)
    if draw and not model:
        raise ValueError("--chart draws whole models, so it needs --model or --from")
    from samebits.bench import models

    options = json.loads(vllm_options)
    runs = [(suite, ops.run(suite, options)) for suite in suites]
    runs += [("model", models.model_suite(name, quantize, options, pack)) for name in model or []]
    run, failed = _run(runs, json_path)
    if draw:
        draw({"this run": run})
    if failed:
        sys.exit(f"samebits: these suites failed: {', '.join(failed)}")


def tune(
    output: Annotated[Path, typer.Argument(dir_okay=False, help="Where to write the new linear_table.json.")],
    formats: Annotated[
        list[str] | None, typer.Option("--format", help="Tune only this weight format, and keep the rest.")
    ] = None,
    rows: Annotated[
        list[int] | None,
        typer.Option(help="Tune only the class of up to this many rows. Those above 32 go together."),
    ] = None,
) -> None:
    """Time the tilings of linear on this GPU, and write the table of the best. No result's bits change."""
    from samebits.bench import tuner
    from samebits.bench.linear_case import TUNED

    for form in formats or []:
        need_choice("--format", form, TUNED)
    for count in rows or []:
        need_choice("--rows", count, linear_rule.ROW_CLASSES)
    target = _need_gpu("tune")
    jobs = tuner.plan(formats or TUNED, rows or linear_rule.ROW_CLASSES, target)
    entries = tuner.table_entries(tuner.measure(jobs), target)
    output.write_text(tuner.table_text({**linear_choice.table(), **entries}))
