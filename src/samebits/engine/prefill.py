"""The model's pass over known tokens. A short one is a CUDA graph, since eagerly the host would be slower."""

from collections.abc import Sequence
from functools import partial

import torch

from samebits.engine import graphs
from samebits.engine.drafters.base import Drafter, beside
from samebits.engine.rows import Rows
from samebits.engine.transfer import upload
from samebits.models.decoder import Batch, Decoder
from samebits.ops.attention.rule import SHORT_CONTEXT

# One sequence's tokens are padded to these.
GRAPHED = (16, 32, *range(64, 513, 64))


class PrefillStep:
    def __init__(
        self, decoder: Decoder, drafters: Sequence[Drafter], chunk_tokens: int, padding: Rows
    ) -> None:
        self._decoder, self._drafters, self._chunk_tokens = decoder, drafters, chunk_tokens
        # The graphs' input. The tokens past the first row's belong to the second, which is padding.
        self._rows = Rows(padding.words.repeat(2, 1))
        self._input = padding.words.new_zeros(4 + GRAPHED[-1])
        self._hidden = self._input.new_empty(
            GRAPHED[-1], decoder.spec.hidden, dtype=decoder.weights.embedding.dtype
        )
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def read(self, tokens: list[int], starts: list[int], rows: Rows, longest: int) -> torch.Tensor:
        """The hidden states of tokens that end sequences of up to `longest`. They last until the next one."""
        count, device = len(tokens), self._decoder.device
        if not self._graphs or len(rows.words) > 1 or count > GRAPHED[-1]:
            return self._forward(upload(tokens, device), upload(starts, device), rows, longest)
        size = next(size for size in GRAPHED if size >= count)
        self._rows.words[:1] = rows.words
        self._input[: 4 + size] = upload([0, count, 0, 0, *tokens, *[0] * (size - count)], device)
        self._graphs[size].replay()
        return self._hidden[:count]

    def warm_up(self) -> None:
        """Ask for every kernel that a pass can need. Schedules change only past a power of two."""
        device = self._decoder.device
        for size in graphs.batch_sizes(self._chunk_tokens):
            for longest in (0, SHORT_CONTEXT + 1):
                tokens, starts = upload([0] * size, device), upload([0, size], device)
                self._forward(tokens, starts, Rows(self._rows.words[:1]), longest, warmup=True)
        for size in GRAPHED:
            self._padded(size, warmup=True)

    def capture(self) -> None:
        steps = {size: partial(self._padded, size) for size in reversed(GRAPHED)}
        self._graphs = graphs.capture(steps, self._decoder.device)

    def _padded(self, size: int, warmup: bool = False) -> None:
        tokens, starts = self._input[4 : 4 + size], self._input[:3]
        starts[2:].fill_(size)
        self._hidden[:size] = self._forward(tokens, starts, self._rows, SHORT_CONTEXT + 1, warmup)

    def _forward(
        self, tokens: torch.Tensor, starts: torch.Tensor, rows: Rows, longest: int, warmup: bool = False
    ) -> torch.Tensor:
        # One bound on the queries, however few they are, keeps prefills off the kernels for few rows.
        bounds = self._chunk_tokens, SHORT_CONTEXT if longest <= SHORT_CONTEXT else None
        batch = Batch(rows.field("length"), rows.page_table, starts, *bounds, slots=rows.prefill_slots())
        readers = [drafter.prefilling(tokens, batch, warmup) for drafter in self._drafters]
        with beside(readers) as taps:
            return self._decoder.forward(tokens, batch, warmup, taps)
