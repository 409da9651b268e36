"""The loop that takes requests to their end, with the host a step ahead of the device."""

import contextlib
import threading
from collections import deque
from collections.abc import Sequence

import torch

from samebits.engine.pages import PagePool
from samebits.engine.request import Request
from samebits.engine.runner import SCORED_ROWS, Pending, Runner
from samebits.engine.scheduler import Scheduler
from samebits.models.cache import PAGE_SIZE, page_bytes
from samebits.models.decoder import Decoder, activation_bytes
from samebits.models.spec import Spec, Weights
from samebits.ops.launch import cdiv

# Prompt tokens in one prefill step.
GPU_CHUNK, CPU_CHUNK = 8192, 512
# What a step needs beside the weights and the cache is less than this, or than twice a prefill's activations.
STEP_BYTES = 2 << 30
# The cache takes this share of the GPU memory left after that. On the CPU only the pages used are resident.
GPU_CACHE_SHARE, CPU_CACHE_BYTES = 0.8, 4 << 30


def _affordable_pages(spec: Spec, size: int, device: torch.device) -> int:
    if device.type != "cuda":
        return CPU_CACHE_BYTES // size
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
    pages = int((free - max(STEP_BYTES, 2 * _prefill_bytes(spec))) * GPU_CACHE_SHARE) // size
    if pages < 1:
        raise ValueError(
            f"{device} has {free >> 20} MiB free after the weights, too little for a cache; "
            'free some memory, pass quantize="fp8", or set cache_tokens'
        )
    return pages


def _prefill_bytes(spec: Spec) -> int:
    scoring = 2 * GPU_CHUNK * spec.hidden + 4 * SCORED_ROWS * spec.vocabulary
    return max(GPU_CHUNK * activation_bytes(spec), scoring) * 9 // 8


class Engine:
    def __init__(
        self,
        spec: Spec,
        weights: Weights,
        max_batch: int,
        cache_tokens: int | None,
        graphs: bool,
        kv_dtype: torch.dtype,
    ) -> None:
        on_gpu, size = weights.embedding.is_cuda, page_bytes(spec, kv_dtype)
        if cache_tokens is None:
            affordable = _affordable_pages(spec, size, weights.embedding.device)
            pages = min(affordable, max_batch * cdiv(spec.context, PAGE_SIZE))
        else:
            pages = cdiv(cache_tokens, PAGE_SIZE)
        self.context = min(spec.context, pages * PAGE_SIZE)
        self.cache_bytes = pages * size
        chunk = GPU_CHUNK if on_gpu else CPU_CHUNK
        self.scheduler = Scheduler(PagePool(pages, PAGE_SIZE), max_batch, chunk)
        decoder = Decoder(spec, weights, pages, self.context, kv_dtype)
        self.runner = Runner(decoder, max_batch, chunk, cdiv(self.context, PAGE_SIZE), graphs)
        self._stream = torch.cuda.Stream(decoder.device) if on_gpu else None
        if self._stream is not None:
            # Prefills cut their tensors from this one cached block, or each larger one would add its own.
            with self._stream:
                torch.empty(_prefill_bytes(spec), dtype=torch.uint8, device=decoder.device)
        self._lookahead = int(on_gpu)
        self._lock = threading.Lock()

    def run(self, requests: Sequence[Request]) -> None:
        """Finish the requests. Callers take turns, and one that is interrupted leaves nothing behind."""
        with self._lock, self._stream or contextlib.nullcontext(), torch.inference_mode():
            try:
                for request in requests:
                    self.scheduler.add(request)
                self._drain()
            finally:
                self.scheduler.clear()

    def _drain(self) -> None:
        in_flight: deque[Pending] = deque()
        while (step := self._send()) or in_flight:
            if step:
                in_flight.append(step)
            if not step or len(in_flight) > self._lookahead:
                for result in in_flight.popleft()():
                    self.scheduler.accept(result)

    def _send(self) -> Pending | None:
        if chunks := self.scheduler.next_prefill():
            return self.runner.prefill(chunks)
        if batch := self.scheduler.next_decode():
            return self.runner.decode(batch)
        return None
