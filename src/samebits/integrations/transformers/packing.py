"""A batch as whole sequences that lie end to end, with nothing cached before them.

That is what a packed batch is, and what the backward pass of attention takes. Padding is one more sequence.
"""

from itertools import pairwise
from typing import Any

import torch

from samebits.integrations.transformers.masks import PAGE
from samebits.ops.gradients.attention import Sequences
from samebits.ops.launch import cdiv


def first_columns(positions: torch.Tensor) -> torch.Tensor:
    """Where positions [B, Q] do not follow on from the one before, as at the start of every row."""
    return positions.diff(prepend=positions[:, :1]) != 1


def _offsets(firsts: torch.Tensor) -> list[int]:
    return [*firsts.flatten().nonzero()[:, 0].tolist(), firsts.numel()]


def packed_starts(arguments: dict[str, Any], cache: Any, rows: int, columns: int) -> list[int] | None:
    """Where each sequence starts in the flattened batch, if the decoder's keywords pack several in a row."""
    mask, positions, given = map(arguments.get, ("attention_mask", "position_ids", "cu_seq_lens_q"))
    if given is None:
        # With neither a mask nor a cache, transformers takes a jump in positions for the start of a sequence.
        if mask is not None or cache is not None or positions is None:
            return None
        starts = _offsets(first_columns(positions.expand(rows, columns)))
        return starts if len(starts) > rows + 1 else None
    if mask is not None or cache is not None:
        raise ValueError("cu_seq_lens_q packs sequences in a row, so it takes no attention_mask and no cache")
    starts = given.tolist()
    if starts[:1] != [0] or starts[-1] != rows * columns or starts != sorted(starts):
        raise ValueError(f"cu_seq_lens_q is {starts}; it must rise from 0 to {rows * columns}, the tokens")
    return sorted({*starts, *range(0, rows * columns, columns)})


def padded_starts(mask: torch.Tensor | None, rows: int, columns: int) -> list[int]:
    """As `packed_starts`, for rows of one sequence each. A mask of another shape is refused later."""
    if mask is None or mask.shape != (rows, columns):
        return list(range(0, rows * columns + 1, columns))
    real = mask.bool()
    return _offsets(real.diff(prepend=~real[:, :1]))


class Packing:
    """The arguments of `attention` for some sequences. Those of unequal lengths are gathered into pages."""

    def __init__(self, starts: list[int], device: torch.device) -> None:
        def ints(values: list[int]) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        sizes = [end - first for first, end in pairwise(starts)]
        self.sequences, lengths = Sequences(starts, ints(starts)), ints(sizes)
        firsts = self.sequences.on_device[:-1]
        self.options = {"seq_lens": lengths, "q_starts": self.sequences.on_device, "max_q_len": max(sizes)}
        # Each token's place in its sequence.
        own_firsts = firsts.repeat_interleave(lengths, output_size=starts[-1])
        self.positions = torch.arange(starts[-1], device=device) - own_firsts
        self._gather, self._page_size = None, sizes[0]
        if len(set(sizes)) > 1:
            counts, pages = (lengths + PAGE - 1) // PAGE, sum(cdiv(size, PAGE) for size in sizes)
            first_pages = counts.cumsum(0) - counts
            table = torch.arange(cdiv(max(sizes), PAGE), device=device).minimum(counts[:, None] - 1)
            self.options["page_table"] = (first_pages[:, None] + table).int()
            owners = torch.repeat_interleave(counts.long(), output_size=pages)[:, None]
            places = torch.arange(pages * PAGE, device=device).view(-1, PAGE) - first_pages[owners] * PAGE
            # A slot past a sequence's end repeats its last key, so that it never holds another's NaN.
            self._gather = (firsts[owners] + places.minimum(lengths[owners] - 1)).flatten()
            self._page_size = PAGE

    def arrange(self, states: torch.Tensor) -> torch.Tensor:
        """Keys or values [T, Hkv, D], as a cache for `attention`."""
        slots = states if self._gather is None else states.index_select(0, self._gather)
        return slots.unflatten(0, (-1, self._page_size))
