"""The offline tuner of `linear`, which writes the table in `samebits.ops.linear_rule`.

Each class of problem has a few shapes. Every candidate tiling is timed on all of them, and the class gets
the one with the lowest geometric mean. Worker processes compile ahead of the timing.
"""

import json
import math
import multiprocessing
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from typing import NamedTuple

import torch

from samebits.bench.linear_case import LinearCase
from samebits.bench.timing import graph_time
from samebits.ops import linear_rule
from samebits.ops.launch import COMPILE_THREADS, Target, cdiv, compile_ahead
from samebits.ops.linear_rule import FEW_ROWS, MIN_HEIGHT, ROW_CLASSES, Problem, Schedule, Tiling

FORMATS = {
    "w16x16": Problem(0, 0, 0),
    "w8x8": Problem(0, 0, 0, 8, 8),
    "w8x16": Problem(0, 0, 0, 8, 16),
    "w4x16": Problem(0, 0, 0, 4, 16),
    "blocks": Problem(0, 0, 0, 8, 8, scale_span=128),
    "kn16": Problem(0, 0, 0, k_major=False),
    "kn8": Problem(0, 0, 0, 8, 8, k_major=False, paired=True),
}
# One shape of each width class is tuned at every row count, and the others at few rows.
SHAPES = ((896, 5120), (2048, 8192), (4096, 4096), (6144, 4096), (7168, 5120), (11008, 4096), (28672, 4096))
SMALL_BATCH_SHAPES = ((1024, 16384), (2048, 2048), (3072, 2048), (4096, 14336), (5120, 13824), (16384, 2048))
# Up to this many rows, a partly filled tile weighs enough to be timed as well.
RAGGED_ROWS = 512

Job = dict[Problem, dict[Tiling, Schedule]]


class Timing(NamedTuple):
    problem: Problem
    tiling: Tiling
    microseconds: float


def _stacked(p: Problem, segments: int) -> Iterator[Tiling]:
    """Tilings for few rows, where the time goes in reading the weights."""
    fewest = p.rows == ROW_CLASSES[0]
    if fewest or p.rows * segments <= 128:
        depths = [(256, 3), (256, 4), (256, 5), (256, 6), (128, 5), (128, 6), *([(512, 5)] if fewest else [])]
        for (depth, stages), prefetch in product(depths, (16, 32, 64) if fewest else (32,)):
            yield Tiling("stacked", MIN_HEIGHT, p.rows, depth, 4, stages, prefetch)


def _unstacked(p: Problem, segments: int, target: Target) -> Iterator[Tiling]:
    """Serial and spread tilings, of which only those that give the GPU a sensible number of blocks."""
    tiles = [(64, 16, 256, 4, 5), (64, 32, 256, 4, 4), (64, 64, 128, 4, 6), (64, 128, 128, 4, 4)]
    tiles += [(128, 64, 128, 4, 4), (128, 128, 128, 8, 5)]
    # These leave no registers for a second accumulator.
    large = [(128, 128, 128, 4, 3), (256, 128, 128, 8, 4), (128, 256, 128, 8, 4)]
    # Describing the operands to the copy engine costs the host more than a small call takes.
    copies = (False,) if p.rows <= FEW_ROWS else (False, True) if p.rows <= RAGGED_ROWS else (True,)
    for split, ways in {"serial": 1, "spread": segments}.items():
        for tile, tma in product(tiles + large if ways == segments else tiles, copies):
            t = Tiling(split, *tile, 0 if p.rows > 256 else 32, tma)
            waves = cdiv(p.n, t.height) * cdiv(p.rows, t.tokens) * ways / target.sms
            fits = t.tokens <= max(p.rows, 16) <= (t.tokens * 4 if t.tokens < 64 else math.inf)
            crowded = waves > 4 and (split == "spread" or t.height * t.tokens < min(64 * p.rows, 8192))
            if fits and waves > 0.3 and not crowded and (split == "serial" or segments > 1):
                yield t


def candidates(p: Problem, target: Target) -> dict[Tiling, Schedule]:
    segments = linear_rule.count_segments(p.n, p.k)
    tilings = [*(_stacked(p, segments) if p.rows <= FEW_ROWS else ()), *_unstacked(p, segments, target)]
    return {tiling: linear_rule.fit(tiling, p, target) for tiling in tilings}


def _compile(trials: Job) -> None:
    """In a worker: fill Triton's cache on disk."""
    with compile_ahead(torch.device("cuda"), threads=1):
        for problem, schedules in trials.items():
            case = LinearCase(problem, filled=False)
            for schedule in set(schedules.values()):
                case.call(0, schedule)


def _trials(base: Problem, row_classes: Iterable[int], target: Target) -> Job:
    trials = {}
    for rows in row_classes:
        schedules = candidates(base._replace(rows=rows), target)
        for count in (rows, rows * 13 // 16) if FEW_ROWS < rows <= RAGGED_ROWS else (rows,):
            trials[base._replace(rows=count)] = schedules
    return trials


def plan(formats: Sequence[str], row_classes: Collection[int], target: Target) -> list[Job]:
    """Jobs, each of whose problems share most of their kernels."""
    jobs = []
    for form, (n, k) in product(formats, SHAPES + SMALL_BATCH_SHAPES):
        base = FORMATS[form]._replace(n=n, k=k, tma=target.arch >= 90 and form not in ("w4x16", "kn8"))
        for group in (ROW_CLASSES[:2], ROW_CLASSES[2:4], ROW_CLASSES[4:] if (n, k) in SHAPES else ()):
            jobs.append(_trials(base, (rows for rows in group if rows in row_classes), target))
    return jobs


def measure(jobs: list[Job]) -> Iterator[Timing]:
    workers = max(COMPILE_THREADS - 1, 1)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for job, _ in zip(jobs, pool.map(_compile, jobs), strict=True):
            for problem, schedules in job.items():
                case = LinearCase(problem)
                times = {
                    s: graph_time(partial(case.call, schedule=s), case.copies, case.calls, 3)
                    for s in set(schedules.values())
                }
                yield from (Timing(problem, tiling, times[s]) for tiling, s in schedules.items())


def best_tilings(timings: Iterable[Timing]) -> dict[str, Tiling]:
    """The winner of each class, among the tilings that ran on all its shapes."""
    logs: dict[str, dict[Tiling, list[float]]] = defaultdict(lambda: defaultdict(list))
    for problem, tiling, microseconds in timings:
        logs[linear_rule.class_of(problem)][tiling].append(math.log(microseconds))
    return {
        key: min((-len(x), sum(x), tiling) for tiling, x in tried.items())[2] for key, tried in logs.items()
    }


def table_text(table: dict[str, Tiling]) -> str:
    """JSON with one entry to a line."""
    table = dict(
        sorted(table.items(), key=lambda item: [w.zfill(10) for w in re.split(r" [nm]<=| ", item[0])])
    )
    return (
        "{\n"
        + ",\n".join(f" {json.dumps(key)}: {json.dumps(entry)}" for key, entry in table.items())
        + "\n}\n"
    )
