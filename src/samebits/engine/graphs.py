"""CUDA graphs of the decode step, one for each of a few shapes."""

from collections.abc import Callable

import torch

from samebits.engine.pacing import DRAFT_SIZES, MAX_TOKENS

# A step's rows, and the drafts of each.
Shape = tuple[int, int]


def batch_sizes(max_batch: int) -> list[int]:
    """Powers of two, with a size halfway between them from 16 up, and `max_batch` itself."""
    sizes = {1 << i for i in range(max_batch.bit_length())} | {24 << i for i in range(max_batch.bit_length())}
    return [*sorted(size for size in sizes if size < max_batch), max_batch]


def step_shapes(max_batch: int, drafting: bool) -> list[Shape]:
    """Largest first."""
    shapes = [(size, 0) for size in batch_sizes(max_batch)]
    if drafting:
        shapes += [(size, n) for size, _ in shapes for n in DRAFT_SIZES if size * (n + 1) <= MAX_TOKENS]
    return sorted(shapes, key=lambda shape: -shape[0] * (shape[1] + 1))


def capture(
    step: Callable[[int, int], None], shapes: list[Shape], device: torch.device
) -> dict[Shape, torch.cuda.CUDAGraph]:
    """A graph of `step` for each shape. They share their memory, so the largest should come first."""
    graphs = {}
    with torch.cuda.stream(torch.cuda.Stream(device)):
        pool = torch.cuda.graph_pool_handle()
        for shape in shapes:
            graphs[shape] = torch.cuda.CUDAGraph()
            graphs[shape].capture_begin(pool, capture_error_mode="thread_local")
            try:
                step(*shape)
            finally:
                graphs[shape].capture_end()
    return graphs
