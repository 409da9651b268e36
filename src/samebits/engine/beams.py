"""Beam search. No key is ever copied: a beam writes to pages of its own, and reads its ancestors'."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from samebits.delta_args import NO_SLOT
from samebits.engine.groups import PagePool
from samebits.engine.request import NOT_FINITE, Request
from samebits.engine.rows import Rows
from samebits.engine.runner import Runner
from samebits.engine.scoring import RANKED_ROWS, largest, scores
from samebits.engine.states import StateUse
from samebits.engine.transfer import take, upload
from samebits.models.cache import PAGE_SIZE
from samebits.models.decoder import Batch
from samebits.models.states import StateSlots
from samebits.sampling_params import SamplingParams

MAX_WIDTH = 512


@dataclass(frozen=True)
class Beam:
    text: str  # without the stop token; empty if the checkpoint has no tokenizer
    token_ids: list[int]  # with the stop token
    logprobs: list[float]  # one for each of `token_ids`
    score: float  # their sum, over their number to the power of the length penalty
    finish_reason: str  # "stop" or "length"


class Path(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    total: float
    parent: int  # the row that read its last token but one

    def score(self, length_penalty: float) -> float:
        return self.total / len(self.tokens) ** length_penalty


class Search(NamedTuple):
    prompt: list[int]
    width: int
    budget: int
    length_penalty: float
    stops: frozenset[int]
    check_cancelled: Callable[[], None]  # raises to end the search

    def run(self, runner: Runner, pool: PagePool) -> list[Path]:
        """The best `width` paths that end, best first. Nothing else may be using the runner or the pool."""
        shared = len(self.prompt) // pool.page_size
        own = pool.needed(len(self.prompt) + self.budget - 1) - shared
        needed = [shared - group.first_needed(shared) + self.width * own for group in pool.groups]
        if not pool.has_free(needed):
            raise ValueError(
                f"width {self.width} and max_tokens {self.budget} need a cache of "
                f"{pool.size_for(needed) * pool.page_size} tokens; it has {pool.free * pool.page_size}"
            )
        slots = self._take_slots(pool)
        beams = [Request(self.prompt, SamplingParams(), 1) for _ in range(self.width)]
        try:
            logits = self._read_prompt(runner, pool, beams[0], slots[0])
            for beam in beams[1:]:
                pool.fork(beams[0], beam, shared)
            for beam in beams:
                pool.reserve_prefill(beam, len(self.prompt) + self.budget - 1)
            return self._search(_Beams(runner, beams, slots), logits)
        finally:
            for beam in beams:
                pool.release(beam)
            if pool.states:
                pool.states.allocator.give_back(slots)

    def _take_slots(self, pool: PagePool) -> list[int]:
        """Two for each beam's recurrent state, since a step must not overwrite a parent that others read."""
        if pool.states is None:
            return [NO_SLOT] * (2 * self.width)
        if 2 * self.width > (free := pool.states.allocator.free):
            raise ValueError(
                f"width {self.width} needs {2 * self.width} slots of recurrent state; the cache has {free}, "
                "and gets more with a larger cache_tokens and max_batch"
            )
        return pool.states.allocator.take(2 * self.width)

    def _read_prompt(self, runner: Runner, pool: PagePool, request: Request, slot: int) -> torch.Tensor:
        """Prefill the prompt into the request's pages and that slot. Returns the logits after it."""
        request.tables, start = [[] for _ in pool.groups], 0
        while start < len(self.prompt):
            end = pool.reserve_prefill(request, min(start + runner.chunk_tokens, len(self.prompt)))
            states = [StateUse(slot if start else NO_SLOT, slot)]
            rows = Rows.of([request], [end], runner.width, runner.device, states)
            hidden = runner.prefill_step.read(self.prompt[start:end], [0, end - start], rows, end)
            pool.release_behind(request, end // pool.page_size)
            start = end
        return runner.decoder.logits(take(hidden, [len(hidden) - 1]))

    def _search(self, beams: "_Beams", logits: torch.Tensor) -> list[Path]:
        """As in transformers, a path may end only from among a step's best `width`."""
        live, ended = [Path([], [], 0.0, 0)], []
        while True:
            self.check_cancelled()
            paths = list(_extend(live, logits, self.width * (1 + len(self.stops))))
            ended += [path for path in paths[: self.width] if self._ends(path)]
            ended = sorted(ended, key=lambda path: -path.score(self.length_penalty))[: self.width]
            live = [path for path in paths if not self._ends(path)][: self.width]
            if not live or (
                len(ended) == self.width
                and live[0].score(self.length_penalty) <= ended[-1].score(self.length_penalty)
            ):
                return ended
            del logits
            logits = beams.step(live)

    def _ends(self, path: Path) -> bool:
        return path.tokens[-1] in self.stops or len(path.tokens) == self.budget


def _extend(live: list[Path], logits: torch.Tensor, count: int) -> Iterator[Path]:
    """The `count` likeliest paths that are one token longer, best first. This overwrites the logits."""
    tops, best = logits.max(1)
    # The same two subtractions as in `logprobs`, so these have its bits.
    of_best = scores(logits, best, torch.zeros_like(tops))
    if not of_best.isfinite().all():
        raise FloatingPointError(NOT_FINITE)
    logprobs = logits.sub_(tops[:, None]).add_(of_best[:, None])
    totals = upload([path.total for path in live], logits.device, torch.float32)
    vocabulary, places, sums = logits.shape[1], [], []
    for first in range(0, len(live), RANKED_ROWS):
        rows = slice(first, first + RANKED_ROWS)
        piece = (logprobs[rows] + totals[rows, None]).flatten()
        kept = largest(piece[None], count)[0]
        places.append(kept + first * vocabulary)
        sums.append(piece[kept])
    chosen = torch.cat(places)[largest(torch.cat(sums)[None], count)[0]]
    for place, logprob in zip(chosen.tolist(), logprobs.flatten()[chosen].tolist(), strict=True):
        parent, token = divmod(place, vocabulary)
        tokens, before, total, _ = live[parent]
        yield Path([*tokens, token], [*before, logprob], total + logprob, parent)


class _Beams:
    """The beams' cache. They share the prompt's full pages, and the first one has the rest of it."""

    def __init__(self, runner: Runner, beams: list[Request], slots: list[int]) -> None:
        self._read, self._written = slots[: len(beams)], slots[len(beams) :]
        self._runner, self._prompt = runner, beams[0].prompt
        self._tables = upload([beam.tables for beam in beams], runner.device).flatten(1)
        # For each beam and position, the beam in whose pages that key is.
        self._writers = self._tables.new_zeros(len(beams), len(beams[0].tables[0]) * PAGE_SIZE)

    def step(self, live: list[Path]) -> torch.Tensor:
        """The logits after each path."""
        decoder, device = self._runner.decoder, self._runner.device
        count, first = len(live), len(self._prompt)
        length = first + len(live[0].tokens)
        writers = self._writers[:count]
        writers[:, first:] = take(self._writers[:, first:], [path.parent for path in live])
        writers[:, length - 1] = torch.arange(count, device=device)
        slots = upload([[self._read[path.parent] for path in live], self._written[:count]], device)
        self._read, self._written = self._written, self._read
        batch = Batch(
            upload([length] * count, device),
            self._tables[:count],
            beam_indices=writers[None],
            shared_prefix=(upload([0, count], device), upload([first], device)),
            slots=StateSlots(slots[0], slots[1]),
        )
        return decoder.logits(decoder.forward(upload([path.tokens[-1] for path in live], device), batch))
