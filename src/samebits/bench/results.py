"""The whole-model step times in the JSON of one or more runs."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

OURS = "samebits"
_STEP = re.compile(r"(.+), step at batch (\d+)")


@dataclass
class Step:
    """Microseconds, by engine, for those that have a figure."""

    times: dict[str, float] = field(default_factory=dict)
    floor: float | None = None


class StepTable(NamedTuple):
    card: str
    steps: dict[tuple[str, int], Step]  # by model and batch size


def read_run(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None


def _time(value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ValueError(f"a time is {value!r}")
    return float(value)


def _add(run: Any, steps: dict[tuple[str, int], Step], cards: set[str]) -> None:
    if not isinstance(run, dict) or run.get("unit") != "microseconds":
        raise ValueError('it must be an object whose "unit" is "microseconds"')
    for row in run["measurements"]:
        if row["suite"] == "model" and (found := _STEP.fullmatch(row["case"])):
            step = steps.setdefault((found[1], int(found[2])), Step())
            peers = {name: _time(time) for name, time in row["peers"].items() if not isinstance(time, str)}
            step.times |= {OURS: _time(row["time"]), **peers}
            step.floor = step.floor if row["floor"] is None else _time(row["floor"])
            cards.add(str(run["card"]))


def step_table(runs: Mapping[str, Any]) -> StepTable:
    """From runs keyed by their names. Where two have a figure for the same thing, the later one counts."""
    steps: dict[tuple[str, int], Step] = {}
    cards: set[str] = set()
    for name, run in runs.items():
        try:
            _add(run, steps, cards)
        except (KeyError, TypeError, AttributeError, ValueError, OverflowError) as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"{name} is not from samebits bench --json: {reason}") from None
    if not steps:
        raise ValueError(f"there are no model steps to draw in {', '.join(runs)}; --model times them")
    if len(cards) > 1:
        raise ValueError(f"the runs are from {' and '.join(sorted(cards))}; a chart compares on one card")
    return StepTable(cards.pop(), steps)
