"""Random operands for timing one `attention` problem."""

import torch
import torch.nn.functional as F

import samebits as sb
from samebits.bench.timing import copies_for

PAGE_SIZE = 32


class AttentionCase:
    """`queries` new tokens for each of `batch` sequences of one length, in shuffled pages."""

    def __init__(self, batch: int, length: int, queries: int = 1, heads: tuple[int, int] = (32, 8), d: int = 128) -> None:
        self.length, self.queries = length, queries
        pages = batch * length // PAGE_SIZE
        self.bytes = 4 * batch * length * heads[1] * d
        self.copies = copies_for(self.bytes) if queries < length else 1
        shape = (self.copies, 2, pages, heads[1], PAGE_SIZE, d)
        self.storage = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        self.caches = [copy.transpose(2, 3).unbind() for copy in self.storage]
        self.table = torch.randperm(pages, device="cuda", dtype=torch.int32).view(batch, -1)
        self.lengths = self.table.new_full([batch], length)
        self.q = self.storage.new_empty(batch * queries, heads[0], d).normal_()
        self.q_starts = (torch.arange(batch + 1, device="cuda") * queries).int() if queries > 1 else None
        self.out = torch.empty_like(self.q)
        self._dense: list[tuple[torch.Tensor, ...]] = []

    def call(self, index: int) -> torch.Tensor:
        return sb.attention(
            self.q,
            *self.caches[index],
            self.lengths,
            page_table=self.table,
            q_starts=self.q_starts,
            max_q_len=self.queries,
            out=self.out,
        )

    def sdpa(self, index: int) -> torch.Tensor:
        """torch's SDPA on a contiguous copy of the cache, for one query or a whole prompt."""
        if not self._dense:
            self._dense = [copy[:, self.table.long()].transpose(2, 3).flatten(3, 4).unbind() for copy in self.storage]
        q = self.q.unflatten(0, (-1, self.queries)).transpose(1, 2)
        out = F.scaled_dot_product_attention(q, *self._dense[index], is_causal=self.queries > 1, enable_gqa=True)
        return out.transpose(1, 2)
