"""The mask function: from transformers' padding mask to the arguments of `attention`.

The order in which attention adds keys follows their positions. Left padding and a cropped window both shift
keys in transformers' cache, so they are then gathered into pages, each at its position in its own sequence.
"""

from typing import Any

import torch

from samebits.ops.launch import cdiv

PAGE = 64


class Layout:
    """Where one forward pass has its keys, in all the layers of one kind.

    It is no dataclass, since FSDP rebuilds those among a layer's arguments.
    """

    def __init__(
        self, keys: int, options: dict[str, Any], gather: tuple[torch.Tensor, torch.Tensor] | None
    ) -> None:
        self.keys = keys  # the last of the cache's columns that count
        self.options = options  # for `attention`
        self.gather = gather  # the row and the column that fill each slot of a page

    def arrange(self, states: torch.Tensor) -> torch.Tensor:
        """transformers' keys or values [B, Hkv, L, D], as a cache for `attention`."""
        states = states.transpose(1, 2)
        if states.shape[1] != self.keys:
            if states.shape[1] < self.keys:
                raise ValueError(f"a layer's cache has {states.shape[1]} keys; the mask needs {self.keys}")
            states = states[:, -self.keys :]
        return states if self.gather is None else states[self.gather]

    def positions(self, queries: int) -> torch.Tensor:
        """Each query's position in its sequence, [B x queries]. Left padding is at 0."""
        lengths = self.options["seq_lens"]
        return (lengths[:, None] + torch.arange(-queries, 0, device=lengths.device)).clamp(min=0).flatten()


def token_spans(mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The column of each row's first token, and of its last, as [B, 1]."""
    counts = mask.cumsum(1)
    tokens = counts[:, -1:]
    first, last = (counts == 0).sum(1, keepdim=True), (counts < tokens).sum(1, keepdim=True)
    if (holes := last - first >= tokens).any():
        raise ValueError(
            f"attention_mask has a hole in row {holes.nonzero()[0, 0]}; a row's tokens must be adjacent, "
            "so pad on the left to generate"
        )
    return first, last


def _pages(
    first: torch.Tensor, last: torch.Tensor, dropped: int, total: int
) -> tuple[torch.Tensor, tuple[torch.Tensor, torch.Tensor]]:
    """The page table and the `gather`, for a cache that holds the columns from `dropped` to `total`."""

    def upto(end: int) -> torch.Tensor:
        return torch.arange(end, device=first.device)

    count = cdiv(total - dropped, PAGE) + (dropped > 0)
    rows, skipped = upto(len(first))[:, None], (dropped - first).clamp(min=0) // PAGE
    table = rows * count + (upto(cdiv(total, PAGE)) - skipped).clamp(0, count - 1)
    # A slot that no token sees repeats a real key. Padding may hold NaN, which a weight of 0 would not hide.
    columns = torch.minimum(first + skipped * PAGE + upto(count * PAGE), last)
    columns = (columns - dropped).clamp(min=0).view(-1, PAGE)
    return table.int(), (rows.expand(-1, count).reshape(-1, 1), columns)


def make_layout(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int,
    kv_offset: int,
    attention_mask: torch.Tensor | None,
    config: Any,
    device: torch.device,
    local_size: int | None = None,
    **_: Any,
) -> Layout:
    """transformers calls this once a pass for each kind of layer. Only here does the host wait for a mask."""
    total = q_offset + q_length
    if attention_mask is not None and attention_mask.shape != (batch_size, total):
        raise ValueError(
            f"attention_mask has shape {list(attention_mask.shape)}; it must be [{batch_size}, {total}], "
            "with a column for each cached and each new token"
        )
    if kv_offset + kv_length != total:
        raise ValueError(
            "the cache has a fixed length, as a StaticCache does; it must be a DynamicCache, which generate "
            'makes with cache_implementation="dynamic"'
        )
    if kv_offset > max(q_offset + 1 - (local_size or total), 0):
        raise ValueError(f"the cache has dropped {kv_offset} keys, some of which this model still attends to")

    lengths = torch.full((batch_size,), total, dtype=torch.int32, device=device)
    options: dict[str, Any] = {"seq_lens": lengths}
    options["chunk" if getattr(config, "attention_chunk_size", None) else "window"] = local_size
    if q_length > 1:
        starts = torch.arange(0, (batch_size + 1) * q_length, q_length, dtype=torch.int32, device=device)
        options |= {"q_starts": starts, "max_q_len": q_length}
    if attention_mask is not None and not attention_mask.all():
        first, last = token_spans(attention_mask)
        # Right padding counts as tokens, which no real one looks ahead to.
        lengths -= first[:, 0]
    elif kv_offset:
        last = lengths[:, None] - 1
        first = torch.zeros_like(last)
    else:
        return Layout(kv_length, options, None)
    options["page_table"], gather = _pages(first, last, kv_offset, total)
    return Layout(kv_length, options, gather)
