"""The offline tuner of `linear`, which writes the table in `samebits.ops.linear.choice`.

Every candidate tiling is timed on a few shapes. A class of few rows gets the one with the lowest geometric
mean over its shapes, and for many rows each tile's costs are fitted to its times. Worker processes compile
ahead of the timing.
"""

import json
import math
import multiprocessing
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch

from samebits.bench.linear_case import LinearCase, problem_of
from samebits.bench.timing import graph_time
from samebits.ops.launch import COMPILE_THREADS, Target, compile_ahead
from samebits.ops.linear import choice
from samebits.ops.linear.choice import FEW_ROWS
from samebits.ops.linear.rule import (
    MIN_COLUMNS,
    MIN_HEIGHT,
    ROW_CLASSES,
    UNSTACKED,
    Problem,
    Schedule,
    Tiling,
)

# At least one of each width class.
SHAPES = (
    (768, 2048), (896, 5120), (1024, 16384), (2048, 2048), (2048, 8192), (3072, 2048), (4096, 4096),
    (4096, 14336), (5120, 13824), (6144, 4096), (7168, 5120), (8192, 1024), (11008, 4096), (16384, 2048),
    (28672, 4096),
)  # fmt: skip
# The row counts that a tile's costs are fitted to.
MANY_ROWS = (64, 128, 256, 512, 1024, 4096)

Job = dict[Problem, dict[Tiling, Schedule]]


class Timing(NamedTuple):
    problem: Problem
    tiling: Tiling
    microseconds: float


def _tilings_for_few(p: Problem) -> Iterator[Tiling]:
    fewest = p.rows == ROW_CLASSES[0]
    if p.rows * p.segments <= 128:
        depths = [(128, 5), (128, 6), (128, 8), (256, 3), (256, 4), (256, 5), (256, 6), (512, 5)]
        for (depth, stages), prefetch in product(depths, (16, 32, 64) if fewest else (32,)):
            yield Tiling("stacked", MIN_HEIGHT, p.rows, depth, 4, stages, prefetch)
    if p.segments > 1:
        for split, (depth, stages) in product(UNSTACKED, [(128, 4), (256, 4), (256, 5), (256, 7), (512, 4)]):
            yield Tiling(split, MIN_HEIGHT, max(p.rows, MIN_COLUMNS), depth, 4, stages, 32)


def _tilings_for_many(p: Problem, target: Target) -> Iterator[Tiling]:
    """Without those that leave the GPU nearly empty, or flood it with small blocks."""
    for t in choice.tilings_for_many(p, target):
        load = choice.load_of(t, p, target)
        if load >= 0.25 and (load <= 4.5 or t.height * t.tokens >= min(64 * p.rows, 8192)):
            yield t


def candidates(p: Problem, target: Target) -> dict[Tiling, Schedule]:
    tilings = _tilings_for_few(p) if p.rows <= FEW_ROWS else _tilings_for_many(p, target)
    return {tiling: choice.schedule_of(tiling, p, target) for tiling in tilings}


def _compile(trials: Job) -> None:
    """In a worker: fill Triton's cache on disk."""
    with compile_ahead(torch.device("cuda"), threads=1):
        for problem, schedules in trials.items():
            case = LinearCase(problem, filled=False)
            for schedule in set(schedules.values()):
                case.call(0, schedule)


def plan(formats: Sequence[str], row_classes: Collection[int], target: Target) -> list[Job]:
    """Jobs, each of whose problems share most of their kernels. The classes of many rows go together."""
    groups = [[rows] for rows in row_classes if rows <= FEW_ROWS]
    if max(row_classes) > FEW_ROWS:
        groups.append(list(MANY_ROWS))
    jobs = []
    for form, (n, k), group in product(formats, SHAPES, groups):
        base = problem_of(form, n, k)
        base = base._replace(tma=target.arch >= 90 and base.loader.tma)
        jobs.append({p: candidates(p, target) for p in (base._replace(rows=rows) for rows in group)})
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


def _best_tilings(timings: Iterable[Timing]) -> dict[str, Tiling]:
    """The winner of each class, among the tilings that ran on all its shapes."""
    logs: dict[str, dict[Tiling, list[float]]] = defaultdict(lambda: defaultdict(list))
    for problem, tiling, microseconds in timings:
        logs[choice.class_key(problem)][tiling].append(math.log(microseconds))
    return {
        key: min((-len(x), sum(x), tiling) for tiling, x in tried.items())[2] for key, tried in logs.items()
    }


def _fit_costs(work: np.ndarray, times: np.ndarray) -> list[float]:
    """By least squares of the relative errors, with no negative cost, which would mislead on other shapes."""
    shares, costs = work / times[:, None], np.zeros(work.shape[1])
    while True:
        costs[:] = np.linalg.lstsq(shares, np.ones_like(times), rcond=None)[0].round(3)
        if costs.min() >= 0:
            return np.abs(costs).tolist()
        shares[:, np.argmin(costs * np.linalg.norm(shares, axis=0))] = 0


def _tile_costs(timings: Iterable[Timing], target: Target) -> dict[str, list[float]]:
    seen = defaultdict(list)
    for problem, tiling, microseconds in timings:
        work = choice.work_of(tiling, problem, target)
        seen[choice.tile_key(tiling, problem)].append((work, microseconds))
    return {key: _fit_costs(*map(np.array, zip(*pairs, strict=True))) for key, pairs in seen.items()}


def table_entries(timings: Iterable[Timing], target: Target) -> dict[str, Sequence[Any]]:
    timings = list(timings)
    few, many = ([t for t in timings if (t.problem.rows > FEW_ROWS) == side] for side in (False, True))
    return {**_best_tilings(few), **_tile_costs(many, target)}


def table_text(table: Mapping[str, Sequence[Any]]) -> str:
    """JSON with one entry to a line."""
    keys = sorted(table, key=lambda key: re.sub(r"\d+", lambda number: number[0].zfill(10), key))
    return "{\n" + ",\n".join(f" {json.dumps(key)}: {json.dumps(table[key])}" for key in keys) + "\n}\n"
