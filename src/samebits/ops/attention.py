"""`attention`."""

import functools
import math
from typing import Any, Literal, NamedTuple, overload

import torch

from samebits.attention_args import AttentionArgs
from samebits.kernels.batch import Batch
from samebits.operands import BYTES, FLOATS, FP8, HALVES, Rope, Scale
from samebits.ops import launch
from samebits.ops.append import append
from samebits.ops.attention_launch import Options, plan_launches
from samebits.ops.cache import (
    INDEX,
    Turning,
    check_cache,
    check_new_tokens,
    check_scale,
    is_latent,
    rope_parts,
)
from samebits.ops.checks import (
    Meta,
    as_scale,
    describe,
    need_choice,
    need_one_scale,
    need_tensor,
    plan_output,
    restore,
)
from samebits.ops.launch import PDL_MODES, PLANS_KEPT, Launch
from samebits.reference import attention as reference
from samebits.reference.rows import store


def _pair(name: str, value: Any, parts: str) -> Any:
    if value is None:
        return None, None
    if not (isinstance(value, tuple | list) and len(value) == 2 and value[0] is not None):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a pair of tensors, {parts}")
    return value


@overload
def attention(*args: Any, return_lse: Literal[True], **options: Any) -> tuple[torch.Tensor, torch.Tensor]: ...
@overload
def attention(*args: Any, return_lse: Literal[False] = False, **options: Any) -> torch.Tensor: ...
def attention(  # type: ignore[misc]
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    page_table: torch.Tensor | None = None,
    q_starts: torch.Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    draft_mask: torch.Tensor | None = None,
    beam_indices: torch.Tensor | None = None,
    shared_prefix: tuple[torch.Tensor, torch.Tensor] | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: Scale | None = None,
    return_lse: bool = False,
    causal: bool = True,
    chunk: int | None = None,
    q_scale: Scale | None = None,
    v_page_table: torch.Tensor | None = None,
    new_kv: tuple[torch.Tensor, torch.Tensor] | None = None,
    rope: Rope | None = None,
    max_seq_len: int | None = None,
    max_q_len: int | None = None,
    workspace: torch.Tensor | None = None,
    pdl: str = "safe",
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Attention of q [T, Hq, D] over a cache of keys and values.

    The caches are [pages, page_size, Hkv, D] at any strides, or [S, capacity, Hkv, D] with no `page_table`.
    `seq_lens` [S] counts the new tokens too. `q_starts` [S + 1] gives each sequence several queries, which
    are its last positions; without it T = S. Returns out [T, Hq, Dv], and with `return_lse` the float32
    natural log of the softmax's denominator, [T, Hq].

    The cache already holds the new tokens, unless `new_kv` gives their (k, v). Then this call does all that
    `append_kv` would do first, `rope` included, with the same bits.

    `shared_prefix`, `max_seq_len` and `max_q_len` save work, and change no bit. The manual's page on
    attention describes every argument.
    """
    rope_tensors, turning = rope_parts(rope)
    latent = is_latent(k_cache, v_cache)
    if latent and v_scale is None:
        v_scale = k_scale
    layout = (k_cache, v_cache, seq_lens, page_table, v_page_table, q_starts)
    layout += (as_scale(k_scale), as_scale(v_scale), draft_mask)  # type: ignore[assignment]
    new = (*_pair("new_kv", new_kv, "(k, v)"), *rope_tensors)
    groups = _pair("shared_prefix", shared_prefix, "(group starts, prefix lengths)")
    rest = (as_scale(q_scale), sinks, beam_indices, *groups, as_scale(out_scale))
    masking = reference.Masking(scale, softcap, causal, window, chunk)
    options = Options(masking, latent, out_dtype, return_lse, max_seq_len, max_q_len, turning, pdl)

    inputs: tuple[Any, ...] = (q, *layout, *new, *rest)
    plan = _plan(describe((*inputs, out, None, workspace)), options)
    if plan.appends_first:
        turned = append(AttentionArgs(q if rope else None, *layout, *new), latent, turning, pdl)
        inputs = (turned if rope else q, *layout, *[None] * len(new), *rest)
        plan = _plan(describe((*inputs, out, None, workspace)), options._replace(turning=Turning()))

    if out is None:
        out = plan.out.empty()
    lse = plan.lse.empty() if plan.lse else None
    if plan.launches:
        states = plan.states and (plan.states.empty() if workspace is None else workspace.view(torch.float32))
        pointers = AttentionArgs._make((*inputs, out, lse, states))
        for step in plan.launches:
            step(pointers)
    elif len(q):
        real, real_lse = reference.attention(AttentionArgs(*inputs), masking, max_seq_len)
        out.copy_(store(real, out.dtype, out_scale))
        lse = real_lse if return_lse else None
    return out if lse is None else (out, lse)


class _Plan(NamedTuple):
    out: Meta
    lse: Meta | None
    states: Meta | None = None
    launches: tuple[Launch, ...] = ()
    appends_first: bool = False  # a fused input takes a launch of its own


def _check_masking(m: AttentionArgs, masking: reference.Masking) -> None:
    scale, softcap, causal, window, chunk = masking
    if scale is not None and not (isinstance(scale, int | float) and math.isfinite(scale)):
        raise ValueError(f"scale is {scale!r}; it must be a finite number")
    if softcap is not None and not (isinstance(softcap, int | float) and 0 < softcap < 2.0**100):
        raise ValueError(f"softcap is {softcap!r}; it must be a finite number above 0, or None")
    for name, size in (("window", window), ("chunk", chunk)):
        if size is not None and not (isinstance(size, int) and size >= 1):
            raise ValueError(f"{name} is {size!r}; it must be an integer of at least 1, or None")
    for name, value in (("window", window), ("chunk", chunk), ("draft_mask", m.draft_mask)):
        if value is not None and not causal:
            raise ValueError(f"{name} is given with causal=False; it needs causal attention")


def _check_sharing(m: AttentionArgs, batch: Batch) -> Batch:
    if m.beam_indices is not None:
        need_tensor("beam_indices", m.beam_indices, INDEX, ["B", "beams", "capacity"], m.q.device)
        requests, beams, capacity = m.beam_indices.shape
        if requests * beams != batch.sequences:
            raise ValueError(
                f"beam_indices has shape {list(m.beam_indices.shape)}; B x beams must be the number of "
                f"sequences, {batch.sequences}"
            )
        batch = batch._replace(beams=max(beams, 1), capacity=min(batch.capacity, capacity))
    if m.group_starts is not None:
        need_tensor("shared_prefix[1]", m.prefix_lens, INDEX, ["G"], m.q.device)
        batch = batch._replace(groups=m.prefix_lens.shape[0])
        need_tensor("shared_prefix[0]", m.group_starts, INDEX, [batch.groups + 1], m.q.device)
    return batch


def _check(m: AttentionArgs, o: Options) -> Batch:
    need_choice("pdl", o.pdl, PDL_MODES)
    need_tensor("q", m.q, (*HALVES, FP8) if m.k is None else HALVES, ["T", "Hq", "D"])
    batch = check_cache(m, "q", o.latent, o.max_seq_len)
    heads, kv_heads, device = m.q.shape[1], m.k_cache.shape[2], m.q.device
    if heads % kv_heads or not heads:
        raise ValueError(f"q has {heads} heads; it must have a multiple of k_cache's {kv_heads}")
    if m.k is not None:
        check_new_tokens(m, m.q, o.turning)
    elif m.table is not None:
        raise ValueError(
            "rope is given without new_kv; it turns the new keys with the queries, and needs both"
        )
    check_scale("q_scale", m.q_scale, m.q.shape[:2], device)
    if m.sinks is not None:
        need_tensor("sinks", m.sinks, FLOATS, [heads], device)
    _check_masking(m, o.masking)
    if o.max_q_len is not None and o.max_q_len < 0:
        raise ValueError(f"max_q_len is {o.max_q_len}; it must be at least 0")
    if m.states is not None:
        need_tensor("workspace", m.states, [torch.uint8], ["bytes"], device)
        if m.states.strides != (1,) or m.states.misalignment or m.states.shape[0] % 16:
            raise ValueError("workspace must be contiguous, and start and end on a multiple of 16 bytes")
    return _check_sharing(m, batch)


@functools.lru_cache(PLANS_KEPT)
def _plan(key: tuple[Any, ...], o: Options) -> _Plan:
    m = AttentionArgs(*restore(key))
    batch = _check(m, o)
    shape, device = (*m.q.shape[:2], m.v_cache.shape[3]), m.q.device
    usual = FP8 if m.out_scale is not None else torch.bfloat16 if m.q.dtype == FP8 else m.q.dtype
    out = plan_output(m.out, o.out_dtype, usual, (*FLOATS, *BYTES), shape, device)
    if m.out_scale is not None:
        need_one_scale("out_scale", m.out_scale, device)
        if out.dtype not in BYTES:
            raise TypeError(f"out_scale is given for a {out.dtype} output; it needs e4m3 or int8")
    lse = Meta.fresh(shape[:2], torch.float32, device) if o.return_lse else None
    target = launch.target_of(device)
    planned = plan_launches(m._replace(out=out), batch, o, target) if target and batch.tokens else None
    if planned is None:
        return _Plan(out, lse, appends_first=m.k is not None)
    states, launches = planned
    if states and m.states and m.states.shape[0] < 4 * states.shape[0]:
        raise ValueError(f"workspace has {m.states.shape[0]} bytes; this call needs {4 * states.shape[0]}")
    return _Plan(out, lse, states, launches)
