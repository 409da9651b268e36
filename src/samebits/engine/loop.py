"""The thread that takes jobs to their end, with the host a step ahead of the device."""

import contextlib
import logging
import threading
import weakref
from collections import deque
from collections.abc import Iterator

import torch

from samebits.engine.job import Job, OnUpdate
from samebits.engine.request import Request
from samebits.engine.runner import Runner
from samebits.engine.scheduler import Pending, Prefill, Scheduler
from samebits.reference.openmp import release_workers


class Loop:
    """The thread lives only while there is work. It alone touches the scheduler, except inside `paused`."""

    def __init__(self, scheduler: Scheduler, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.lookahead = int(self.stream is not None)
        self.runner: Runner | None = None  # None while the cache is released
        self._scheduler = scheduler
        self._jobs: weakref.WeakSet[Job] = weakref.WeakSet()  # that the thread has seen
        self._lock, self._turn = threading.Lock(), threading.Lock()
        self._inbox: deque[Job] = deque()  # new or newly cancelled
        self._held: list[Job] | None = None  # submitted during a pause
        self._thread: threading.Thread | None = None

    def need_runner(self) -> Runner:
        if self.runner is None:
            raise RuntimeError("the cache has been released; call retake_cache first")
        return self.runner

    def check_can_wait(self) -> None:
        if threading.current_thread() is self._thread:
            raise RuntimeError("on_update cannot wait for the engine, whose thread it runs on")

    def submit(self, requests: list[Request], on_update: OnUpdate | None = None) -> Job:
        self.need_runner()
        job = Job(requests, on_update, self._notice_cancel)
        with self._lock:
            if self._held is None:
                self._post([job])
            else:
                self._held.append(job)
        return job

    @property
    def unseen(self) -> int:
        """The requests that have not yet reached the scheduler."""
        with self._lock:
            jobs = [*self._inbox.copy(), *(self._held or ())]
        return sum(len(job.requests) for job in jobs if not job.cancelled)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Inside, every job submitted before has ended, and later ones wait. The device is the caller's."""
        self.check_can_wait()
        with self._turn:
            try:
                with self._lock:
                    self._held, thread = [], self._thread
                if thread:
                    thread.join()
                self._synchronize()
                with torch.inference_mode():
                    yield
                self._synchronize()
            finally:
                with self._lock:
                    held, self._held = self._held or [], None
                    self._post(held)

    @contextlib.contextmanager
    def on_stream(self) -> Iterator[None]:
        """Inside, this thread is set up to send steps."""
        # torch gives a new thread its thread count only when asked.
        torch.get_num_threads()
        with self.stream or contextlib.nullcontext(), torch.inference_mode():
            yield

    def _synchronize(self) -> None:
        if self.stream is not None:
            torch.cuda.synchronize(self.stream.device)

    def _post(self, jobs: list[Job]) -> None:
        self._inbox += jobs
        if jobs and self._thread is None:
            if self.stream is None:
                release_workers()
            thread = threading.Thread(target=self._work, name="samebits engine", daemon=False)
            thread.start()
            self._thread = thread

    def _notice_cancel(self, job: Job) -> None:
        with self._lock:
            # With no thread, the job has ended or is held, and a held one is looked at when it is posted.
            if self._thread:
                self._inbox.append(job)

    def _work(self) -> None:
        while True:
            try:
                with self.on_stream():
                    self._drain()
            except BaseException as error:  # It is raised again in the threads that wait for results.
                self._fail(error)
            with self._lock:
                if not self._inbox:
                    self._thread = None
                    return

    def _drain(self) -> None:
        in_flight: deque[Pending] = deque()
        while True:
            self._read_inbox()
            if step := self._scheduler.next_step():
                runner = self.need_runner()
                in_flight.append(runner.prefill(*step) if isinstance(step, Prefill) else runner.decode(*step))
            elif not in_flight:
                return
            if not step or len(in_flight) > self.lookahead:
                for result in in_flight.popleft()():
                    self._scheduler.accept(result)
                    if isinstance(job := result.request.caller, Job):
                        job.report(result.request)

    def _read_inbox(self) -> None:
        while self._inbox:
            job = self._inbox.popleft()
            self._jobs.add(job)
            cancelled = job.cancelled
            for request in list(job.unfinished):
                if cancelled:
                    self._scheduler.finish(request, "cancelled")
                else:
                    self._scheduler.add(request)
                job.report(request)

    def _fail(self, error: BaseException) -> None:
        """End every request, and trust no page: a step that was to fill some may never have run."""
        logging.getLogger(__name__).error("a step failed, which ends every request: %r", error)
        self._scheduler.pool.forget()
        unfinished = [(job, request) for job in self._jobs for request in job.unfinished]
        for job, request in unfinished:
            job.error, request.text = error, None
            self._scheduler.finish(request, "error")
        for job, request in unfinished:
            job.report(request)
