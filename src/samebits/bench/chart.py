"""A bar chart of whole-model step times. Importing this needs matplotlib."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from samebits.bench.results import OURS, Step, StepTable

PANELS = 2  # for the smallest batch sizes
# Okabe and Ito's colours, which the colour-blind can tell apart.
OUR_COLOUR, PEER_COLOURS = "#0072b2", ("#b0b7bf", "#e69f00", "#56b4e9", "#009e73", "#cc79a7", "#d55e00")
INK, FAINT = "#1f2328", "#59636e"
FLOOR: dict[str, Any] = {"color": INK, "linewidth": 1.4, "linestyle": (0, (2, 1))}
GAP = 0.9  # between models, in bars
STYLE: Any = {
    "font.size": 10,
    "text.color": INK,
    "text.parse_math": False,
    "axes.edgecolor": FAINT,
    "xtick.color": FAINT,
    "figure.constrained_layout.w_pad": 0.15,
    "figure.constrained_layout.h_pad": 0.1,
    # The same figures give the same file.
    "svg.hashsalt": OURS,
}


def _group(axes: Axes, step: Step, rows: dict[str, float], colours: dict[str, str]) -> None:
    """One model's bars, at their `rows`, and its floor across them."""
    for engine, time in step.times.items():
        bar = axes.barh(rows[engine], time / 1e3, height=0.86, color=colours[engine])
        axes.bar_label(bar, fmt="%.2f", padding=4, fontweight="bold" if engine == OURS else "normal")
    if step.floor:
        axes.plot([step.floor / 1e3] * 2, [min(rows.values()) - 0.65, max(rows.values()) + 0.65], **FLOOR)


def _figure(table: StepTable) -> Figure:
    batches = sorted({batch for _, batch in table.steps})[:PANELS]
    steps = {key: step for key, step in table.steps.items() if key[1] in batches}
    engines = dict.fromkeys(engine for step in steps.values() for engine in step.times)
    colours = dict(zip(engines, [OUR_COLOUR, *PEER_COLOURS * len(engines)], strict=False))

    rows: dict[str, dict[str, float]] = {}
    height = 0.0
    for model in dict.fromkeys(model for model, _ in steps):
        timed = {engine for (name, _), step in steps.items() if name == model for engine in step.times}
        rows[model] = {e: height + i for i, e in enumerate(e for e in engines if e in timed)}
        height += len(timed) + GAP

    # It has its own white ground, so that it looks the same on a light page and a dark one.
    figure = Figure((9, 2 + 0.22 * height), facecolor="white", layout="constrained")
    figure.suptitle(f"Milliseconds a decode step on {table.card} (less is better)", fontweight="bold")
    panels = figure.subplots(1, len(batches), sharey=True, squeeze=False)[0]
    for axes, batch in zip(panels, batches, strict=True):
        for model in rows:
            if (model, batch) in steps:
                _group(axes, steps[model, batch], rows[model], colours)
        axes.set_title(f"Batch {batch}", loc="left", color=FAINT)
        axes.set(xlim=(0, axes.get_xlim()[1] * 1.1), ylim=(height - GAP, -1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params("y", length=0, pad=8)
    middles = [sum(own.values()) / len(own) for own in rows.values()]
    panels[0].set_yticks(middles, [model.replace(" (", "\n(") for model in rows])

    keys: dict[str, Any] = {engine: Patch(color=colour) for engine, colour in colours.items()}
    if any(step.floor for step in steps.values()):
        keys["memory-bandwidth floor"] = Line2D([], [], **FLOOR)
    figure.legend(keys.values(), keys, loc="outside lower center", ncols=min(len(keys), 5), frameon=False)
    return figure


def draw(table: StepTable, path: Path) -> None:
    """In the format of the path's suffix."""
    with matplotlib.rc_context(STYLE):
        _figure(table).savefig(path, dpi=150, metadata={"Date": None})
