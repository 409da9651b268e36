"""How the device's memory is shared between the cache and the steps."""

import torch

from samebits.engine.scoring import SCORED_ROWS
from samebits.models.decoder import activation_bytes
from samebits.models.spec import Spec

# Prompt tokens in one prefill step.
GPU_CHUNK, CPU_CHUNK = 8192, 512
# What a step needs beside the weights and the cache is less than this, or than twice a prefill's activations.
STEP_BYTES = 2 << 30
# The cache takes this share of the GPU memory left after that. On the CPU only the pages used are resident.
GPU_CACHE_SHARE, CPU_CACHE_BYTES = 0.8, 4 << 30


def affordable_pages(spec: Spec, size: int, device: torch.device, reserved: int) -> int:
    """`reserved` is the bytes that are yet to be taken for the slots."""
    if device.type != "cuda":
        return CPU_CACHE_BYTES // size
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
    pages = int((free - reserved - max(STEP_BYTES, 2 * prefill_bytes(spec))) * GPU_CACHE_SHARE) // size
    if pages < 1:
        raise ValueError(
            f"{device} has {free >> 20} MiB free after the weights, too little for a cache; "
            'free some memory, pass quantize="fp8", or set cache_tokens'
        )
    return pages


def prefill_bytes(spec: Spec) -> int:
    scoring = 2 * GPU_CHUNK * spec.hidden + 4 * SCORED_ROWS * spec.vocabulary
    return max(GPU_CHUNK * activation_bytes(spec), scoring) * 9 // 8
