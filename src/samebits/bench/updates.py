"""`update_weights` with every tensor of a model, from the same device."""

import statistics
import time
from collections.abc import Sequence

import torch

from samebits.bench.steps import REPEATS
from samebits.checkpoint import Checkpoint
from samebits.checkpoint.assembly import Assembly
from samebits.checkpoint.projections import Reader
from samebits.checkpoint.tensors import RandomTensors
from samebits.llm import LLM


class _Recorded(RandomTensors):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.taken: dict[str, torch.Tensor] = {}

    def take(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        self.taken[name] = super().take(name, shape, dtype)
        return self.taken[name]


def random_tensors(model: Checkpoint) -> dict[str, torch.Tensor]:
    """By their names in a checkpoint, as a trainer would hold them."""
    (names, schemes, _), embedding = model.recipe, model.weights.embedding
    tensors = _Recorded(embedding.device)
    # Only what is read matters, so each layer is dropped for one that exists already.
    assembly = Assembly(names, schemes, Reader(tensors, embedding.device, embedding.dtype, None))
    assembly.weights(lambda layer: model.weights.layers[0])
    return tensors.taken


def time_update(llm: LLM, model: Checkpoint) -> float | None:
    """Microseconds, or None if the tensors do not fit beside the model. The cache is released for them."""
    llm.release_cache()
    times = []
    try:
        tensors = random_tensors(model)
        for _ in range(REPEATS):
            torch.cuda.synchronize()
            start = time.perf_counter()
            llm.update_weights(tensors)
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start) * 1e6)
    except torch.OutOfMemoryError:
        return None
    return statistics.median(times)
