"""One call's requests, as its caller and the engine's thread see them."""

import logging
import traceback
from collections.abc import Callable

from samebits.engine.request import Completion, Request, Update
from samebits.engine.worker import Owner, Task

OnUpdate = Callable[[Update], object]


def detached(error: BaseException) -> BaseException:
    """The error with its traceback as text, since the frames would keep the engine's memory alive."""
    error.add_note("In the engine's thread:\n" + "".join(traceback.format_exception(error)).rstrip())
    error.__traceback__ = error.__cause__ = error.__context__ = None
    return error


class Job(Task):
    """Work that has been submitted. `cancel`, `wait` and `result` may be called from any thread."""

    def __init__(self, owner: Owner, requests: list[Request], on_update: OnUpdate | None = None) -> None:
        super().__init__(owner)
        self.requests = requests
        # Each unfinished request, and how many of its tokens have been reported.
        self.unfinished = dict.fromkeys(requests, 0)
        self._on_update = on_update
        for request in requests:
            request.caller = self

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

    def end(self) -> None:
        self._on_update = None
        super().end()

    def _send(self, request: Request, on_update: OnUpdate) -> None:
        new = slice(self.unfinished[request], None)
        completion = None if request.finish_reason is None else request.completion()
        if completion is None and not request.tokens[new]:
            return
        self.unfinished[request] = len(request.tokens)
        text, parts = (request.text.take(), request.text.take_parts()) if request.text else ("", ("", ()))
        tokens, logprobs, top = request.tokens[new], request.logprobs[new], request.top[new]
        update = Update(request.index, text, tokens, logprobs, top, completion, *parts)
        try:
            on_update(update)
        except BaseException as error:  # One caller's fault must not stop the others' requests.
            logging.getLogger(__name__).error("on_update failed, so its job is cancelled: %s", repr(error))
            self.error, self._on_update = detached(error), None
            self.cancel()
