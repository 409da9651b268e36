"""What the engine's thread does: it takes jobs to their end, with the host a step ahead of the device."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, TypeVar

import torch

from samebits.cpu.openmp import release_workers
from samebits.engine.job import Job, detached
from samebits.engine.request import Request
from samebits.engine.runner import AwaitingMasks, Runner
from samebits.engine.scheduler import Pending, Prefill, Scheduler
from samebits.engine.worker import Task, Worker

T = TypeVar("T")
# While the only requests left wait for their masks, the inbox is looked at this often.
POLL_SECONDS = 0.001


class _Call(Task):
    """A function that has the device to itself."""

    def __init__(self, loop: "Loop", function: Callable[[], Any]) -> None:
        super().__init__(loop)
        self.function = function
        self.value: Any = None


class Loop:
    """Tasks start in the order of their arrival. Only the engine's thread touches the scheduler or device."""

    def __init__(self, scheduler: Scheduler, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.lookahead = int(self.stream is not None)
        self.runner: Runner | None = None  # None while the cache is released
        self.refusal: str | None = None  # why no job may run, though there may be a runner
        self._scheduler = scheduler
        self._queued: deque[Task] = deque()
        self._jobs: set[Job] = set()  # whose requests are with the scheduler
        self._call: _Call | None = None
        self._busy = False
        self._threads = torch.get_num_threads()
        self.worker = Worker(self, survives_fork=self.stream is None)

    def need_runner(self) -> Runner:
        if self.refusal:
            raise RuntimeError(self.refusal)
        if self.runner is None:
            raise RuntimeError("the cache has been released; call retake_cache first")
        return self.runner

    @contextlib.contextmanager
    def started(self, task: Task, wait: bool = True) -> Iterator[None]:
        """Post a task. If the block raises, as on Ctrl-C, cancel the task, and `wait` until it has ended."""
        if wait:
            self.worker.check_can_wait()
        try:
            if self.stream is None and not self._busy:
                self._threads = torch.get_num_threads()
                release_workers()
            self.worker.post(task)
            yield
        except BaseException:
            task.cancel()
            if wait and not task.done:
                task.wait()
            raise

    def call(self, function: Callable[[], T]) -> T:
        """Run a function on the engine's thread, after every earlier job and before every later one.

        If the caller is interrupted, the function either never starts or runs until it returns or raises.
        """
        call = _Call(self, function)
        with self.started(call):
            call.wait()
        if call.error is not None:
            raise call.error
        return call.value

    def check_cancelled(self) -> None:
        """A long function in `call` calls this wherever it can stop."""
        if self._call and self._call.cancelled:
            raise InterruptedError("the call was cancelled")

    @property
    def unseen(self) -> int:
        """The requests that have not yet reached the scheduler."""
        jobs = (task for task in self.worker.unfinished() if isinstance(task, Job))
        return sum(len(job.requests) for job in jobs if not job.started and not job.cancelled)

    def serve(self, first: Task) -> None:
        self._busy, arrived = True, deque([first])
        while arrived or self._queued or self._jobs:
            try:
                with torch.inference_mode():
                    self._drain(arrived)
            except BaseException as error:  # It is raised again in the threads that wait for results.
                self._fail(detached(error))
        self._busy = False
        if self.stream is None:
            release_workers()

    def _drain(self, arrived: deque[Task]) -> None:
        in_flight: deque[Pending] = deque()
        while True:
            arrived += self.worker.arrivals()
            self._receive(arrived)
            if step := self._scheduler.next_step():
                runner = self.need_runner()
                sent = runner.prefill(*step) if isinstance(step, Prefill) else runner.decode(*step)
                if isinstance(sent, AwaitingMasks):
                    while in_flight:
                        self._collect(in_flight.popleft())
                    sent = sent.finish(self._scheduler.set_aside)
                in_flight.append(sent)
            elif not in_flight:
                if parked := self._scheduler.parked:
                    futures.wait(parked.values(), POLL_SECONDS, futures.FIRST_COMPLETED)
                elif self._queued:
                    self._run_call(self._queued.popleft())
                else:
                    return
                continue
            if not step or len(in_flight) > self.lookahead:
                self._collect(in_flight.popleft())

    def _collect(self, step: Pending) -> None:
        for result in step():
            self._scheduler.accept(result)
            self._report(result.request)

    def _receive(self, arrived: deque[Task]) -> None:
        """Each task is new or newly cancelled. Afterwards the queue is empty, or a call is at its head."""
        while arrived:
            task = arrived.popleft()
            if not task.cancelled:
                self._queued.append(task)
            elif isinstance(task, Job):
                self._finish(task, "cancelled")
            else:
                task.error = task.error if task.done else InterruptedError("the call was cancelled")
                task.end()
        while self._queued and (self._queued[0].done or isinstance(self._queued[0], Job)):
            if isinstance(job := self._queued.popleft(), Job) and not job.done:
                self._start(job)

    def _start(self, job: Job) -> None:
        try:
            self.need_runner()
        except RuntimeError as error:
            job.error = RuntimeError(*error.args)
            self._finish(job, "error")
            return
        self._use_callers_threads()
        self._jobs.add(job)
        job.started = True
        for request in job.requests:
            self._scheduler.add(request)
            job.report(request)
        self._end_if_finished(job)

    def _run_call(self, call: Any) -> None:
        self._call = call
        try:
            self._use_callers_threads()
            self._synchronize()
            self.check_cancelled()
            call.value = call.function()
            self._synchronize()
        except BaseException as error:  # It is raised again in the caller's thread.
            call.error = error
        self._call = call.function = None
        call.end()

    def _use_callers_threads(self) -> None:
        """Each thread has its own count, so this one would miss a later `torch.set_num_threads`."""
        if self.stream is None and torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)

    def _synchronize(self) -> None:
        if self.stream is not None:
            torch.cuda.set_stream(self.stream)
            torch.cuda.synchronize(self.stream.device)

    def _report(self, request: Request) -> None:
        if isinstance(job := request.caller, Job):
            job.report(request)
            self._end_if_finished(job)

    def _finish(self, job: Job, reason: str) -> None:
        self._jobs.add(job)
        requests = list(job.unfinished)
        for request in requests:
            self._scheduler.finish(request, reason)
        for request in requests:
            job.report(request)
        self._end_if_finished(job)

    def _end_if_finished(self, job: Job) -> None:
        if not job.unfinished:
            self._jobs.discard(job)
            job.end()

    def _fail(self, error: BaseException) -> None:
        """End every request, and trust no page: a step that was to fill some may never have run."""
        logging.getLogger(__name__).error("a step failed, which ends every request: %s", repr(error))
        self._scheduler.pool.forget()
        for job in self._jobs:
            job.error = error
            for request in job.unfinished:
                request.text = None
                self._scheduler.finish(request, "error")
        for job in list(self._jobs):
            self._finish(job, "error")
