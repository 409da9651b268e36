"""Beam search. No key is ever copied: a beam writes to pages of its own, and reads its ancestors'."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from samebits.engine.pages import PagePool
from samebits.engine.request import NOT_FINITE, Request, SamplingParams
from samebits.engine.rows import Rows
from samebits.engine.runner import Runner
from samebits.engine.scoring import RANKED_ROWS, largest, scores
from samebits.engine.transfer import take, upload
from samebits.models.decoder import Batch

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
        if (needed := shared + self.width * own) > pool.free:
            raise ValueError(
                f"width {self.width} and max_tokens {self.budget} need a cache of {needed * pool.page_size} "
                f"tokens; it has {pool.free * pool.page_size}"
            )
        pages = pool.take(needed)
        try:
            tables = [pages[:shared] + pages[shared + i * own :][:own] for i in range(self.width)]
            return self._search(_Beams(runner, self.prompt, tables, pool.page_size))
        finally:
            pool.give_back(pages)

    def _search(self, beams: "_Beams") -> list[Path]:
        """As in transformers, a path may end only from among a step's best `width`."""
        live, ended, logits = [Path([], [], 0.0, 0)], [], beams.read_prompt()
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
    """The beams' cache. The first one's pages hold the prompt."""

    def __init__(self, runner: Runner, prompt: list[int], tables: list[list[int]], page_size: int) -> None:
        self._runner, self._prompt, self._first_pages = runner, prompt, tables[0]
        self._tables = upload(tables, runner.device)
        # For each beam and position, the beam in whose pages that key is.
        self._writers = self._tables.new_zeros(len(tables), len(tables[0]) * page_size)

    def read_prompt(self) -> torch.Tensor:
        """The logits after the prompt."""
        runner, prompt = self._runner, self._prompt
        request = Request(prompt, SamplingParams(), 1, pages=self._first_pages)
        for start in range(0, len(prompt), runner.chunk_tokens):
            tokens = prompt[start : start + runner.chunk_tokens]
            end = start + len(tokens)
            hidden = runner.prefill_step.read(
                tokens, [0, len(tokens)], Rows.of([request], [end], runner.width, runner.device), end
            )
        return runner.decoder.logits(take(hidden, [len(hidden) - 1]))

    def step(self, live: list[Path]) -> torch.Tensor:
        """The logits after each path."""
        decoder, device = self._runner.decoder, self._runner.device
        count, first = len(live), len(self._prompt)
        length = first + len(live[0].tokens)
        writers = self._writers[:count]
        writers[:, first:] = take(self._writers[:, first:], [path.parent for path in live])
        writers[:, length - 1] = torch.arange(count, device=device)
        batch = Batch(
            upload([length] * count, device),
            self._tables[:count],
            beam_indices=writers[None],
            shared_prefix=(upload([0, count], device), upload([first], device)),
        )
        return decoder.logits(decoder.forward(upload([path.tokens[-1] for path in live], device), batch))
