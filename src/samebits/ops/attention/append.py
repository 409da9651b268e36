"""`append_kv`."""

import functools
from typing import Any, NamedTuple

import torch

from samebits.attention_args import AttentionArgs
from samebits.cpu import append as cpu_append
from samebits.kernels.attention.append import AppendConfig, append_kernel
from samebits.kernels.attention.batch import pack
from samebits.operands import HALVES, Rope, Scale
from samebits.ops import launch
from samebits.ops.attention.cache import (
    RopeOptions,
    cache_fields,
    cache_strides,
    check_cache,
    check_new_tokens,
    count_tiles,
    is_latent,
    rope_parts,
)
from samebits.ops.attention.cache_bridge import receive
from samebits.ops.bridge import Bridge, Results, describe_example, example
from samebits.ops.checks import Meta, as_scale, describe, need_choice, need_tensor, restore
from samebits.ops.dispatch import Op
from samebits.ops.launch import PDL_MODES, PLANS_KEPT, Launch, allocate, cdiv, next_power_of_2

# An append's arguments are the fields of `AttentionArgs` ahead of this one.
_APPEND_FIELDS = AttentionArgs._fields.index("q_scale")
_UNUSED = (None,) * (AttentionArgs._fields.index("out") - _APPEND_FIELDS)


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
    """Store k [T, Hkv, D] and v [T, Hkv, Dv] as their sequences' last positions, rotating k by `rope`.

    The cache and the batch are as `attention` takes them, so the lengths already count these tokens. Scales
    for each token and head are found here, and written. If q [T, Hq, D] is given, it is returned rotated.
    """
    tensors, rope_options = rope_parts(rope)
    k_scale = None if k_scale is None else as_scale(k_scale)
    v_scale = None if v_scale is None else as_scale(v_scale)
    cache = (k_cache, v_cache, seq_lens, page_table, v_page_table, q_starts, k_scale, v_scale, draft_mask)
    args, options = (q, *cache, k, v, *tensors), (rope_options, pdl)
    rotated = _APPEND_KV.call(args, options)
    return None if q is None else rotated


def _run(args: tuple[Any, ...], options: tuple[Any, ...]) -> torch.Tensor | None:
    _, k_cache, v_cache = args[:3]
    return _plan(describe(args), is_latent(k_cache, v_cache), options).run(args)


def plan_append(m: AttentionArgs, latent: bool, rope_options: RopeOptions, pdl: str) -> "AppendPlan":
    """Return the plan for the append that an `attention` call does first."""
    return _plan(m[:_APPEND_FIELDS], latent, (rope_options, pdl))


class AppendPlan(NamedTuple):
    out: Meta | None
    launch: Launch | None
    latent: bool
    rope_options: RopeOptions

    def run(self, args: tuple[Any, ...]) -> torch.Tensor | None:
        if self.launch is None:
            rotated = cpu_append.append_kv(AttentionArgs(*args), self.latent, *self.rope_options)
            return None if rotated is None else rotated.contiguous()
        out = None if self.out is None else allocate(self.out)
        self.launch(args + _UNUSED + (out, None, None))
        return out


def _results(args: tuple[Any, ...], options: tuple[Any, ...]) -> Results:
    args, latent = receive(args)
    plan = _plan(describe_example(args), latent, example(options))
    return [plan.out and (AttentionArgs(*args).q.shape, plan.out)]


_BRIDGE = Bridge("append_kv", lambda args, options: _run(receive(args)[0], options), _results)
_APPEND_KV = Op("append_kv", _run, _BRIDGE, ("rope", "pdl"), cached=True)


@functools.lru_cache(PLANS_KEPT)
def _plan(key: tuple[Any, ...], latent: bool, options: tuple[Any, ...]) -> AppendPlan:
    rope_fields, pdl = options
    m, rope_options = AttentionArgs(*restore(key)), RopeOptions(*rope_fields)
    need_choice("pdl", pdl, PDL_MODES)
    need_tensor("k", m.k, HALVES, ["T", "Hkv", "D"])
    batch = check_cache(m, "k", latent)
    check_new_tokens(m, m.k, rope_options)
    tokens, kv_heads, d = m.k.shape
    device = m.k.device
    if m.q is not None:
        need_tensor("q", m.q, [m.k.dtype], [tokens, "Hq", d], device)

    target, out = launch.target_of(device), m.q and Meta.fresh(m.q.shape, m.q.dtype, device)
    if target is None:
        return AppendPlan(out, None, latent, rope_options)
    q_heads, block_h = m.q.shape[1] if m.q else 0, 1024 // next_power_of_2(d)
    fields = cache_fields(m, latent, rope_options, target.overlaps(pdl))
    config = AppendConfig(**fields, q_heads=q_heads, block_h=block_h)
    grid = (count_tiles(m, batch, 1, 1), cdiv(kv_heads, block_h) + cdiv(q_heads, block_h))
    constants = (cache_strides(m._replace(out=out)), pack(batch), config)
    return AppendPlan(out, Launch(append_kernel, grid, constants, device, target), latent, rope_options)
