"""How `linear` is cut up on a GPU. `samebits tune` measures the alternatives."""

from typing import NamedTuple

from samebits.ops.launch import Target, cdiv


class Problem(NamedTuple):
    rows: int
    n: int
    k: int
    weight_bits: int = 16
    x_bits: int = 16  # as multiplied
    gated: bool = False
    k_major: bool = True
    scale_span: int | None = None  # columns that share a scale, where it changes along K
    prologue: bool = False  # x is normalised or quantised first


class Schedule(NamedTuple):
    segments: int  # the only field that touches bits
    split: str
    block_n: int
    block_m: int
    block_k: int
    warps: int
    stages: int
    before: int = 0  # KiB of weights that a block prefetches ahead of the wait
    after: int = 0  # KiB in all, once past it
    lead: int = 0  # KiB that a block has left to read when it lets the next kernel in
    fused: bool = False  # whether the prologue runs in the same kernel


def segment_length(k: int, segments: int) -> int:
    return k if segments == 1 else cdiv(k, segments * 128) * 128


def timing(problem: Problem, schedule: Schedule) -> tuple[int, int, int]:
    """`before`, `after` and `lead` as the kernel takes them: two columns and a step."""
    span = problem.k if schedule.split == "serial" else segment_length(problem.k, schedule.segments)
    height = schedule.block_n * (schedule.segments if schedule.split == "stacked" else 1)

    def columns(kib: int) -> int:
        return min(kib * 8192 // (height * problem.weight_bits) // 64 * 64, span)

    release_at = (span - columns(schedule.lead)) // schedule.block_k - 1
    return columns(schedule.before), columns(schedule.after), release_at


def choose(problem: Problem, target: Target) -> Schedule:
    segments = 4 if problem.n < 8192 and problem.k >= 1024 else 1
    block_k = problem.scale_span or 128
    if problem.rows <= 8:
        return Schedule(segments, "stacked", 64 // segments, 8, block_k, 4, 3, 32, 32, 32, True)
    if problem.rows <= 64 and segments > 1:
        return Schedule(segments, "spread", 64, 32, block_k, 4, 3, 32, 32, 32)
    return Schedule(segments, "serial", 128, 64, problem.scale_span or 64 * 16 // problem.x_bits, 4, 3)
