"""Sending steps to the device. Nothing here waits for it, except collecting a step's results."""

from collections.abc import Sequence
from itertools import accumulate, product

import torch

from samebits.engine import graphs, pacing
from samebits.engine.drafters import Drafter
from samebits.engine.request import Request
from samebits.engine.rows import Rows
from samebits.engine.scheduler import Chunk, Pending, Result
from samebits.engine.scoring import SCORED_ROWS, score_prompts, scores, top_logprobs
from samebits.engine.transfer import download, take, upload
from samebits.models.decoder import Batch, Decoder
from samebits.ops.attention_rule import SHORT_CONTEXT
from samebits.ops.launch import compile_ahead

# In place of a token that followed a wrong draft.
_REJECTED = -1


def _sampled(
    requests: Sequence[Request], outcomes: torch.Tensor, logits: torch.Tensor, drafts: int = 0
) -> Pending:
    """The results of a step in which each request has `drafts` + 1 rows."""
    each = drafts + 1
    wait = download(outcomes)
    ranked = top_logprobs(logits, [request for request in requests for _ in range(each)])

    def results() -> list[Result]:
        host, tops = wait().numpy().reshape(-1, each, 2), ranked()
        rows = zip(requests, host[..., 0].tolist(), host.view("f4")[..., 1].tolist(), strict=False)
        found = []
        for index, (request, tokens, values) in enumerate(rows):
            count = each - tokens.count(_REJECTED)
            top = [tops[index * each + i] for i in range(count)] if request.params.top_logprobs else ()
            found.append(Result(request, tokens[:count], values[:count], top, drafts))
        return found

    return results


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        drafter: Drafter | None,
        max_batch: int,
        chunk_tokens: int,
        width: int,
        use_graphs: bool,
    ) -> None:
        """`width` is the most pages that a sequence can have."""
        self.decoder, self.device, self._drafter = decoder, decoder.device, drafter
        self.chunk_tokens, self.width = chunk_tokens, width
        self._rows = Rows.of([], [0] * max_batch, width, self.device)
        self._padding = self._rows.words[:1].clone()
        # A decode step leaves these for each of its tokens.
        most = max(max_batch, pacing.MAX_TOKENS if drafter else 0)
        self._outcomes = torch.empty(most, 2, dtype=torch.int32, device=self.device)
        self._logits = torch.empty(most, decoder.spec.vocabulary, dtype=torch.float32, device=self.device)
        self._seated: list[Request] = []  # whose state is in the first rows
        self._sizes = list(range(1, max_batch + 1))
        self._graphs: dict[graphs.Shape, torch.cuda.CUDAGraph] = {}
        if self.device.type == "cuda":
            shapes = self.warm_up()
            torch.cuda.synchronize(self.device)
            torch.cuda.empty_cache()
            if use_graphs:
                self._graphs = graphs.capture(self._advance, shapes, self.device)

    def prefill(self, chunks: list[Chunk]) -> Pending:
        requests = [chunk.request for chunk in chunks]
        rows = Rows.of(requests, [chunk.end for chunk in chunks], self.width, self.device)
        starts = [0, *accumulate(chunk.end - chunk.start for chunk in chunks)]
        tokens = [token for chunk in chunks for token in chunk.request.span(chunk.start, chunk.end)]
        hidden = self.read(tokens, starts, rows, max(chunk.end for chunk in chunks))

        steps = [score_prompts(self.decoder, hidden, chunks, starts)]
        if ready := [i for i, chunk in enumerate(chunks) if chunk.samples]:
            rows, joining = Rows(take(rows.words, ready)), [requests[i] for i in ready]
            logits = self.decoder.logits(take(hidden, [starts[i + 1] - 1 for i in ready]))
            rows.sample(logits)
            steps.append(_sampled(joining, rows.outcomes, logits))
            for request in joining:
                request.mapped = len(request.pages)
            # One that was preempted may come back before its old row has gone.
            staying = [request for request in self._seated if request.decoding and request not in joining]
            self._seat(staying + joining, joining, rows.words)
        return lambda: [result for step in steps for result in step()]

    def decode(self, requests: list[Request], drafts: int) -> Pending:
        if requests != self._seated:
            self._seat(requests)
        self._rows.map_new_pages(requests)
        size = self._size(len(requests))
        if self._graphs:
            self._graphs[size, drafts].replay()
        else:
            self._advance(size, drafts)
        return _sampled(requests, self._outcomes[: size * (drafts + 1)], self._logits, drafts)

    def read(
        self, tokens: list[int], starts: list[int], rows: Rows, longest: int, brief: bool = False
    ) -> torch.Tensor:
        """The hidden states of known tokens, which end sequences of up to `longest`."""
        # One bound on the queries, however few they are, keeps prefills off the kernels for few rows.
        bounds = self.chunk_tokens, SHORT_CONTEXT if longest <= SHORT_CONTEXT else None
        batch = Batch(rows.field("length"), rows.page_table, upload(starts, self.device), *bounds)
        return self._forward(upload(tokens, self.device), batch, brief)

    def _forward(self, tokens: torch.Tensor, batch: Batch, brief: bool) -> torch.Tensor:
        if self._drafter:
            self._drafter.read(tokens, batch, brief)
        return self.decoder.forward(tokens, batch, brief)

    def _advance(self, size: int, drafts: int, brief: bool = False) -> None:
        """The whole decode step. It reads and writes only the first `size` rows, so it can be a graph."""
        rows = Rows(self._rows.words[:size])
        if drafts:
            self._speculate(rows, drafts, brief)
            return
        hidden = self._forward(rows.field("token"), rows.lengthen(), brief)
        rows.sample(self.decoder.logits(hidden, self._logits[:size]))
        self._outcomes[:size] = rows.outcomes

    def _speculate(self, rows: Rows, drafts: int, brief: bool) -> None:
        """Sample after every draft as plain decoding would, and keep what follows only right ones."""
        assert self._drafter is not None
        size, each = len(rows.words), drafts + 1
        token, length, live = map(rows.field, ("token", "length", "live"))
        chains = torch.cat([token[:, None], self._drafter.draft(rows, drafts, brief)], 1)
        starts = torch.arange(0, size * each + 1, each, dtype=torch.int32, device=self.device)
        batch = Batch(length.add(live, alpha=each), rows.page_table, starts, each)
        hidden = self._forward(chains.flatten(), batch, brief)

        places = rows.ahead(each)
        places.sample(self.decoder.logits(hidden, self._logits[: size * each]))
        picks = places.field("token").unflatten(0, (size, each))
        self._drafter.learn(chains, picks)
        right = (chains[:, 1:] == picks[:, :-1]).cumprod(1)
        accepted = right.sum(1)
        token.copy_(picks.gather(1, accepted[:, None])[:, 0])
        length.add_((accepted + 1) * live)
        picks[:, 1:].masked_fill_(right == 0, _REJECTED)
        self._outcomes[: size * each] = places.outcomes

    def _size(self, count: int) -> int:
        return next(size for size in self._sizes if size >= count)

    def _seat(self, requests: list[Request], joining: Sequence[Request] = (), *words: torch.Tensor) -> None:
        """Move the rows of `requests` to the front on the device. Those `joining` bring theirs as `words`."""
        pool = torch.cat([self._rows.words[: len(self._seated)], *words, self._padding])
        place = {request: index for index, request in enumerate([*self._seated, *joining])}
        size = self._size(len(requests))
        order = [place[request] for request in requests] + [len(pool) - 1] * (size - len(requests))
        self._rows.words[:size] = take(pool, order)
        self._seated = requests

    def warm_up(self) -> list[graphs.Shape]:
        """Compile every kernel that steps can need, and pad decode steps to the shapes that this returns.

        Schedules change only past a power of two.
        """
        max_batch, one = len(self._rows.words), Rows(self._padding)
        self._sizes = graphs.batch_sizes(max_batch)
        shapes = graphs.step_shapes(max_batch, self._drafter is not None)
        with compile_ahead(self.device):
            for shape in shapes:
                self._advance(*shape, brief=True)
            for size, longest in product(graphs.batch_sizes(self.chunk_tokens), (0, SHORT_CONTEXT + 1)):
                hidden = self.read([0] * size, [0, size], one, longest, brief=True)
            for size in graphs.batch_sizes(max(max_batch, SCORED_ROWS)):
                zeros = torch.zeros(size, dtype=torch.float32, device=self.device)
                scores(self.decoder.logits(take(hidden, [0] * size)), zeros, zeros)
            Rows(self._padding.clone()).sample(self.decoder.logits(hidden[:1]))
        self._rows.words[:] = self._padding
        return shapes
