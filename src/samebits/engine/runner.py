"""Sending steps to the device. Nothing here waits for it, except collecting a step's results."""

from collections.abc import Callable, Sequence
from itertools import accumulate, product

import torch

from samebits.engine import graphs
from samebits.engine.request import Request
from samebits.engine.rows import Rows, upload
from samebits.engine.scheduler import Chunk, Result
from samebits.models.decoder import PDL, Batch, Decoder
from samebits.ops.attention_rule import SHORT_CONTEXT
from samebits.ops.launch import compile_ahead
from samebits.ops.sample import logprobs

# Rows of logits that scoring holds at once.
SCORED_ROWS = 512

# A step on its way. Calling it waits for its results.
Pending = Callable[[], list[Result]]


def _download(values: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Start copying to the host. Calling the result waits for the copy."""
    host = values.to("cpu", non_blocking=True, copy=True)
    if not values.is_cuda:
        return lambda: host
    done = torch.cuda.current_stream(values.device).record_event()

    def wait() -> torch.Tensor:
        done.synchronize()
        return host

    return wait


def _sampled(requests: Sequence[Request], outcomes: torch.Tensor) -> Pending:
    wait = _download(outcomes)

    def results() -> list[Result]:
        host = wait().numpy()
        tokens, scores = host[:, :1].tolist(), host[:, 1:].view("f4").tolist()
        return [Result(*row) for row in zip(requests, tokens, scores, strict=False)]

    return results


class Runner:
    def __init__(
        self, decoder: Decoder, max_batch: int, chunk_tokens: int, width: int, use_graphs: bool
    ) -> None:
        """`width` is the most pages that a sequence can have."""
        self.decoder, self.device = decoder, decoder.device
        self._chunk_tokens, self._width = chunk_tokens, width
        self._rows = Rows.of([], [0] * max_batch, width, self.device)
        self._padding = self._rows.words[:1].clone()
        self._outcomes = self._rows.outcomes.clone(memory_format=torch.contiguous_format)
        self._seated: list[Request] = []  # whose state is in the first rows
        self._sizes = list(range(1, max_batch + 1))
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        if self.device.type == "cuda":
            self._sizes = graphs.batch_sizes(max_batch)
            self._warm_up(max_batch)
            torch.cuda.empty_cache()
            if use_graphs:
                self._graphs = graphs.capture(self._advance, self._sizes, self.device)

    def prefill(self, chunks: list[Chunk]) -> Pending:
        requests = [chunk.request for chunk in chunks]
        rows = Rows.of(requests, [chunk.end for chunk in chunks], self._width, self.device)
        starts = [0, *accumulate(end - start for _, start, end in chunks)]
        tokens = [token for request, start, end in chunks for token in request.prompt[start:end]]
        hidden = self._read(tokens, starts, rows, max(chunk.end for chunk in chunks) <= SHORT_CONTEXT)

        steps = [self._score(hidden, chunks, starts)] if any(not r.budget for r in requests) else []
        ready = [i for i, (request, _, end) in enumerate(chunks) if end == len(request.prompt)]
        if ready:
            rows = Rows(self._take(rows.words, ready))
            rows.sample(self.decoder.logits(self._take(hidden, [starts[i + 1] - 1 for i in ready])))
            joining = [requests[i] for i in ready]
            steps.append(_sampled(joining, rows.outcomes))
            staying = [request for request in self._seated if request.finish_reason is None]
            self._seat(staying + joining, joining, rows.words)
        return lambda: [result for step in steps for result in step()]

    def decode(self, requests: list[Request]) -> Pending:
        if requests != self._seated:
            self._seat(requests)
        size = self._size(len(requests))
        if self._graphs:
            self._graphs[size].replay()
        else:
            self._advance(size)
        return _sampled(requests, self._outcomes[:size])

    def _advance(self, size: int) -> None:
        """The whole decode step. It reads and writes only the first `size` rows, so it can be a graph."""
        rows = Rows(self._rows.words[:size])
        rows.field("length").add_(rows.field("live"))
        rows.sample(self.decoder.logits(self._step(rows)))
        self._outcomes[:size] = rows.outcomes

    def _step(self, rows: Rows, layers: list[int] | None = None) -> torch.Tensor:
        return self.decoder.forward(rows.field("token"), Batch(rows.field("length"), rows.page_table), layers)

    def _read(
        self, tokens: list[int], starts: list[int], rows: Rows, short: bool, layers: list[int] | None = None
    ) -> torch.Tensor:
        # One bound on the queries, however few they are, keeps prefills off the kernels for few rows.
        bounds = self._chunk_tokens, SHORT_CONTEXT if short else None
        batch = Batch(rows.field("length"), rows.page_table, upload(starts, self.device), *bounds)
        return self.decoder.forward(upload(tokens, self.device), batch, layers)

    def _score(self, hidden: torch.Tensor, chunks: list[Chunk], starts: list[int]) -> Pending:
        scored = [
            (first, chunk) for first, chunk in zip(starts, chunks, strict=False) if not chunk.request.budget
        ]
        terms = [
            (first + i, token, request.params.temperature)
            for first, (request, start, end) in scored
            for i, token in enumerate(request.prompt[start + 1 : end + 1])
        ]
        pieces = [zip(*terms[i : i + SCORED_ROWS], strict=True) for i in range(0, len(terms), SCORED_ROWS)]
        wait = _download(torch.cat([self._logprobs(hidden, *piece) for piece in pieces]))

        def results() -> list[Result]:
            parts = wait().split([end - start for _, (_, start, end) in scored])
            return [
                Result(chunk.request, [], part.tolist())
                for (_, chunk), part in zip(scored, parts, strict=True)
            ]

        return results

    def _logprobs(
        self, hidden: torch.Tensor, rows: Sequence[int], tokens: Sequence[int], temperatures: Sequence[float]
    ) -> torch.Tensor:
        given, temperature = upload(tokens, self.device), upload(temperatures, self.device, torch.float32)
        return logprobs(
            self.decoder.logits(self._take(hidden, rows)), given, temperature=temperature, pdl=PDL
        )

    def _take(self, matrix: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
        return matrix.index_select(0, upload(rows, self.device))

    def _size(self, count: int) -> int:
        return next(size for size in self._sizes if size >= count)

    def _seat(self, requests: list[Request], joining: Sequence[Request] = (), *words: torch.Tensor) -> None:
        """Move the rows of `requests` to the front on the device. Those `joining` bring theirs as `words`."""
        pool = torch.cat([self._rows.words[: len(self._seated)], *words, self._padding])
        place = {request: index for index, request in enumerate([*self._seated, *joining])}
        size = self._size(len(requests))
        order = [place[request] for request in requests] + [len(place)] * (size - len(requests))
        self._rows.words[:size] = self._take(pool, order)
        self._seated = requests

    def _warm_up(self, max_batch: int) -> None:
        """Compile every kernel that steps can need. Schedules change only past a power of two."""
        layers = self.decoder.distinct_layers()
        one = Rows(self._padding)
        with compile_ahead(self.device):
            for size in self._sizes:
                self._step(Rows(self._rows.words[:size]), layers)
            for size, short in product(graphs.batch_sizes(self._chunk_tokens), (False, True)):
                hidden = self._read([0] * size, [0, size], one, short, layers)
            for size in graphs.batch_sizes(max(max_batch, SCORED_ROWS)):
                self._logprobs(hidden, [0] * size, [0] * size, [0.0] * size)
            Rows(self._padding.clone()).sample(self.decoder.logits(hidden[:1]))
        torch.cuda.synchronize(self.device)
