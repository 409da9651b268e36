"""The engine's parts put together: a pool of pages, a scheduler, a runner, and the loop that joins them."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from samebits.engine import draft_policy, memory
from samebits.engine.drafters import Drafting
from samebits.engine.layout import CachePlan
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
        self._spec, self._weights, self._drafting = spec, weights, drafting
        self._kv_dtype, self._graphs = kv_dtype, graphs
        self.device, on_gpu = weights.embedding.device, weights.embedding.is_cuda
        plan = CachePlan(
            store_spec(spec, kv_dtype), drafting.store if drafting else None, spec.context, max_batch
        )
        if cache_tokens is None:
            reserved = slot_bytes(max_batch, max(max_batch, draft_policy.MAX_TOKENS), spec.vocabulary)
            affordable = memory.affordable_pages(spec, plan.unit_bytes, self.device, reserved)
            pages = min(affordable, plan.most_units)
        else:
            pages = cdiv(cache_tokens, PAGE_SIZE)
        self._layout = plan.lay_out(pages)
        self.context, self.cache_bytes = self._layout.context, self._layout.nbytes
        self._chunk_tokens = memory.GPU_CHUNK if on_gpu else memory.CPU_CHUNK
        self.scheduler = Scheduler(self._layout.pool, max_batch, self._chunk_tokens)
        self.loop = Loop(self.scheduler, self.device)
        self.closed = False
        self.retake_cache()
        if drafting:
            self.scheduler.policy = draft_policy.DraftPolicy(self.context, self.call(self.runner.costs))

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
        waiting = self.loop.unseen + len(s.waiting)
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
        if self._drafting:
            self._drafting.refresh()

    def release_weights(self, refusal: str | None) -> None:
        """After the weights have been emptied, free all that was made from them. Call it within `call`."""
        self.loop.refusal = refusal
        if self._drafting:
            self._drafting.release()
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
                del self._weights, self._drafting
                drop_others()
                self._drop_runner()

        self.loop.worker.check_can_wait()
        for task in self.loop.worker.unfinished():
            task.cancel()
        self.loop.call(free)

    def _drop_runner(self) -> None:
        """The graphs go too, since they hold the cache's addresses."""
        self.loop.runner = None
        self.scheduler.pool.forget()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def _new_runner(self) -> Runner:
        cache = KVCache(self._spec, self._layout.model, self._kv_dtype, self.device)
        decoder, placement = Decoder(self._spec, self._weights, cache, self.context), self._layout.drafter
        drafter = self._drafting.start(placement, self.context) if self._drafting and placement else None
        runner = Runner(
            decoder, drafter, self.scheduler.max_batch, self._chunk_tokens, self.context, self._graphs
        )
        if self.loop.stream is not None:
            # Prefills cut their tensors from this one cached block, or each larger one would add its own.
            torch.empty(memory.prefill_bytes(self._spec), dtype=torch.uint8, device=self.device)
        return runner
