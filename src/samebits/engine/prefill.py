"""The model's pass over known tokens. A short one is a CUDA graph, since eagerly the host would be slower."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import torch

from samebits.engine import graphs
from samebits.engine.drafters.base import Drafter, beside
from samebits.engine.rows import Rows
from samebits.engine.transfer import upload
from samebits.models.decoder import Batch, Decoder
from samebits.ops.attention.rule import SHORT_CONTEXT
from samebits.ops.launch import cdiv
from samebits.ops.linear.rule import warm_up_rows

# One sequence's tokens are padded to these, however long its context is.
LONE_SIZES = (16, 32, *range(64, 513, 64))
# Several sequences with short contexts are padded to this many. With long contexts, attention would take the
# padding for work, and split the real work over too few blocks.
GRAPHED_SEQUENCES = 32
# The host sends a layer in the time that an H200 takes for this many tokens, times the square of their width.
HOST_WORK = 512 * 4096**2


class Padded(NamedTuple):
    """What one graph takes. Tokens past those of the sequences belong to one more row, which is padding."""

    tokens: int
    sequences: int
    short: bool  # no sequence is longer than SHORT_CONTEXT


def padded_shapes(hidden: int, max_batch: int) -> list[Padded]:
    """In order of preference. Narrow models have longer graphs, since they keep the host busy for longer."""
    longer = range(LONE_SIZES[-1] + 128, min(HOST_WORK // hidden**2, SHORT_CONTEXT) + 1, 128)
    sizes = [*LONE_SIZES[2:], *longer] if max_batch > 1 else longer
    several = [Padded(size, min(max_batch, GRAPHED_SEQUENCES), True) for size in sizes]
    return [Padded(size, 1, False) for size in LONE_SIZES] + several


class PrefillStep:
    def __init__(
        self, decoder: Decoder, drafters: Sequence[Drafter], chunk_tokens: int, padding: Rows
    ) -> None:
        """`padding` has a row for each sequence that a step may have."""
        self._decoder, self._drafters, self._chunk_tokens = decoder, drafters, chunk_tokens
        shapes = padded_shapes(decoder.spec.hidden, len(padding.words))
        self._shapes = [shape for shape in shapes if shape.tokens <= chunk_tokens]
        most = max(shape.tokens for shape in self._shapes)
        self._padding = padding.words[:1].repeat(GRAPHED_SEQUENCES + 1, 1)
        # The graphs' inputs are these rows, and each row's start followed by the tokens.
        self._words, self._first_token = self._padding.clone(), 4 * cdiv(GRAPHED_SEQUENCES + 2, 4)
        self._input = self._words.new_zeros(self._first_token + most)
        self._hidden = self._input.new_empty(most, decoder.spec.hidden, dtype=decoder.weights.embedding.dtype)
        self._graphs: dict[Padded, torch.cuda.CUDAGraph] = {}

    def read(self, tokens: list[int], starts: list[int], rows: Rows, longest: int) -> torch.Tensor:
        """The hidden states of tokens that end sequences of up to `longest`. They last until the next one."""
        count, sequences, device = len(tokens), len(rows.words), self._decoder.device
        fitting = (s for s in self._shapes if count <= s.tokens and sequences <= s.sequences)
        shape = next((s for s in fitting if not s.short or longest <= SHORT_CONTEXT), None)
        if shape is None or not self._graphs:
            return self._forward(upload(tokens, device), upload(starts, device), rows, longest)
        torch.cat([rows.words, self._padding[sequences:]], out=self._words)
        given = [*starts, *[count] * (self._first_token - len(starts)), *tokens]
        self._input[: self._first_token + shape.tokens] = upload(given + [0] * (shape.tokens - count), device)
        self._graphs[shape].replay()
        return self._hidden[:count]

    def warm_up(self) -> None:
        """Ask for every kernel that a pass can need."""
        device = self._decoder.device
        for_attention = product(graphs.batch_sizes(self._chunk_tokens), (0, SHORT_CONTEXT + 1))
        for size, longest in sorted({*for_attention, *product(warm_up_rows(self._chunk_tokens), [0])}):
            tokens, starts = upload([0] * size, device), upload([0, size], device)
            self._forward(tokens, starts, Rows(self._padding[:1]), longest, warmup=True)
        for shape in self._shapes:
            self._input.zero_()
            self._padded(shape, warmup=True)

    def capture(self) -> None:
        steps = {shape: partial(self._padded, shape) for shape in sorted(self._shapes, reverse=True)}
        self._graphs = graphs.capture(steps, self._decoder.device)

    def _padded(self, shape: Padded, warmup: bool = False) -> None:
        size, sequences, short = shape
        tokens, starts = self._input[self._first_token :][:size], self._input[: sequences + 2]
        starts[-1:].fill_(size)
        rows, longest = Rows(self._words[: sequences + 1]), 0 if short else SHORT_CONTEXT + 1
        self._hidden[:size] = self._forward(tokens, starts, rows, longest, warmup)

    def _forward(
        self, tokens: torch.Tensor, starts: torch.Tensor, rows: Rows, longest: int, warmup: bool = False
    ) -> torch.Tensor:
        # One bound on the queries, however few they are, keeps prefills off the kernels for few rows.
        bounds = self._chunk_tokens, SHORT_CONTEXT if longest <= SHORT_CONTEXT else None
        batch = Batch(rows.field("length"), rows.page_table, starts, *bounds, slots=rows.prefill_slots())
        readers = [drafter.prefilling(tokens, batch, warmup) for drafter in self._drafters]
        with beside(readers) as taps:
            return self._decoder.forward(tokens, batch, warmup, taps)
