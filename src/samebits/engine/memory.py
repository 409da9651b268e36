"""How the device's memory is shared between the cache and the steps."""

import torch

from samebits.engine.layout import CachePlan
from samebits.engine.scoring import SCORED_ROWS
from samebits.models.decoder import activation_bytes
from samebits.models.spec import Spec

# Prompt tokens in one prefill step.
GPU_CHUNK, CPU_CHUNK = 8192, 512
# What a step needs beside the weights and the cache is less than this, or than twice a prefill's activations.
STEP_BYTES = 2 << 30
# The cache takes this share of the GPU memory left after that. On the CPU only the pages used are resident.
GPU_CACHE_SHARE, CPU_CACHE_BYTES = 0.8, 4 << 30
# A 4-bit copy comes out of the rest, until the cache has this share of what the copy leaves.
MOST_CACHE_SHARE = 0.9
# An optional copy leaves the cache at least this much of its size.
LEAST_KEPT = 0.8


def spare_bytes(spec: Spec, device: torch.device, reserved: int) -> int:
    """What a GPU has left once steps have theirs. `reserved` is yet to be taken for the slots."""
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0] - reserved - max(STEP_BYTES, 2 * prefill_bytes(spec))


def cache_bytes(spare: int, copy: int) -> int:
    """The size of a GPU's cache, beside a 4-bit copy of `copy` bytes."""
    return int(min(spare * GPU_CACHE_SHARE, (spare - copy) * MOST_CACHE_SHARE))


def copy_fits(plan: CachePlan, units: int | None, spare: int, copy: int) -> bool:
    """Whether it leaves a cache of the `units` asked for, or else the same context and most of the cache."""
    if units is not None:
        return plan.lay_out(units).nbytes <= cache_bytes(spare, copy)
    beside, alone = (plan.units_in(cache_bytes(spare, size)) for size in (copy, 0))
    if beside < max(alone * LEAST_KEPT, 1):
        return False
    return beside >= alone or plan.lay_out(beside).context == plan.lay_out(alone).context


def prefill_bytes(spec: Spec) -> int:
    scoring = 2 * GPU_CHUNK * spec.hidden + 4 * SCORED_ROWS * spec.vocabulary
    return max(GPU_CHUNK * activation_bytes(spec), scoring) * 9 // 8
