"""From the checked arguments of `attention` to its kernel launches."""

import dataclasses
import math
from typing import NamedTuple

import torch

from samebits.attention_args import AttentionArgs
from samebits.cpu.spans import Masking
from samebits.kernels.attention.batch import BatchSizes, pack
from samebits.kernels.attention.kernel import attention_kernel
from samebits.kernels.attention.key_lanes import TILE
from samebits.kernels.attention.merge import FoldConfig, merge_kernel
from samebits.kernels.attention.plan import AttentionConfig
from samebits.kernels.attention.specialized.kernel import specialized_kernel
from samebits.kernels.attention.specialized.ring import SpecializedConfig
from samebits.ops.attention import rule as attention_rule
from samebits.ops.attention import specialized_rule
from samebits.ops.attention.cache import (
    MAX_LENGTH,
    WIDE_LATENT,
    RopeOptions,
    cache_fields,
    cache_strides,
    count_tiles,
)
from samebits.ops.attention.rule import AttentionProblem, Pass
from samebits.ops.checks import Meta
from samebits.ops.launch import Launch, Target, cdiv, next_power_of_2

MAX_GRID_HEIGHT = 65535
# A sequence with up to this many rows appends its new tokens in the attention kernel.
FUSED_ROWS = 32


class AttentionOptions(NamedTuple):
    """The arguments of `attention` that are not tensors or scales."""

    masking: Masking
    out_dtype: torch.dtype | None
    return_lse: bool
    max_seq_len: int | None
    max_q_len: int | None
    rope_options: RopeOptions
    pdl: str
    latent: bool  # v_cache is a view of k_cache's first columns


def _aligned(x: Meta) -> bool:
    """Whether Triton can tell that each head begins on a multiple of 16 bytes, and has no gaps."""
    return x.strides[-1] == 1 and not any(n % 16 for n in (*x.strides[:-1], x.misalignment))


def _problem(m: AttentionArgs, batch: BatchSizes, o: AttentionOptions) -> AttentionProblem:
    (kv_heads, dv), d, size = m.v_cache.shape[2:], m.q.shape[2], m.k_cache.dtype.itemsize
    longest = 1 if m.q_starts is None else o.max_q_len or batch.tokens
    # MLA's queries are copied to shared memory as they are.
    copied = (m.k_cache, m.q) if (d, dv) == WIDE_LATENT else (m.k_cache, m.v_cache)
    return AttentionProblem(
        tokens=batch.tokens,
        sequences=batch.sequences,
        longest=longest if m.draft_mask is None else min(longest, 32 * m.draft_mask.shape[1]),
        capacity=batch.capacity,
        reach=min(batch.capacity, o.masking.window or MAX_LENGTH, o.masking.chunk or MAX_LENGTH),
        groups=batch.groups,
        drafts=m.draft_mask is not None,
        kv_heads=kv_heads,
        group=m.q.shape[1] // kv_heads,
        d=d,
        dv=dv,
        itemsize=size,
        copyable=m.k is None
        and m.beam_indices is None
        and all(_aligned(x) and x.dtype == m.k_cache.dtype for x in copied),
    )


def _config(
    m: AttentionArgs, p: AttentionProblem, o: AttentionOptions, passes: list[Pass], index: int, pdl: bool
) -> AttentionConfig:
    fields, step, caches = (
        cache_fields(m, o.latent, o.rope_options, pdl),
        passes[index],
        (m.k_cache, m.v_cache),
    )
    scale, softcap, causal, window, chunk = o.masking
    run = math.gcd(fields["page_size"], TILE.value)
    dense = all(cache.strides[3] == 1 for cache in caches)
    gapless = m.k_cache.strides[1] == p.d and (o.latent or m.v_cache.strides[1] == p.dv)
    c = AttentionConfig(
        **fields,
        group=p.group,
        lanes=attention_rule.count_lanes(p),
        scale=float(p.d**-0.5 if scale is None else scale),
        softcap=softcap and float(softcap),
        causal=causal,
        window=window and min(window, MAX_LENGTH),
        chunk=chunk and min(chunk, MAX_LENGTH),
        parts=2 // p.itemsize,
        paired=dense and not any(n % 2 for cache in caches for n in (*cache.strides[:3], cache.misalignment)),
        aligned=all(map(_aligned, caches)),
        reads_once=p.reads_once,
        k_step=m.k_cache.strides[1],
        v_step=m.v_cache.strides[1],
        run=1 if step.scope == "token" or m.beam_indices is not None else run,
        adjacent=run if gapless else 1,
        scope=step.scope,
        shares=passes[-1].scope == "group",
        appends=m.k is not None and index == 0,
        leads=index == 0 and len(passes) > 1,
        resumes=index > 0,
        stores=step.splits > 0,
        one_lane=step.one_lane,
        block_m=step.block_m,
        threads=32 * step.warps,
        keys_as_rows=step.keys_as_rows,
        by_head=step.by_head,
        prefetch=step.prefetch and pdl and dense and m.beam_indices is None,
        early=o.pdl == "early",
    )
    if not step.lag:
        return c
    return SpecializedConfig(**vars(c), stages=step.stages, lag=step.lag)


def _grid(m: AttentionArgs, batch: BatchSizes, splits: int, c: AttentionConfig) -> tuple[int, int, int]:
    """Tiles go on the slow axes, so that a spare one never starts ahead of a share of a full one."""
    if c.scope == "token":
        tiles = count_tiles(m, batch, 1, 1) * cdiv(c.group, c.block_m)
    elif c.scope == "group":
        tiles = batch.tokens * c.group // c.block_m + batch.groups + 2
    else:
        tiles = count_tiles(m, batch, c.block_m, c.group)
    layers = cdiv(tiles, MAX_GRID_HEIGHT)
    return c.kv_heads * splits, cdiv(tiles, layers), layers


def _merge(m: AttentionArgs, batch: BatchSizes, c: AttentionConfig, target: Target) -> Launch:
    """Plan the merge. Few rows are spread over many threads for latency, and many keep 16-byte loads."""
    width, heads = next_power_of_2(c.dv), c.kv_heads * c.group
    few = batch.tokens * heads * width <= 512 * target.sms
    rows, slots = 1 if few else max(512 // width, 1), max(next_power_of_2(batch.slots), 8)
    settled = not c.pdl or c.early or c.resumes
    same = {field.name: getattr(c, field.name) for field in dataclasses.fields(FoldConfig)[:-3]}
    # A thread holds a column of every slot at once.
    registers = 128 if slots <= 32 else 255
    if few and not settled and slots <= 16 and width <= 128 and m.q_starts is not None:
        # With any more, only two blocks would fit on an SM beside one of attention's.
        registers = 80
    return Launch(
        merge_kernel,
        (count_tiles(m, batch, 1, 1) * cdiv(heads, rows),),
        (cache_strides(m), pack(batch), FoldConfig(**same, block_m=rows, slots=slots, settled=settled)),
        m.q.device,
        target,
        warps=min(max(rows * width // 32, 1), 4),
        registers=registers,
    )


def plan_launches(
    m: AttentionArgs, batch: BatchSizes, o: AttentionOptions, target: Target
) -> tuple[Meta | None, tuple[Launch, ...]] | None:
    """Return the scratch and the launches, or None if a kernel of its own must append the new tokens."""
    p = _problem(m, batch, o)
    # A beam may read another's new token, which one launch could not wait for.
    if m.k is not None and (p.longest * p.group > FUSED_ROWS or p.wide or m.beam_indices is not None):
        return None
    passes = attention_rule.choose(p, target)
    passes[-1] = specialized_rule.choose(p, passes[-1], len(passes) > 1, target) or passes[-1]
    batch = batch._replace(slots=attention_rule.count_slots(p))
    device, strides = m.q.device, cache_strides(m)
    launches = []
    for index, step in enumerate(passes):
        c, splits = _config(m, p, o, passes, index, target.overlaps(o.pdl)), step.splits or 1
        grid, constants = (
            _grid(m, batch, splits, c),
            (strides, pack(batch._replace(splits=splits)), c),
        )
        launches.append(
            Launch(
                specialized_kernel if step.lag else attention_kernel,
                grid,
                constants,
                device,
                target,
                warps=step.warps,
                stages=1 if step.lag else step.stages,
                registers=step.registers,
                # A wait covers only the kernel before, and later passes load inputs ahead of theirs.
                overlaps=not c.leads,
            )
        )
    if passes[-1].splits:
        launches.append(_merge(m, batch, c, target))
    states = Meta.fresh((attention_rule.scratch_bytes(p) // 4,), torch.float32, device)
    return states if passes[0].splits else None, tuple(launches)
