"""Sending steps to the device. Nothing here waits for it, except collecting a step's results."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch

from samebits.engine import draft_policy, graphs
from samebits.engine.decode import DecodeStep
from samebits.engine.draft_policy import PLAIN, DraftShape
from samebits.engine.drafters import Drafter
from samebits.engine.graphs import Shape
from samebits.engine.prefill import PrefillStep
from samebits.engine.request import Request
from samebits.engine.rows import Rows
from samebits.engine.scheduler import Chunk, Pending, Result
from samebits.engine.scoring import SCORED_ROWS, score_prompts, scores, top_logprobs
from samebits.engine.transfer import download, take
from samebits.models.cache import PAGE_SIZE
from samebits.models.decoder import Decoder
from samebits.ops.launch import cdiv, compile_ahead

# Where steps are not timed: the share of a plain one that checking a draft costs.
DENSE_COST, MIXTURE_COST, CPU_COST = 0.01, 0.1, 0.1
TIMED_LENGTH = 256


def _sampled(
    requests: Sequence[Request], outcomes: torch.Tensor, logits: torch.Tensor, form: DraftShape = PLAIN
) -> Pending:
    """The results of a step, from its outcomes [S, nodes, words] and each node's logits."""
    wait, nodes = download(outcomes), form.nodes
    ranked = top_logprobs(logits, [request for request in requests for _ in range(nodes)])

    def results() -> list[Result]:
        host, tops = wait().numpy(), ranked()
        paths = host[..., -1].tolist() if form.drafts else [[0]] * len(requests)
        rows = zip(requests, host[..., 0].tolist(), host.view("f4")[..., 1].tolist(), paths, strict=False)
        found = []
        for index, (request, tokens, values, path) in enumerate(rows):
            count = nodes - path.count(-1)
            top = [tops[index * nodes + node] for node in path[:count]] if request.params.top_logprobs else ()
            found.append(Result(request, tokens[:count], values[:count], top, form))
        return found

    return results


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        drafter: Drafter | None,
        max_batch: int,
        chunk_tokens: int,
        context: int,
        use_graphs: bool,
    ) -> None:
        self.decoder, self.device, self._drafter = decoder, decoder.device, drafter
        self.chunk_tokens, self._context = chunk_tokens, context
        # The columns of a row's page tables, each of which starts on a multiple of 16 bytes.
        self.width = decoder.cache.placement.table_count * cdiv(context, 4 * PAGE_SIZE) * 4
        self._rows = Rows.of([], [0] * max_batch, self.width, self.device)
        self._padding = self._rows.words[:1].clone()
        self._decode_step = DecodeStep(decoder, drafter, self._rows)
        self.prefill_step = PrefillStep(decoder, drafter, chunk_tokens, Rows(self._padding))
        self._batch: list[Request] = []  # whose state is in the first rows
        self._process = False  # whether any of them needs its logits processed
        self._sizes = list(range(1, max_batch + 1))
        forms = [form for form in (drafter.forms if drafter else ()) if form.nodes < context]
        self._shapes = graphs.step_shapes(max_batch, forms, drafter.max_tokens if drafter else 0)
        self._graphs: dict[Shape, torch.cuda.CUDAGraph] = {}
        if self.device.type == "cuda":
            self.warm_up()
            torch.cuda.synchronize(self.device)
            torch.cuda.empty_cache()
            if use_graphs:
                steps = {shape: partial(self._decode_step.advance, shape) for shape in self._shapes}
                self._graphs = graphs.capture(steps, self.device)
                self.prefill_step.capture()

    def prefill(self, chunks: list[Chunk]) -> Pending:
        requests = [chunk.request for chunk in chunks]
        rows = Rows.of(requests, [chunk.end for chunk in chunks], self.width, self.device)
        starts = [0, *accumulate(chunk.end - chunk.start for chunk in chunks)]
        tokens = [token for chunk in chunks for token in chunk.request.span(chunk.start, chunk.end)]
        hidden = self.prefill_step.read(tokens, starts, rows, max(chunk.end for chunk in chunks))

        steps = [score_prompts(self.decoder, hidden, chunks, starts)]
        if ready := [i for i, chunk in enumerate(chunks) if chunk.samples]:
            rows, joining = Rows(take(rows.words, ready)), [requests[i] for i in ready]
            logits = self.decoder.logits(take(hidden, [starts[i + 1] - 1 for i in ready]))
            if processed := [request for request in joining if request.processed]:
                self._decode_step.slots.load(processed)
                self._decode_step.slots.sample(rows, logits)
            else:
                rows.sample(logits)
            steps.append(_sampled(joining, rows.outcomes[:, None], logits))
            for request in joining:
                request.mapped = len(request.tables[0])
            # One that was preempted may come back before its old row has gone.
            staying = [request for request in self._batch if request.decoding and request not in joining]
            self._set_batch(staying + joining, joining, rows.words)
        return lambda: [result for step in steps for result in step()]

    def decode(self, requests: list[Request], form: DraftShape) -> Pending:
        if requests != self._batch:
            self._set_batch(requests)
        self._rows.map_new_pages(requests)
        shape = graphs.shape_of(self._size(len(requests)), form, max(request.sent for request in requests))
        if not (self._process and form.drafts):
            self._advance(shape)
        if self._process:
            self._advance(Shape(shape.size, form, process=True))
        return _sampled(
            requests, self._decode_step.outcomes(shape.size, form), self._decode_step.logits, form
        )

    def _advance(self, shape: Shape) -> None:
        if self._graphs:
            self._graphs[shape].replay()
        else:
            self._decode_step.advance(shape)

    def costs(self) -> draft_policy.Costs:
        """What steps cost at each size that can have drafts. This overwrites the first page."""
        assert self._drafter is not None
        sizes = sorted({shape.size for shape in self._shapes if shape.form.drafts})
        shapes = sorted(s for s in self._shapes if s.size in sizes and not s.short and not s.process)
        if self._graphs:
            costs = self._time(shapes)
        else:
            token_cost = MIXTURE_COST if self.decoder.spec.routed else DENSE_COST
            token_cost = token_cost if self.device.type == "cuda" else CPU_COST
            costs = {s: draft_policy.estimate(s.size, s.form, token_cost, self._drafter.cost) for s in shapes}
        return {size: {s.form: costs[s] for s in shapes if s.size == size} for size in sizes}

    def _time(self, shapes: list[Shape]) -> dict[Shape, float]:
        """On made-up sequences with different last tokens, so that they spread over any experts."""
        for store in self.decoder.cache.stores:
            store[:, 0].view(torch.uint8).zero_()
        made_up = Rows(self._rows.words.clone())
        made_up.field("token").copy_(torch.arange(len(made_up.words)) % self.decoder.spec.vocabulary)
        made_up.field("length").fill_(min(TIMED_LENGTH, self._context - max(s.form.nodes for s in shapes)))
        made_up.field("live").fill_(1)
        timed = {shape: self._graphs[shape] for shape in shapes}
        times = graphs.time_replays(timed, lambda: self._rows.words.copy_(made_up.words), self.device)
        # Another program on the GPU can only add time, and drafts never save any.
        return times | {
            s: min(times[o] for o in shapes if o.size == s.size) for s in shapes if s.form == PLAIN
        }

    def _size(self, count: int) -> int:
        return next(size for size in self._sizes if size >= count)

    def _set_batch(
        self, requests: list[Request], joining: Sequence[Request] = (), *words: torch.Tensor
    ) -> None:
        """Move the rows of `requests` to the front on the device. Those `joining` bring theirs as `words`."""
        pool = torch.cat([self._rows.words[: len(self._batch)], *words, self._padding])
        place = {request: index for index, request in enumerate([*self._batch, *joining])}
        size = self._size(len(requests))
        order = [place[request] for request in requests] + [len(pool) - 1] * (size - len(requests))
        self._rows.words[:size] = take(pool, order)
        self._batch, self._process = requests, any(request.processed for request in requests)

    def warm_up(self) -> None:
        """Compile every kernel that steps can need. From here on, decode steps are padded to a few sizes."""
        max_batch, spec = len(self._rows.words), self.decoder.spec
        self._sizes = graphs.batch_sizes(max_batch)
        dtype = self.decoder.weights.embedding.dtype
        hidden = torch.zeros(max(max_batch, SCORED_ROWS), spec.hidden, dtype=dtype, device=self.device)
        with compile_ahead(self.device):
            for shape in self._shapes:
                self._decode_step.advance(shape, warmup=True)
            self.prefill_step.warm_up()
            for size in graphs.batch_sizes(len(hidden)):
                zeros = torch.zeros(size, dtype=torch.float32, device=self.device)
                scores(self.decoder.logits(hidden[:size]), zeros, zeros)
            Rows(self._padding.clone()).sample(self.decoder.logits(hidden[:1]))
        self._rows.words[:] = self._padding
