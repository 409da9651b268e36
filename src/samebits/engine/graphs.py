"""CUDA graphs of the decode step, one for each of a few batch sizes."""

from collections.abc import Callable

import torch


def batch_sizes(max_batch: int) -> list[int]:
    """Powers of two, with a size halfway between them from 16 up, and `max_batch` itself."""
    sizes = {1 << i for i in range(max_batch.bit_length())} | {24 << i for i in range(max_batch.bit_length())}
    return [*sorted(size for size in sizes if size < max_batch), max_batch]


def capture(
    step: Callable[[int], None], sizes: list[int], device: torch.device
) -> dict[int, torch.cuda.CUDAGraph]:
    """A graph of `step(size)` for each size. They share their memory, so the largest is captured first."""
    graphs = {}
    with torch.cuda.stream(torch.cuda.Stream(device)):
        pool = torch.cuda.graph_pool_handle()
        for size in sorted(sizes, reverse=True):
            graphs[size] = torch.cuda.CUDAGraph()
            graphs[size].capture_begin(pool, capture_error_mode="thread_local")
            try:
                step(size)
            finally:
                graphs[size].capture_end()
    return graphs
