"""The few shapes that steps are padded to, and their CUDA graphs."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

import torch

from samebits.collector import collector_paused
from samebits.engine.draft_policy import PLAIN, DraftShape
from samebits.ops.attention.rule import SHORT_CONTEXT

Key = TypeVar("Key")
TIMINGS = 2
# From this size, attention is faster for knowing that no sequence is long enough to hold up the rest.
SHORT_BATCH = 32


class Shape(NamedTuple):
    size: int  # in sequences
    form: DraftShape
    short: bool = False  # no sequence is longer than SHORT_CONTEXT
    process: bool = False  # it has the stage that applies penalties: see `DecodeStep.stages`


def shape_of(size: int, form: DraftShape, longest: int) -> Shape:
    return Shape(size, form, form == PLAIN and size >= SHORT_BATCH and longest <= SHORT_CONTEXT)


def batch_sizes(max_batch: int) -> list[int]:
    """Powers of two, with a size halfway between them from 16 up, and `max_batch` itself."""
    sizes = {1 << i for i in range(max_batch.bit_length())} | {24 << i for i in range(max_batch.bit_length())}
    return [*sorted(size for size in sizes if size < max_batch), max_batch]


def step_shapes(max_batch: int, forms: Callable[[int], Iterable[DraftShape]]) -> list[Shape]:
    """Largest first. `forms` gives the drafts that a batch of each size may have."""
    shapes = [Shape(size, form) for size in batch_sizes(max_batch) for form in (PLAIN, *forms(size))]
    shapes += [short for shape in shapes if (short := shape_of(shape.size, shape.form, 0)).short]
    shapes += [shape._replace(process=True) for shape in shapes]
    return sorted(shapes, key=lambda shape: -shape.size * shape.form.nodes)


def capture(
    steps: Mapping[Key, Callable[[], object]], device: torch.device
) -> dict[Key, torch.cuda.CUDAGraph]:
    """A graph of each step. They share their memory, so the largest should come first."""
    graphs = {}
    # Garbage may hold an old graph, and to destroy one during a capture makes the capture fail.
    with collector_paused(), torch.cuda.stream(torch.cuda.Stream(device)):
        pool = torch.cuda.graph_pool_handle()
        for key, step in steps.items():
            graphs[key] = torch.cuda.CUDAGraph()
            graphs[key].capture_begin(pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graphs[key].capture_end()
    return graphs


def time_steps(
    steps: Mapping[Key, Callable[[], object]], prepare: Callable[[], object], device: torch.device
) -> dict[Key, float]:
    """Each step's least time on the device, in milliseconds. `prepare` runs ahead of every one."""
    marks: dict[Key, list[list[torch.cuda.Event]]] = {key: [] for key in steps}
    with torch.cuda.device(device):
        for key, step in [*steps.items()] * TIMINGS:
            prepare()
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            step()
            end.record()
            marks[key].append([start, end])
        torch.cuda.synchronize()
    return {key: min(start.elapsed_time(end) for start, end in pairs) for key, pairs in marks.items()}
