"""`attention`."""

import functools
import math
from typing import Any, Literal, NamedTuple, overload

import torch

from samebits.kernels.attention import (
    STATE_EXTRA,
    AttentionArgs,
    AttentionConfig,
    attention_kernel,
    merge_kernel,
)
from samebits.kernels.cache import Batch
from samebits.kernels.softmax_state import TILE, count_segments
from samebits.operands import FLOATS, HALVES, Rope
from samebits.ops import launch
from samebits.ops.append import append_kv
from samebits.ops.cache import (
    MAX_LENGTH,
    Turning,
    cache_fields,
    cache_strides,
    check_cache,
    check_new_tokens,
    count_tiles,
    rope_parts,
)
from samebits.ops.checks import Meta, describe, need_choice, need_tensor, plan_output, restore
from samebits.ops.launch import (
    LATENCY_REGISTERS,
    PDL_MODES,
    PLANS_KEPT,
    Launch,
    Target,
    cdiv,
    next_power_of_2,
)
from samebits.reference import attention as reference

MAX_SCRATCH_BYTES = 256 << 20
# The most rows of a sequence, (tokens x heads in a group), for each height of tile.
FEW_ROWS, SOME_ROWS = 16, 32


class Options(NamedTuple):
    scale: float | None
    window: int | None
    causal: bool
    out_dtype: torch.dtype | None
    return_lse: bool
    max_seq_len: int | None
    max_q_len: int | None
    turning: Turning
    pdl: str


class Schedule(NamedTuple):
    block_m: int
    splits: int  # blocks that share out a tile's keys; 0 for one that folds them in registers
    warps: int
    stages: int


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
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    causal: bool = True,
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
    are its last positions; without it T = S. `window` counts the query's own key. Returns out [T, Hq, Dv],
    and with `return_lse` the float32 natural log of the softmax's denominator, [T, Hq].

    The cache already holds the new tokens, unless `new_kv` gives their (k, v). Then this call does all that
    `append_kv` would do first, `rope` included, with the same bits.

    `max_seq_len` and `max_q_len` bound the lengths from the host. They size the work and change no bit.
    """
    if new_kv is not None and not (isinstance(new_kv, tuple | list) and len(new_kv) == 2):
        raise TypeError(f"new_kv is a {type(new_kv).__name__}; it must be a pair of tensors, (k, v)")
    rope_tensors, turning = rope_parts(rope)
    options = Options(scale, window, causal, out_dtype, return_lse, max_seq_len, max_q_len, turning, pdl)
    layout = (k_cache, v_cache, seq_lens, page_table, q_starts)
    inputs: tuple[Any, ...] = (q, *layout, *(new_kv or (None, None)), *rope_tensors)
    plan = _plan(describe((*inputs, out, None, workspace)), options)
    if new_kv is not None and plan.appends_first:
        turned = append_kv(
            *new_kv, *layout[:3], q=q, page_table=page_table, q_starts=q_starts, rope=rope, pdl=pdl
        )
        inputs = (turned, *layout, *[None] * 5)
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
        real, real_lse = reference.attention(
            inputs[0], *layout, scale=scale, window=window, causal=causal, limit=max_seq_len
        )
        out.copy_(real)
        lse = real_lse if return_lse else None
    return out if lse is None else (out, lse)


class _Plan(NamedTuple):
    out: Meta
    lse: Meta | None
    states: Meta | None = None
    launches: tuple[Launch, ...] = ()
    appends_first: bool = False  # a fused input takes a launch of its own


def _choose(m: AttentionArgs, batch: Batch, o: Options, target: Target) -> Schedule:
    _, heads, d = m.q.shape
    kv_heads, dv = m.v_cache.shape[2:]
    group = heads // kv_heads
    longest = 1 if m.q_starts is None else o.max_q_len or batch.tokens
    rows = longest * group
    tile_bytes = 2 * TILE.value * (next_power_of_2(d) + next_power_of_2(dv))
    if rows > SOME_ROWS:
        block_m, warps = (128, 8) if max(d, dv) <= 128 else (64, 4)
        return Schedule(block_m, 0, warps, min(3, (target.shared_bytes - 40960) // tile_bytes) or 1)

    block_m = FEW_ROWS if rows <= FEW_ROWS else SOME_ROWS
    stages = min(3, (target.shared_bytes - 32768) // tile_bytes) or 1
    blocks = batch.sequences * cdiv(rows, block_m) * kv_heads
    scratch = 4 * batch.tokens * heads * count_segments(batch.capacity) * (dv + STATE_EXTRA.value)
    if blocks >= 1.5 * target.sms or scratch > MAX_SCRATCH_BYTES:
        return Schedule(block_m, 0, 4, stages)
    keys = min(batch.capacity, (o.window or MAX_LENGTH) + longest + TILE.value)
    return Schedule(block_m, max(min(2 * target.sms // max(blocks, 1), cdiv(keys, TILE.value)), 1), 4, stages)


def _check(m: AttentionArgs, o: Options) -> Batch:
    need_choice("pdl", o.pdl, PDL_MODES)
    need_tensor("q", m.q, HALVES, ["T", "Hq", "D"])
    batch = check_cache(m, "q", o.max_seq_len)
    heads, kv_heads = m.q.shape[1], m.k_cache.shape[2]
    if heads % kv_heads or not heads:
        raise ValueError(f"q has {heads} heads; it must have a multiple of k_cache's {kv_heads}")
    if m.k is not None:
        check_new_tokens(m, batch.tokens)
    elif m.table is not None:
        raise ValueError(
            "rope is given without new_kv; it turns the new keys with the queries, and needs both"
        )
    if o.scale is not None and not (isinstance(o.scale, int | float) and math.isfinite(o.scale)):
        raise ValueError(f"scale is {o.scale!r}; it must be a finite number")
    if o.window is not None and not (isinstance(o.window, int) and o.window >= 1):
        raise ValueError(f"window is {o.window!r}; it must be an integer of at least 1, or None")
    if o.window is not None and not o.causal:
        raise ValueError("window is given with causal=False; a window needs causal attention")
    if o.max_q_len is not None and o.max_q_len < 0:
        raise ValueError(f"max_q_len is {o.max_q_len}; it must be at least 0")
    if m.states is not None:
        need_tensor("workspace", m.states, [torch.uint8], ["bytes"], m.q.device)
        if m.states.strides != (1,) or m.states.misalignment or m.states.shape[0] % 16:
            raise ValueError("workspace must be contiguous, and start and end on a multiple of 16 bytes")
    return batch


@functools.lru_cache(PLANS_KEPT)
def _plan(key: tuple[Any, ...], o: Options) -> _Plan:
    m = AttentionArgs(*restore(key))
    batch = _check(m, o)
    tokens, heads, d = m.q.shape
    kv_heads, dv = m.v_cache.shape[2:]
    device = m.q.device
    out = plan_output(m.out, o.out_dtype, m.q.dtype, FLOATS, (tokens, heads, dv), device)
    lse = Meta.fresh((tokens, heads), torch.float32, device) if o.return_lse else None
    target = launch.target_of(device)
    if target is None or not tokens:
        return _Plan(out, lse, appends_first=True)

    schedule = _choose(m, batch, o, target)
    if m.k is not None and schedule.block_m > SOME_ROWS:
        return _Plan(out, lse, appends_first=True)
    fields = cache_fields(m, o.turning, target.overlaps(o.pdl))
    config = AttentionConfig(
        **fields,
        group=heads // kv_heads,
        run=math.gcd(fields["page_size"], TILE.value),
        scale=(d**-0.5 if o.scale is None else o.scale) * math.log2(math.e),
        causal=o.causal,
        window=o.window and min(o.window, MAX_LENGTH),
        block_m=schedule.block_m,
        keys_as_rows=schedule.block_m <= SOME_ROWS,
        prefetch=schedule.splits > 0
        and target.overlaps(o.pdl)
        and m.k_cache.strides[3] == m.v_cache.strides[3] == 1,
        early=o.pdl == "early",
    )
    segments = count_segments(batch.capacity)
    constants = (cache_strides(m._replace(out=out, states=None)), *batch, segments)
    main = Launch(
        attention_kernel,
        (count_tiles(m, batch, config.block_m, config.group) * kv_heads, schedule.splits or 1),
        (*constants, schedule.splits or 1, config),
        device,
        target,
        warps=schedule.warps,
        stages=schedule.stages,
    )
    if not schedule.splits:
        return _Plan(out, lse, launches=(main,))

    states = Meta.fresh((tokens * heads * segments * (dv + STATE_EXTRA.value),), torch.float32, device)
    if m.states is not None and m.states.shape[0] < 4 * states.shape[0]:
        raise ValueError(f"workspace has {m.states.shape[0]} bytes; this call needs {4 * states.shape[0]}")
    grid = (count_tiles(m, batch, 1, 1) * heads,)
    merge = Launch(
        merge_kernel,
        grid,
        (*constants, config),
        device,
        target,
        warps=max(next_power_of_2(dv) // 32, 1),
        registers=LATENCY_REGISTERS,
    )
    return _Plan(out, lse, states, (main, merge))
