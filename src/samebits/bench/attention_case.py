"""Random operands for timing one `attention` problem."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from samebits.bench.timing import copies_for
from samebits.ops.attention import attention

PAGE_SIZE = 32


class AttentionCase:
    """One new token, or the whole prompt, for each of `batch` sequences of one length in shuffled pages."""

    def __init__(
        self, batch: int, length: int, queries: int = 1, heads: tuple[int, int] = (32, 8), d: int = 128
    ) -> None:
        self.queries = queries
        pages = batch * length // PAGE_SIZE
        self.bytes = 4 * batch * length * heads[1] * d
        self.copies, self.calls = (copies_for(self.bytes), 16) if queries == 1 else (1, 4)
        shape = (self.copies, 2, pages, heads[1], PAGE_SIZE, d)
        self.storage = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        self.caches = [copy.transpose(2, 3).unbind() for copy in self.storage]
        self.table = torch.randperm(pages, device="cuda", dtype=torch.int32).view(batch, -1)
        self.lengths = self.table.new_full([batch], length)
        self.q = self.storage.new_empty(batch * queries, heads[0], d).normal_()
        self.q_starts = (torch.arange(batch + 1, device="cuda") * queries).int() if queries > 1 else None
        self.out = torch.empty_like(self.q)

    def call(self, index: int) -> torch.Tensor:
        layout: dict[str, Any] = {"page_table": self.table, "q_starts": self.q_starts}
        return attention(
            self.q, *self.caches[index], self.lengths, **layout, max_q_len=self.queries, out=self.out
        )

    @functools.cached_property
    def _dense(self) -> list[tuple[torch.Tensor, ...]]:
        return [copy[:, self.table.long()].transpose(2, 3).flatten(3, 4).unbind() for copy in self.storage]

    def _dense_attention(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        q = q.unflatten(0, (-1, self.queries)).transpose(1, 2)
        return F.scaled_dot_product_attention(q, k, v, is_causal=self.queries > 1, enable_gqa=True).transpose(
            1, 2
        )

    def expected(self) -> torch.Tensor:
        return self._dense_attention(self.q.float(), *(cache.float() for cache in self._dense[0]))

    def sdpa(self, backend: SDPBackend, index: int) -> torch.Tensor:
        """On a contiguous copy of the cache."""
        with sdpa_kernel(backend):
            return self._dense_attention(self.q, *self._dense[index])

    @functools.cached_property
    def _xqa_scratch(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.q.new_zeros(256 << 20, dtype=torch.uint8), self.q.new_zeros(1 << 16, dtype=torch.uint32)

    def xqa(self, index: int) -> torch.Tensor:
        from flashinfer import xqa

        k, v = self.storage[index]
        layout = self.table, self.lengths[:, None].view(torch.uint32)
        xqa(
            self.q[:, None],
            k,
            v,
            *layout,
            self.out[:, None],
            *self._xqa_scratch,
            *k.shape[1:3],
            kv_layout="HND",
        )
        return self.out
