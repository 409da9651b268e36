"""`append_kv`."""

import functools
from typing import Any, NamedTuple

import torch

from samebits.kernels.append import AppendArgs, AppendConfig, append_kernel
from samebits.operands import FLOATS, HALVES, Rope
from samebits.ops import launch
from samebits.ops.cache import MAX_LENGTH, cache_strides, check_cache, page_size
from samebits.ops.checks import Meta, describe, need_choice, need_tensor, restore
from samebits.ops.launch import PDL_MODES, PLANS_KEPT, Launch, cdiv, next_power_of_2
from samebits.ops.rows import norm_parts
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
    if rope is not None and not isinstance(rope, Rope):
        raise TypeError(f"rope is a {type(rope).__name__}; it must be a samebits.Rope")
    q_weight, q_eps = norm_parts(rope and rope.q_norm, "rope.q_norm")
    k_weight, k_eps = norm_parts(rope and rope.k_norm, "rope.k_norm")
    inputs = (k, v, k_cache, v_cache, seq_lens, page_table, q_starts, rope and rope.table, q_weight, k_weight, q)
    plan = _plan(describe((*inputs, None)), rope and rope.style, q_eps, k_eps, pdl)
    if plan.launch is None:
        return reference.append_kv(k, v, k_cache, v_cache, seq_lens, page_table, q_starts, q, rope)
    out = plan.out.empty() if plan.out else None
    plan.launch(AppendArgs(*inputs, out))
    return out


class _Plan(NamedTuple):
    out: Meta | None
    launch: Launch | None


@functools.lru_cache(PLANS_KEPT)
def _plan(key: tuple[Any, ...], style: str | None, q_eps: float | None, k_eps: float | None, pdl: str) -> _Plan:
    m = AppendArgs(*restore(key))
    need_choice("pdl", pdl, PDL_MODES)
    need_tensor("k", m.k, HALVES, ["T", "Hkv", "D"])
    batch = check_cache(m, "k")
    tokens, _, d = m.k.shape
    kv_heads, dv = m.v_cache.shape[2:]
    dtype, device = m.k.dtype, m.k.device
    need_tensor("k", m.k, HALVES, [tokens, kv_heads, d])
    need_tensor("v", m.v, [dtype], [tokens, kv_heads, dv], device)
    if m.q is not None:
        need_tensor("q", m.q, [dtype], [tokens, "Hq", d], device)
    positions, rotary = MAX_LENGTH, 0
    if m.table is not None:
        need_tensor("rope.table", m.table, [torch.float32], device=device)
        positions, rotary = m.table.shape
        if rotary > d:
            raise ValueError(f"rope.table is {rotary} wide; it must be at most the head size, {d}")
    for name, weight in (("rope.q_norm.weight", m.q_weight), ("rope.k_norm.weight", m.k_weight)):
        if weight is not None:
            need_tensor(name, weight, FLOATS, [d], device)

    target = launch.target_of(device)
    if target is None:
        return _Plan(None, None)
    out = m.q and Meta.fresh(m.q.shape, dtype, device)
    config = AppendConfig(
        q_heads=m.q.shape[1] if m.q else 0,
        kv_heads=kv_heads,
        d=d,
        dv=dv,
        page_size=page_size(m),
        rotary=rotary,
        neox=style == "neox",
        q_eps=q_eps,
        k_eps=k_eps,
        block_h=1024 // next_power_of_2(d),
        pdl=target.overlaps(pdl),
    )
    grid = (
        tokens if m.q_starts is None else tokens + batch.sequences + 1,
        cdiv(kv_heads, config.block_h) + cdiv(config.q_heads, config.block_h),
    )
    constants = (cache_strides(m._replace(out=out)), *batch, positions, config)
    return _Plan(out, Launch(append_kernel, grid, constants, device, target))
