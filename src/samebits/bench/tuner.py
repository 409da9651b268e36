"""The offline tuner of `linear`, which writes the table in `samebits.ops.linear_rule`.

Each class of problem has a few shapes. Every candidate tiling is timed on all of them, and the class gets
the one with the lowest geometric mean. Worker processes compile ahead of the timing.
"""

import json
import math
import multiprocessing
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from typing import NamedTuple

import torch

from samebits.bench.linear_case import LinearCase
from samebits.bench.timing import graph_time
from samebits.ops import linear_rule
from samebits.ops.launch import Target, cdiv, compile_ahead, target_of
from samebits.ops.linear_rule import MIN_HEIGHT, ROW_CLASSES, Problem, Schedule, Tiling

FORMATS = {
    "w16x16": Problem(0, 0, 0),
    "w8x8": Problem(0, 0, 0, 8, 8),
    "w8x16": Problem(0, 0, 0, 8, 16),
    "w4x16": Problem(0, 0, 0, 4, 16),
    "blocks": Problem(0, 0, 0, 8, 8, scale_span=128),
    "kn16": Problem(0, 0, 0, k_major=False),
    "kn8": Problem(0, 0, 0, 8, 8, k_major=False),
}
# One shape of each width class is tuned at every row count, and the others where launches are shortest.
SHAPES = ((896, 5120), (2048, 8192), (4096, 4096), (6144, 4096), (7168, 5120), (28672, 4096))
SMALL_BATCH_SHAPES = ((1024, 2048), (2048, 2048), (3072, 2048), (4096, 14336), (16384, 2048))


class Timing(NamedTuple):
    problem: Problem
    tiling: Tiling
    microseconds: float


def _streaming(p: Problem, segments: int) -> Iterator[Tiling]:
    """Tilings for few rows, where the time goes in reading the weights."""
    shapes = [("stacked", MIN_HEIGHT, min(p.rows, 128 // segments))]
    if p.rows * segments == 128 or (p.rows * segments > 128 and p.rows <= 64):
        shapes.append(("stacked", MIN_HEIGHT, 64 // segments))
    if segments > 1 and not p.k_major:
        shapes.append(("serial", MIN_HEIGHT, p.rows))
    for (split, height, tokens), (depth, stages) in product(shapes, ((256, 3), (256, 4), (256, 6), (512, 5))):
        for prefetch in (16, 32, 64) if p.rows == ROW_CLASSES[0] else (32,):
            yield Tiling(split, height, tokens, depth, 4, stages, prefetch)
    if linear_rule.can_reside(p):
        for warps, prefetch in product((4, 8), (0, 64)):
            yield Tiling("resident", MIN_HEIGHT, p.rows, 256, warps, 1, prefetch)


def _multiplying(p: Problem, segments: int, target: Target) -> Iterator[Tiling]:
    """Tilings for many rows, of which only those that give the GPU a sensible number of blocks."""
    tiles = [(64, 32, 4, 8), (64, 64, 4, 6), (64, 128, 4, 4), (128, 64, 4, 4), (128, 128, 8, 5)]
    if segments == 1:
        tiles += [(128, 128, 4, 3), (256, 128, 8, 4), (128, 256, 8, 4)]
    for height, tokens, warps, stages in tiles:
        waves = cdiv(p.n, height) * cdiv(p.rows, tokens) / target.sms
        area = height * tokens
        if (
            tokens <= p.rows
            and (waves > 0.3 or area <= 2048)
            and (waves < 4 or area >= min(128 * p.rows, 8192))
        ):
            # Describing the operands to the copy engine costs the host more than a small call takes.
            yield Tiling("serial", height, tokens, 128, warps, stages, 0 if p.rows > 256 else 16, p.rows > 64)


def candidates(p: Problem, target: Target) -> dict[Tiling, Schedule]:
    segments = linear_rule.count_segments(p.n, p.k)
    tilings = [
        *(_streaming(p, segments) if p.rows <= 64 else ()),
        *(_multiplying(p, segments, target) if p.rows >= 64 else ()),
    ]
    return {tiling: linear_rule.fit(tiling, p, target) for tiling in tilings}


def _compile(trials: dict[Problem, dict[Tiling, Schedule]]) -> None:
    """In a worker: fill Triton's cache on disk."""
    torch.set_num_threads(1)
    with compile_ahead(torch.device("cuda")):
        for problem, schedules in trials.items():
            case = LinearCase(problem, filled=False)
            for schedule in set(schedules.values()):
                case.call(0, schedule)


def measure(formats: Sequence[str]) -> Iterator[Timing]:
    target = target_of(torch.device("cuda"))
    assert target is not None
    jobs = []
    for form, (n, k) in product(formats, SHAPES + SMALL_BATCH_SHAPES):
        base = FORMATS[form]._replace(n=n, k=k, tma=target.arch >= 90 and form != "w4x16")
        for counts in (ROW_CLASSES[:3], ROW_CLASSES[3:]) if (n, k) in SHAPES else (ROW_CLASSES[:1],):
            jobs.append({p: candidates(p, target) for p in (base._replace(rows=rows) for rows in counts)})
    workers = max(torch.get_num_threads() - 1, 1)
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
    return (
        "{\n"
        + ",\n".join(f" {json.dumps(key)}: {json.dumps(entry)}" for key, entry in table.items())
        + "\n}\n"
    )
