"""`attention`."""

import functools
import math
from typing import Any, Literal, NamedTuple, overload

import torch

from samebits.attention_args import AttentionArgs
from samebits.cpu import attention as cpu_attention
from samebits.cpu.quantize import store
from samebits.cpu.spans import Masking
from samebits.kernels.attention.batch import BatchSizes
from samebits.operands import BYTES, FLOATS, FP8, HALVES, Rope, Scale
from samebits.ops import launch
from samebits.ops.attention.append import AppendPlan, plan_append
from samebits.ops.attention.cache import (
    INDEX,
    RopeOptions,
    check_cache,
    check_new_tokens,
    check_scale,
    is_latent,
    rope_parts,
)
from samebits.ops.attention.cache_bridge import receive
from samebits.ops.attention.launches import AttentionOptions, plan_launches
from samebits.ops.bridge import Bridge, Results, describe_example, example
from samebits.ops.checks import (
    Meta,
    as_scale,
    describe,
    need_bound,
    need_choice,
    need_one_scale,
    need_pair,
    need_tensor,
    plan_output,
    restore,
)
from samebits.ops.dispatch import Op
from samebits.ops.gradients.attention import record_attention
from samebits.ops.launch import PDL_MODES, PLANS_KEPT, Launch, allocate
from samebits.settings import as_python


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
    (table, q_weight, k_weight), rope_options = rope_parts(rope)
    k, v = (None, None) if new_kv is None else need_pair("new_kv", new_kv, "(k, v)")
    starts = lens = None
    if shared_prefix is not None:
        starts, lens = need_pair("shared_prefix", shared_prefix, "(group starts, prefix lengths)")
    if not (k_scale is v_scale is q_scale is out_scale is None):
        k_scale, v_scale, q_scale, out_scale = map(as_scale, (k_scale, v_scale, q_scale, out_scale))
    # These are in the order of `AttentionArgs` and `AttentionOptions`. Named tuples would take longer to
    # make, and longer for Triton's launcher to read.
    args = (
        q, k_cache, v_cache, seq_lens, page_table, v_page_table, q_starts, k_scale, v_scale, draft_mask,
        k, v, table, q_weight, k_weight, q_scale, sinks, beam_indices, starts, lens, out_scale,
        out, None, workspace,
    )  # fmt: skip
    masking = (scale, softcap, causal, window, chunk)
    options = (masking, out_dtype, return_lse, max_seq_len, max_q_len, rope_options, pdl)
    result, lse = _ATTENTION.call(args, options)
    return (result, lse) if return_lse else result


def _run(args: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[torch.Tensor, Any]:
    """Return out and the lse. `args` and `options` are in the order of their named tuples."""
    (
        q, k_cache, v_cache, seq_lens, page_table, v_page_table, q_starts, k_scale, v_scale, draft_mask,
        k, v, table, q_weight, k_weight, q_scale, sinks, beam_indices, starts, lens, out_scale,
        out, lse, workspace,
    ) = args  # fmt: skip
    latent = is_latent(k_cache, v_cache)
    plan = _plan(describe(args), latent, options)
    if latent and v_scale is None:
        v_scale = k_scale
    if plan.append is not None:
        rotated = plan.append.run((
            q if plan.append.out else None, k_cache, v_cache, seq_lens, page_table, v_page_table, q_starts,
            k_scale, v_scale, draft_mask, k, v, table, q_weight, k_weight,
        ))  # fmt: skip
        q = q if rotated is None else rotated
        k = v = table = q_weight = k_weight = None

    if out is None:
        out = allocate(plan.out)
    if plan.lse is not None:
        lse = allocate(plan.lse)
    states = plan.states and (allocate(plan.states) if workspace is None else workspace.view(torch.float32))
    pointers = (
        q, k_cache, v_cache, seq_lens, page_table, v_page_table, q_starts, k_scale, v_scale, draft_mask,
        k, v, table, q_weight, k_weight, q_scale, sinks, beam_indices, starts, lens, out_scale,
        out, lse, states,
    )  # fmt: skip
    if plan.launches:
        for step in plan.launches:
            step(pointers)
    elif len(out):
        o = _name_options(latent, options)
        real, real_lse = cpu_attention.attention(AttentionArgs(*pointers), o.masking, o.max_seq_len)
        out.copy_(store(real, out.dtype, out_scale))
        lse = real_lse if o.return_lse else None
    return out, lse


class _Plan(NamedTuple):
    out: Meta
    lse: Meta | None
    states: Meta | None = None
    launches: tuple[Launch, ...] = ()
    append: AppendPlan | None = None  # set if `new_kv` is appended by a launch of its own


def _name_options(latent: bool, options: tuple[Any, ...]) -> AttentionOptions:
    masking, out_dtype, return_lse, max_seq_len, max_q_len, rope_options, pdl = as_python(options)
    masking, rope_options = Masking(*masking), RopeOptions(*rope_options)
    return AttentionOptions(masking, out_dtype, return_lse, max_seq_len, max_q_len, rope_options, pdl, latent)


def _results(args: tuple[Any, ...], options: tuple[Any, ...]) -> Results:
    args, latent = receive(args)
    plan, shape = _plan(describe_example(args), latent, example(options)), _out_shape(AttentionArgs(*args))
    return (shape, plan.out), plan.lse and (shape[:2], plan.lse)


_BRIDGE = Bridge("attention", lambda args, options: _run(receive(args)[0], options), _results, 2)
_OPTIONS = (Masking._fields, "out_dtype", "return_lse", "max_seq_len", "max_q_len", "rope", "pdl")
_OUTS = [AttentionArgs._fields.index("out")]
_ATTENTION = Op("attention", _run, _BRIDGE, _OPTIONS, _OUTS, cached=True, differentiate=record_attention)


def _out_shape(m: AttentionArgs) -> tuple[int, ...]:
    return *m.q.shape[:2], m.v_cache.shape[3]


def _check_masking(m: AttentionArgs, masking: Masking) -> None:
    scale, softcap, causal, window, chunk = masking
    if scale is not None and not (isinstance(scale, int | float) and math.isfinite(scale)):
        raise ValueError(f"scale is {scale!r}; it must be a finite number")
    if softcap is not None and not (isinstance(softcap, int | float) and 0 < softcap < 2.0**100):
        raise ValueError(f"softcap is {softcap!r}; it must be a finite number above 0, or None")
    need_bound("window", window, least=1)
    need_bound("chunk", chunk, least=1)
    for name, value in (("window", window), ("chunk", chunk), ("draft_mask", m.draft_mask)):
        if value is not None and not causal:
            raise ValueError(f"{name} is given with causal=False; it needs causal attention")


def _check_sharing(m: AttentionArgs, batch: BatchSizes) -> BatchSizes:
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


def _check(m: AttentionArgs, o: AttentionOptions) -> BatchSizes:
    need_choice("pdl", o.pdl, PDL_MODES)
    need_tensor("q", m.q, (*HALVES, FP8) if m.k is None else HALVES, ["T", "Hq", "D"])
    batch = check_cache(m, "q", o.latent, o.max_seq_len)
    heads, kv_heads, device = m.q.shape[1], m.k_cache.shape[2], m.q.device
    if heads % kv_heads or not heads:
        raise ValueError(f"q has {heads} heads; it must have a multiple of k_cache's {kv_heads}")
    if m.k is not None:
        check_new_tokens(m, m.q, o.rope_options)
    elif m.table is not None:
        raise ValueError(
            "rope is given without new_kv; it rotates the new keys with the queries, and needs both"
        )
    check_scale("q_scale", m.q_scale, m.q.shape[:2], device)
    if m.sinks is not None:
        need_tensor("sinks", m.sinks, FLOATS, [heads], device)
    _check_masking(m, o.masking)
    need_bound("max_q_len", o.max_q_len)
    if m.states is not None:
        need_tensor("workspace", m.states, [torch.uint8], ["bytes"], device)
        if m.states.strides != (1,) or m.states.misalignment or m.states.shape[0] % 16:
            raise ValueError("workspace must be contiguous, and start and end on a multiple of 16 bytes")
    return _check_sharing(m, batch)


@functools.lru_cache(PLANS_KEPT)
def _plan(key: tuple[Any, ...], latent: bool, options: tuple[Any, ...]) -> _Plan:
    m = AttentionArgs(*restore(key))
    if latent and m.v_scale is None:
        m = m._replace(v_scale=m.k_scale)
    return _make_plan(m, _name_options(latent, options))


def _make_plan(m: AttentionArgs, o: AttentionOptions) -> _Plan:
    batch = _check(m, o)
    shape, device = _out_shape(m), m.q.device
    usual = FP8 if m.out_scale is not None else torch.bfloat16 if m.q.dtype == FP8 else m.q.dtype
    out = plan_output(m.out, o.out_dtype, usual, (*FLOATS, *BYTES), shape, device)
    if m.out_scale is not None:
        need_one_scale("out_scale", m.out_scale, device)
        if out.dtype not in BYTES:
            raise TypeError(f"out_scale is given for a {out.dtype} output; it needs e4m3 or int8")
    lse = Meta.fresh(shape[:2], torch.float32, device) if o.return_lse else None
    target = launch.target_of(device)
    planned = plan_launches(m._replace(out=out), batch, o, target) if target and batch.tokens else None
    if planned is None and m.k is not None:
        append = plan_append(m._replace(q=m.table and m.q), o.latent, o.rope_options, o.pdl)
        appended = m._replace(q=append.out or m.q, k=None, v=None, table=None, q_weight=None, k_weight=None)
        return _make_plan(appended, o._replace(rope_options=RopeOptions()))._replace(append=append)
    if planned is None:
        return _Plan(out, lse)
    states, launches = planned
    if states and m.states and m.states.shape[0] < 4 * states.shape[0]:
        raise ValueError(f"workspace has {m.states.shape[0]} bytes; this call needs {4 * states.shape[0]}")
    return _Plan(out, lse, states, launches)
