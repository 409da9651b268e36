"""The engine's parts put together: a pool of pages, a scheduler, a runner, and the loop that joins them."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from samebits.engine import memory
from samebits.engine.draft_policy import MAX_TOKENS
from samebits.engine.drafters.plan import Drafting
from samebits.engine.layout import SPARE_SLOTS, CachePlan
from samebits.engine.loop import Loop
from samebits.engine.runner import Runner
from samebits.engine.scheduler import Scheduler
from samebits.engine.slots import slot_bytes
from samebits.models.cache import PAGE_SIZE, KVCache, store_spec
from samebits.models.decoder import Decoder
from samebits.models.spec import Spec, Weights
from samebits.ops.launch import cdiv

T = TypeVar("T")
CLOSED = "this LLM has been closed"


class Stats(NamedTuple):
    """Sequences and pages now, then counts since the start."""

    running: int
    waiting: int
    pages: int  # the cache's size, in pages of every layer
    free_pages: int  # how much of that is blank, or holds a prefix that nobody is using
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0


class Engine:
    def __init__(
        self,
        spec: Spec,
        weights: Weights,
        max_batch: int,
        cache_tokens: int | None,
        graphs: bool,
        kv_dtype: torch.dtype,
        drafting: Drafting | None = None,
    ) -> None:
        self._spec, self._weights, self.drafting = spec, weights, drafting
        self._kv_dtype, self._graphs = kv_dtype, graphs
        self.device, on_gpu = weights.embedding.device, weights.embedding.is_cuda
        plan = CachePlan(
            store_spec(spec, kv_dtype),
            drafting.store if drafting else None,
            spec.context,
            max_batch,
            SPARE_SLOTS if drafting else 0,
        )
        self._layout = plan.lay_out(self._cache_pages(plan, cache_tokens))
        self.context, self.cache_bytes = self._layout.context, self._layout.nbytes
        self._chunk_tokens = memory.GPU_CHUNK if on_gpu else memory.CPU_CHUNK
        self.scheduler = Scheduler(self._layout.pool, max_batch, self._chunk_tokens)
        self.loop = Loop(self.scheduler, self.device)
        self.closed = False
        self.retake_cache()
        if drafting:
            self.scheduler.policy = self.call(self.runner.draft_policy)

    @property
    def runner(self) -> Runner:
        return self.loop.need_runner()

    def call(self, function: Callable[[], T]) -> T:
        """As `Loop.call`, unless the engine has been closed by the time that its turn comes."""

        def checked() -> T:
            if self.closed:
                raise RuntimeError(CLOSED)
            return function()

        return self.loop.call(checked)

    def stats(self) -> Stats:
        s = self.scheduler
        waiting = self.loop.unseen + len(s.waiting) + len(s.parked)
        return Stats(len(s.running), waiting, s.pool.pages, s.pool.free, **dict(s.counts))

    def release_cache(self) -> None:
        self.call(self._drop_runner)

    def retake_cache(self) -> None:
        def retake() -> None:
            if not self._weights.layers:
                raise RuntimeError(self.loop.refusal)
            self.loop.runner = self.loop.runner or self._new_runner()

        self.call(retake)

    def recapture(self) -> None:
        """After weights have moved. Call it within `call`. The cache is emptied."""
        if self.loop.runner is not None:
            self._drop_runner()
            self.loop.runner = self._new_runner()

    def refresh_drafter(self) -> None:
        """After the weights' values have changed. Call it within `call`."""
        if self.drafting and self.drafting.copy:
            self.drafting.copy.refresh()

    def release_weights(self, refusal: str | None) -> None:
        """After the weights have been emptied, free all that was made from them. Call it within `call`."""
        self.loop.refusal = refusal
        if self.drafting and self.drafting.copy:
            self.drafting.copy.release()
        self._drop_runner()

    def restore_weights(self) -> None:
        """Undo `release_weights`, after the weights have been filled again. Call it within `call`."""
        self.loop.refusal = None
        self.loop.runner = self._new_runner()

    def close(self, drop_others: Callable[[], None]) -> None:
        """Cancel every task, and free the memory that is left once the owner has dropped its own share."""

        def free() -> None:
            if not self.closed:
                self.closed, self.loop.refusal = True, CLOSED
                del self._weights, self.drafting
                drop_others()
                self._drop_runner()

        self.loop.worker.check_can_wait()
        for task in self.loop.worker.unfinished():
            task.cancel()
        self.loop.call(free)

    def _cache_pages(self, plan: CachePlan, cache_tokens: int | None) -> int:
        """The cache's size. An optional 4-bit copy is dropped here if it cannot pay or does not fit."""
        asked, drafting = cache_tokens and cdiv(cache_tokens, PAGE_SIZE), self.drafting or Drafting()
        if self.device.type != "cuda":
            return asked or max(plan.units_in(memory.CPU_CACHE_BYTES), 1)
        reserved = slot_bytes(plan.max_batch, max(plan.max_batch, MAX_TOKENS), self._spec.vocabulary)
        spare = memory.spare_bytes(self._spec, self.device, reserved)
        copy = drafting.copy.nbytes if drafting.copy else 0
        # Without graphs a pass takes the host's time, however few bytes it reads.
        if drafting.optional_copy and not (self._graphs and memory.copy_fits(plan, asked, spare, copy)):
            drafting.copy, copy = None, 0
        pages = asked or plan.units_in(memory.cache_bytes(spare, copy))
        if pages < 1:
            free = torch.cuda.mem_get_info(self.device)[0] - copy
            raise ValueError(
                f"{self.device} has {max(free, 0) >> 20} MiB free after the weights, too little for a cache; "
                'free some memory, pass quantize="fp8", or set cache_tokens'
            )
        return pages

    def _drop_runner(self) -> None:
        """The graphs go too, since they hold the cache's addresses."""
        self.loop.runner = None
        self.scheduler.pool.forget()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def _new_runner(self) -> Runner:
        if self.drafting and self.drafting.copy:
            # Rounding needs memory that the cache is about to take.
            self.drafting.copy.weights()
        cache = KVCache(self._spec, self._layout.model, self._kv_dtype, self.device)
        decoder = Decoder(self._spec, self._weights, cache, self.context)
        drafters = self.drafting.drafters(decoder, self._layout.drafter) if self.drafting else []
        runner = Runner(
            decoder, drafters, self.scheduler.max_batch, self._chunk_tokens, self.context, self._graphs
        )
        if self.loop.stream is not None:
            # Prefills cut their tensors from this one cached block, or each larger one would add its own.
            torch.empty(memory.prefill_bytes(self._spec), dtype=torch.uint8, device=self.device)
        return runner
