"""A step's attention on vLLM's cache, in place."""

from dataclasses import dataclass
from typing import Any

import torch

from samebits.operands import FP8, Rope
from samebits.ops.attention.append import append_kv
from samebits.ops.attention.op import attention


@dataclass
class Step:
    """Where a step's tokens sit. The tensors are vLLM's own, which it refills before it replays a graph."""

    tokens: int
    seq_lens: torch.Tensor
    page_table: torch.Tensor
    q_starts: torch.Tensor
    max_q_len: int
    max_seq_len: int


def attend(
    step: Step,
    q: torch.Tensor,
    new_kv: tuple[torch.Tensor, torch.Tensor] | None,
    cache: torch.Tensor,
    scales: tuple[torch.Tensor, torch.Tensor],
    rope: Rope | None,
    out: torch.Tensor,
    **options: Any,
) -> None:
    """Store `new_kv`, then attend. Rows past the step's tokens are padding, and are left alone.

    `cache` is [pages, Hkv, page_size, 2 D], with each key ahead of its value. Under `scales` its bytes are
    e4m3. A 16-bit cache ignores them.
    """
    rows = slice(step.tokens)
    decodes = step.max_q_len == 1 and step.tokens == len(step.seq_lens)
    layout: dict[str, Any] = {"page_table": step.page_table, "q_starts": None if decodes else step.q_starts}
    if cache.itemsize == 1:
        cache = cache.view(FP8)
        layout["k_scale"], layout["v_scale"] = scales
    k_cache, v_cache = cache.transpose(1, 2).chunk(2, -1)
    queries = q[rows]
    # vLLM lets a request read prefix pages that another fills in the same step. So new tokens are stored by
    # a kernel of their own, and attention loads nothing ahead of it.
    if new_kv is not None:
        k, v = (x[rows] for x in new_kv)
        rotated = append_kv(
            k, v, k_cache, v_cache, step.seq_lens, q=queries if rope else None, rope=rope, **layout
        )
        queries = queries if rotated is None else rotated
    bounds: dict[str, Any] = {"max_q_len": step.max_q_len, "max_seq_len": step.max_seq_len}
    attention(queries, k_cache, v_cache, step.seq_lens, out=out[rows], **layout, **bounds, **options)
