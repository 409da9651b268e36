"""Sending steps to the device. Nothing here waits for it, except for results and a grammar's drafts."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

import torch

from samebits.engine import graphs, step_costs
from samebits.engine.decode import DecodeStep, Stage
from samebits.engine.draft_policy import PLAIN, DraftPolicy, DraftShape
from samebits.engine.drafters.base import Drafter
from samebits.engine.graphs import Shape
from samebits.engine.masks import first_masks, step_masks
from samebits.engine.prefill import PrefillStep
from samebits.engine.request import Request
from samebits.engine.rows import Rows
from samebits.engine.scheduler import Chunk, Pending, Result
from samebits.engine.scoring import SCORED_ROWS, score_prompts, scores, top_logprobs
from samebits.engine.transfer import download, take
from samebits.models.cache import PAGE_SIZE
from samebits.models.decoder import Decoder
from samebits.ops.launch import cdiv, compile_ahead
from samebits.ops.linear.rule import warm_up_rows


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
            rescued = path[count - 1] > form.depth
            top = [tops[index * nodes + node] for node in path[:count]] if request.params.top_logprobs else ()
            found.append(Result(request, tokens[:count], values[:count], top, form, rescued))
        return found

    return results


class AwaitingMasks(NamedTuple):
    """A decode step that has been sent but for its picks, whose masks follow from the steps before it.

    Once those steps' results are accepted, `finish` makes the masks and sends the rest. It takes a function
    that drops a request from the step.
    """

    finish: Callable[[Callable[[Request], None]], Pending]


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        drafters: Sequence[Drafter],
        max_batch: int,
        chunk_tokens: int,
        context: int,
        use_graphs: bool,
    ) -> None:
        self.decoder, self.device, self.chunk_tokens = decoder, decoder.device, chunk_tokens
        self._drafters = {drafter.source: drafter for drafter in drafters}
        # The columns of a row's page tables, each of which starts on a multiple of 16 bytes.
        self.width = decoder.cache.placement.table_count * cdiv(context, 4 * PAGE_SIZE) * 4
        self._rows = Rows.of([], [0] * max_batch, self.width, self.device)
        self._padding = self._rows.words[:1].clone()

        def forms(size: int) -> list[DraftShape]:
            return [form for drafter in drafters for form in drafter.forms(size) if form.nodes < context]

        self._shapes = graphs.step_shapes(max_batch, forms)
        drafted = {shape.form for shape in self._shapes if shape.form.drafts}
        self._decode_step = DecodeStep(decoder, drafters, drafted, self._rows)
        self._stages = cache(self._decode_step.stages)
        self.prefill_step = PrefillStep(decoder, drafters, chunk_tokens, self._rows)
        self._batch: list[Request] = []  # whose state is in the first rows
        self._process = False  # whether any of them needs its logits processed
        self._masked = False  # whether any has a grammar
        self._sizes = list(range(1, max_batch + 1))
        self._graphs: dict[Stage, torch.cuda.CUDAGraph] = {}
        if self.device.type == "cuda":
            self.warm_up()
            torch.cuda.synchronize(self.device)
            torch.cuda.empty_cache()
            if use_graphs:
                steps = {stage: partial(self._decode_step.run, stage) for stage in self._every_stage()}
                self._graphs = graphs.capture(steps, self.device)
                self.prefill_step.capture()

    def prefill(self, chunks: list[Chunk]) -> Pending:
        requests = [chunk.request for chunk in chunks]
        ends, states = [chunk.end for chunk in chunks], [chunk.states for chunk in chunks]
        rows = Rows.of(requests, ends, self.width, self.device, states)
        starts = [0, *accumulate(chunk.end - chunk.start for chunk in chunks)]
        tokens = [token for chunk in chunks for token in chunk.request.span(chunk.start, chunk.end)]
        hidden = self.prefill_step.read(tokens, starts, rows, max(ends))

        steps = [score_prompts(self.decoder, hidden, chunks, starts)]
        if ready := [i for i, chunk in enumerate(chunks) if chunk.samples]:
            rows, joining = Rows(take(rows.words, ready)), [requests[i] for i in ready]
            logits = self.decoder.logits(take(hidden, [starts[i + 1] - 1 for i in ready]))
            slots, masks = self._decode_step.slots, first_masks(joining)
            if processed := [request for request in joining if request.processed]:
                slots.load(processed)
            if processed or masks:
                slots.masks.load(masks)
                slots.sample(rows, logits)
            else:
                rows.sample(logits)
            steps.append(_sampled(joining, rows.outcomes[:, None], logits))
            for request in joining:
                request.mapped = len(request.tables[0])
            # One that was preempted may come back before its old row has gone.
            staying = [request for request in self._batch if request.decoding and request not in joining]
            self._set_batch(staying + joining, joining, rows.words)
        return lambda: [result for step in steps for result in step()]

    def decode(self, requests: list[Request], form: DraftShape) -> Pending | AwaitingMasks:
        if requests != self._batch:
            self._set_batch(requests)
        self._rows.map_new_pages(requests)
        shape = graphs.shape_of(self._size(len(requests)), form, max(request.sent for request in requests))
        if self._masked:
            return self._decode_masked(requests, shape._replace(process=True))
        if self._process:
            self._decode_step.slots.masks.load({})
        self._advance(shape._replace(process=self._process))
        return self._results(requests, shape)

    def _decode_masked(self, requests: list[Request], shape: Shape) -> AwaitingMasks:
        """The masks are made while the device runs the model's pass."""
        *drafting, forward, pick = self._stages(shape)
        self._run(drafting)
        drafts = download(self._decode_step.drafts(len(requests), shape.form)) if drafting else None
        self._run([forward])

        def finish(set_aside: Callable[[Request], None]) -> Pending:
            nodes = drafts().tolist() if drafts else [[0]] * len(requests)
            self._decode_step.slots.masks.load(step_masks(requests, shape.form, nodes, set_aside))
            self._run([pick])
            return self._results(requests, shape)

        return AwaitingMasks(finish)

    def _results(self, requests: list[Request], shape: Shape) -> Pending:
        step = self._decode_step
        return _sampled(requests, step.outcomes(shape.size, shape.form), step.logits, shape.form)

    def _advance(self, shape: Shape) -> None:
        self._run(self._stages(shape))

    def _run(self, stages: Sequence[Stage]) -> None:
        for stage in stages:
            if self._graphs:
                self._graphs[stage].replay()
            else:
                self._decode_step.run(stage)

    def _every_stage(self) -> list[Stage]:
        return list(dict.fromkeys(stage for shape in self._shapes for stage in self._stages(shape)))

    def draft_policy(self) -> DraftPolicy:
        """With what steps cost at each size that can have drafts. This overwrites the cache's first page."""
        sizes = {shape.size for shape in self._shapes if shape.form.drafts}
        shapes = [s for s in self._shapes if s.size in sizes and not s.short and not s.process]
        if self._graphs and shapes:
            return step_costs.timed(self.decoder, self._drafters, shapes, self._rows, self._advance)
        return step_costs.estimated(self.decoder, self._drafters, shapes)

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
        self._masked = any(request.matcher for request in requests)

    def warm_up(self) -> None:
        """Compile every kernel that steps can need. From here on, decode steps are padded to a few sizes."""
        max_batch, spec = len(self._rows.words), self.decoder.spec
        self._sizes = graphs.batch_sizes(max_batch)
        dtype = self.decoder.weights.embedding.dtype
        hidden = torch.zeros(max(max_batch, SCORED_ROWS), spec.hidden, dtype=dtype, device=self.device)
        with compile_ahead(self.device):
            for stage in self._every_stage():
                self._decode_step.run(stage, warmup=True)
            self.prefill_step.warm_up()
            for size in {*graphs.batch_sizes(len(hidden)), *warm_up_rows(len(hidden))}:
                zeros = torch.zeros(size, dtype=torch.float32, device=self.device)
                scores(self.decoder.logits(hidden[:size]), zeros, zeros)
            Rows(self._padding.clone()).sample(self.decoder.logits(hidden[:1]))
        self._rows.words[:] = self._padding
