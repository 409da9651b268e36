"""Random operands for timing one `attention` or `merge_states` problem."""

import functools
import itertools
import random
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from samebits.bench.timing import copies_for
from samebits.operands import FP8
from samebits.ops.attention.merge import merge_states
from samebits.ops.attention.op import attention
from samebits.ops.launch import cdiv

PAGE_SIZE = 32
# The float32 result is found for this many queries at a time, which bounds its memory.
CHECKED_QUERIES = 4096
# The draft masks of eight tokens.
DRAFTS = {"chain": (1, 3, 7, 15, 31, 63, 127, 255), "tree": (1, 3, 5, 11, 19, 37, 75, 165)}


class Shape(NamedTuple):
    """`batch` sequences of up to `length` keys, in shuffled pages."""

    batch: int
    length: int
    queries: int = 1
    fp8: bool = False
    drafts: str | None = None
    prefix: int = 0  # keys that all the sequences share
    latent: bool = False  # 128 query heads on one of 576, in place of `heads`
    heads: tuple[int, int] = (32, 8)  # query and KV
    head_size: int = 128
    half: torch.dtype = torch.bfloat16
    shortest: int | None = None  # if given, the lengths go from this to `length` in equal ratios

    def lengths(self) -> list[int]:
        """In no order, but the same on every run."""
        if self.shortest is None:
            return [self.length] * self.batch
        ratio = (self.length / self.shortest) ** (1 / (self.batch - 1))
        lengths = [round(self.shortest * ratio**index) for index in range(self.batch)]
        return random.Random(0).sample(lengths, self.batch)


class AttentionCase:
    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        batch, length, queries, fp8, drafts, prefix, latent, counts, head_size, half, _ = shape
        heads, kv_heads, d, self.dv = (128, 1, 576, 512) if latent else (*counts, head_size, head_size)
        dtype, sides, lengths = FP8 if fp8 else half, 1 if latent else 2, shape.lengths()
        self.bytes = (sum(lengths) - (batch - 1) * prefix) * sides * kv_heads * d * dtype.itemsize
        self.copies, self.calls = (copies_for(self.bytes), 16) if queries < length else (1, 4)

        shared, own = prefix // PAGE_SIZE, cdiv(length - prefix, PAGE_SIZE)
        pages = torch.randperm(shared + batch * own, device="cuda", dtype=torch.int32)
        self.table = torch.cat([pages[:shared].expand(batch, -1), pages[shared:].view(batch, own)], 1)
        size = (self.copies, sides, len(pages), kv_heads, PAGE_SIZE, d)
        self.storage = torch.randn(size, device="cuda", dtype=half).to(dtype)
        self.caches = [(copy[0], copy[-1, ..., : self.dv]) for copy in self.storage.transpose(3, 4)]
        self.lengths = pages.new_tensor(lengths)
        self.q = torch.randn(batch * queries, heads, d, device="cuda", dtype=half)
        self.out = self.q.new_empty(batch * queries, heads, self.dv)

        self.mask = drafts and pages.new_tensor(DRAFTS[drafts] * batch)[:, None]
        self.options: dict[str, Any] = {"page_table": self.table, "max_q_len": queries, "out": self.out}
        if queries > 1:
            self.options["q_starts"] = (torch.arange(batch + 1, device="cuda") * queries).int()
        if drafts == "tree":
            self.options["draft_mask"] = self.mask
        if prefix:
            self.options["shared_prefix"] = pages.new_tensor([0, batch]), pages.new_tensor([prefix])

    def call(self, index: int, pdl: str = "safe") -> torch.Tensor:
        return attention(self.q, *self.caches[index], self.lengths, **self.options, pdl=pdl)

    def _gather(self, index: int) -> list[torch.Tensor]:
        """Keys and values as [batch, Hkv, length, D]."""
        pages = (cache.to(self.q.dtype)[self.table.long()] for cache in self.caches[index])
        return [x.flatten(1, 2)[:, : self.shape.length].transpose(1, 2).contiguous() for x in pages]

    def expected(self) -> torch.Tensor:
        queries, length = self.shape.queries, self.shape.length
        seen = torch.ones(queries, length, device="cuda", dtype=torch.bool).tril(length - queries)
        if isinstance(self.mask, torch.Tensor):
            seen[:, -queries:] = self.mask[:queries] >> torch.arange(queries, device="cuda") & 1
        beyond = torch.arange(length, device="cuda") >= self.lengths[:, None, None, None]
        keys, values = self._gather(0)
        q = self.q.float().unflatten(0, (-1, queries)).unflatten(2, (keys.shape[1], -1))
        out = q.new_empty(*q.shape[:-1], self.dv)
        for head, first in itertools.product(range(keys.shape[1]), range(0, queries, CHECKED_QUERIES)):
            rows = slice(first, first + CHECKED_QUERIES)
            scores = torch.einsum(
                "bqgd,bkd->bgqk", q[:, rows, head] * q.shape[-1] ** -0.5, keys[:, head].float()
            )
            weights = (
                scores.masked_fill_(~seen[rows], -torch.inf).masked_fill_(beyond, -torch.inf).softmax(-1)
            )
            out[:, rows, head] = torch.einsum("bgqk,bkd->bqgd", weights, values[:, head].float())
        return out.flatten(2, 3).flatten(0, 1)

    @functools.cached_property
    def _dense(self) -> list[list[torch.Tensor]]:
        return [self._gather(index) for index in range(self.copies)]

    def sdpa(self, backend: SDPBackend, index: int) -> torch.Tensor:
        """On a contiguous copy of the cache, so the lengths must be equal."""
        q, (k, v) = self.q.unflatten(0, (-1, self.shape.queries)).transpose(1, 2), self._dense[index]
        with sdpa_kernel(backend):
            out = F.scaled_dot_product_attention(q, k, v, is_causal=self.shape.queries > 1, enable_gqa=True)
        return out.transpose(1, 2)


class MergeCase:
    """Two states of 32 heads of 128, in base 2."""

    def __init__(self, tokens: int) -> None:
        self.bytes = 3 * tokens * 32 * (2 * 128 + 4)  # written as well as read
        self.copies, self.calls = copies_for(self.bytes * 2 // 3), 64
        self.outs = torch.randn(self.copies, 2, tokens, 32, 128, device="cuda", dtype=torch.bfloat16)
        self.lses = torch.randn(self.copies, 2, tokens, 32, device="cuda")
        self.out = torch.empty_like(self.outs[0, 0])

    def call(self, index: int) -> torch.Tensor:
        return merge_states(self.outs[index].unbind(), self.lses[index].unbind(), log_base=2)[0]

    def expected(self) -> torch.Tensor:
        weights = torch.exp2(self.lses[0])[..., None]
        return (self.outs[0] * weights).sum(0) / weights.sum(0)
