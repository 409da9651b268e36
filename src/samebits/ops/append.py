"""`append_kv`."""

import functools
from typing import Any, NamedTuple

import torch

from samebits.kernels.append import AppendArgs, AppendConfig, append_kernel
from samebits.operands import HALVES, Rope
from samebits.ops import launch
from samebits.ops.cache import (
    Turning,
    cache_fields,
    cache_strides,
    check_cache,
    check_new_tokens,
    count_tiles,
    rope_parts,
)
from samebits.ops.checks import Meta, describe, need_choice, need_tensor, restore
from samebits.ops.launch import PDL_MODES, PLANS_KEPT, Launch, cdiv, next_power_of_2
from samebits.reference import append as reference


def append_kv(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    q: torch.Tensor | None = None,
    page_table: torch.Tensor | None = None,
    q_starts: torch.Tensor | None = None,
    rope: Rope | None = None,
    pdl: str = "safe",
) -> torch.Tensor | None:
    """Store k [T, Hkv, D] and v [T, Hkv, Dv] as their sequences' last positions, turning k by `rope`.

    The cache, `seq_lens`, `page_table` and `q_starts` are as `attention` takes them, so the lengths
    already count these tokens. Returns q [T, Hq, D] turned likewise, if it is given.
    """
    tensors, turning = rope_parts(rope)
    inputs = (q, k_cache, v_cache, seq_lens, page_table, q_starts, k, v, *tensors)
    plan = _plan(describe((*inputs, None)), turning, pdl)
    if plan.launch is None:
        return reference.append_kv(k, v, k_cache, v_cache, seq_lens, page_table, q_starts, q, rope)
    out = plan.out.empty() if plan.out else None
    plan.launch(AppendArgs(*inputs, out))
    return out


class _Plan(NamedTuple):
    out: Meta | None
    launch: Launch | None


@functools.lru_cache(PLANS_KEPT)
def _plan(key: tuple[Any, ...], turning: Turning, pdl: str) -> _Plan:
    m = AppendArgs(*restore(key))
    need_choice("pdl", pdl, PDL_MODES)
    need_tensor("k", m.k, HALVES, ["T", "Hkv", "D"])
    batch = check_cache(m, "k")
    check_new_tokens(m, batch.tokens)
    tokens, kv_heads, d = m.k.shape
    device = m.k.device
    if m.q is not None:
        need_tensor("q", m.q, [m.k.dtype], [tokens, "Hq", d], device)

    target = launch.target_of(device)
    if target is None:
        return _Plan(None, None)
    out = m.q and Meta.fresh(m.q.shape, m.q.dtype, device)
    q_heads, block_h = m.q.shape[1] if m.q else 0, 1024 // next_power_of_2(d)
    config = AppendConfig(**cache_fields(m, turning, target.overlaps(pdl)), q_heads=q_heads, block_h=block_h)
    grid = (count_tiles(m, batch, 1, 1), cdiv(kv_heads, block_h) + cdiv(q_heads, block_h))
    constants = (cache_strides(m._replace(out=out)), *batch, config)
    return _Plan(out, Launch(append_kernel, grid, constants, device, target))
