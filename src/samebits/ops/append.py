"""`append_kv`."""

import functools
from typing import Any, NamedTuple

import torch

from samebits.attention_args import AttentionArgs
from samebits.kernels.append import AppendConfig, append_kernel
from samebits.kernels.batch import pack
from samebits.operands import HALVES, Rope, Scale
from samebits.ops import launch
from samebits.ops.cache import (
    Turning,
    cache_fields,
    cache_strides,
    check_cache,
    check_new_tokens,
    count_tiles,
    is_latent,
    rope_parts,
)
from samebits.ops.checks import Meta, as_scale, describe, need_choice, need_tensor, restore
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
    v_page_table: torch.Tensor | None = None,
    q_starts: torch.Tensor | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    draft_mask: torch.Tensor | None = None,
    rope: Rope | None = None,
    pdl: str = "safe",
) -> torch.Tensor | None:
    """Store k [T, Hkv, D] and v [T, Hkv, Dv] as their sequences' last positions, turning k by `rope`.

    The cache and the batch are as `attention` takes them, so the lengths already count these tokens. Scales
    for each token and head are found here, and written. Returns q [T, Hq, D] turned likewise, if it is given.
    """
    tensors, turning = rope_parts(rope)
    layout = (k_cache, v_cache, seq_lens, page_table, v_page_table, q_starts)
    args = AttentionArgs(q, *layout, as_scale(k_scale), as_scale(v_scale), draft_mask, k, v, *tensors)
    return append(args, is_latent(k_cache, v_cache), turning, pdl)


def append(args: AttentionArgs, latent: bool, turning: Turning, pdl: str) -> torch.Tensor | None:
    plan = _plan(describe(args), latent, turning, pdl)
    if plan.launch is None:
        return reference.append_kv(args, latent, *turning)
    out = plan.out.empty() if plan.out else None
    plan.launch(args._replace(out=out))
    return out


class _Plan(NamedTuple):
    out: Meta | None
    launch: Launch | None


@functools.lru_cache(PLANS_KEPT)
def _plan(key: tuple[Any, ...], latent: bool, turning: Turning, pdl: str) -> _Plan:
    m = AttentionArgs(*restore(key))
    need_choice("pdl", pdl, PDL_MODES)
    need_tensor("k", m.k, HALVES, ["T", "Hkv", "D"])
    batch = check_cache(m, "k", latent)
    check_new_tokens(m, m.k, turning)
    tokens, kv_heads, d = m.k.shape
    device = m.k.device
    if m.q is not None:
        need_tensor("q", m.q, [m.k.dtype], [tokens, "Hq", d], device)

    target = launch.target_of(device)
    if target is None:
        return _Plan(None, None)
    out = m.q and Meta.fresh(m.q.shape, m.q.dtype, device)
    q_heads, block_h = m.q.shape[1] if m.q else 0, 1024 // next_power_of_2(d)
    fields = cache_fields(m, latent, turning, target.overlaps(pdl))
    config = AppendConfig(**fields, q_heads=q_heads, block_h=block_h)
    grid = (count_tiles(m, batch, 1, 1), cdiv(kv_heads, block_h) + cdiv(q_heads, block_h))
    constants = (cache_strides(m._replace(out=out)), pack(batch), config)
    return _Plan(out, Launch(append_kernel, grid, constants, device, target))
