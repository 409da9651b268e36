"""One call's requests, as its caller and the engine's thread see them."""

import logging
import threading
from collections.abc import Callable

from samebits.engine.request import Completion, Request, Update

OnUpdate = Callable[[Update], object]


class Job:
    """Work that has been submitted. `cancel`, `wait` and `result` may be called from any thread."""

    def __init__(
        self, requests: list[Request], on_update: OnUpdate | None, on_cancel: Callable[["Job"], None]
    ) -> None:
        self.requests = requests
        self.cancelled = False
        self.error: BaseException | None = None
        # Each unfinished request, and how many of its tokens have been reported.
        self.unfinished = dict.fromkeys(requests, 0)
        self._on_update, self._on_cancel = on_update, on_cancel
        self._done = threading.Event()
        for request in requests:
            request.caller = self
        if not requests:
            self._done.set()

    def cancel(self) -> None:
        """End the unfinished samples and free their pages, soon after this returns."""
        if not self.cancelled:
            self.cancelled = True
            self._on_cancel(self)

    def wait(self, timeout: float | None = None) -> bool:
        """Whether every sample has ended, after waiting up to that many seconds for it."""
        return self._done.wait(timeout)

    def result(self) -> list[Completion]:
        """Wait for every sample. Raises whatever stopped the engine or `on_update` on the way."""
        self.wait()
        if self.error is not None:
            raise self.error
        return [request.completion() for request in self.requests]

    def report(self, request: Request) -> None:
        """Pass on what is new in a request. Only the engine's thread calls this."""
        if request not in self.unfinished:
            return
        if self._on_update is not None:
            self._send(request, self._on_update)
        if request.finish_reason is not None:
            del self.unfinished[request]
            request.caller = None
            if not self.unfinished:
                self._done.set()

    def _send(self, request: Request, on_update: OnUpdate) -> None:
        new = slice(self.unfinished[request], None)
        completion = None if request.finish_reason is None else request.completion()
        if completion is None and not request.tokens[new]:
            return
        self.unfinished[request] = len(request.tokens)
        text = request.text.take() if request.text else ""
        update = Update(
            request.index, text, request.tokens[new], request.logprobs[new], request.top[new], completion
        )
        try:
            on_update(update)
        except BaseException as error:  # One caller's fault must not stop the others' requests.
            logging.getLogger(__name__).exception("on_update failed, so its job is cancelled")
            self.error, self._on_update = error, None
            self.cancel()
