"""From the checked arguments of `attention` to its kernel launches."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from samebits.attention_args import AttentionArgs
from samebits.kernels.attention import AttentionConfig, attention_kernel
from samebits.kernels.batch import Batch
from samebits.kernels.key_lanes import TILE
from samebits.kernels.merge import merge_kernel
from samebits.ops import attention_rule
from samebits.ops.attention_rule import FEW_ROWS, Pass, Problem
from samebits.ops.cache import MAX_LENGTH, Turning, cache_fields, cache_strides, count_tiles
from samebits.ops.checks import Meta
from samebits.ops.launch import Launch, Target, cdiv, next_power_of_2
from samebits.reference.attention import Masking

MERGE_FEW = 512


class Options(NamedTuple):
    """The arguments of `attention` that are not tensors or scales."""

    masking: Masking
    latent: bool
    out_dtype: torch.dtype | None
    return_lse: bool
    max_seq_len: int | None
    max_q_len: int | None
    turning: Turning
    pdl: str


def _reads_once(m: AttentionArgs, o: Options) -> bool:
    dv = m.v_cache.shape[3]
    return o.latent and dv == next_power_of_2(dv)


def _problem(m: AttentionArgs, batch: Batch, o: Options) -> Problem:
    (kv_heads, dv), d, size = m.v_cache.shape[2:], m.q.shape[2], m.k_cache.dtype.itemsize
    longest = 1 if m.q_starts is None else o.max_q_len or batch.tokens
    return Problem(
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
        tile_bytes=TILE.value * size * (next_power_of_2(d - dv * _reads_once(m, o)) + next_power_of_2(dv)),
        quantized=size == 1,
    )


def _config(
    m: AttentionArgs, p: Problem, o: Options, passes: list[Pass], index: int, pdl: bool
) -> AttentionConfig:
    fields, step, caches = cache_fields(m, o.latent, o.turning, pdl), passes[index], (m.k_cache, m.v_cache)
    scale, softcap, causal, window, chunk = o.masking
    run = math.gcd(fields["page_size"], TILE.value)
    dense = all(cache.strides[3] == 1 for cache in caches)
    gapless = m.k_cache.strides[1] == p.d and (o.latent or m.v_cache.strides[1] == p.dv)
    return AttentionConfig(
        **fields,
        group=p.group,
        lanes=attention_rule.count_lanes(p.kv_heads, p.d),
        scale=float(p.d**-0.5 if scale is None else scale),
        softcap=softcap and float(softcap),
        causal=causal,
        window=window and min(window, MAX_LENGTH),
        chunk=chunk and min(chunk, MAX_LENGTH),
        parts=2 if p.quantized else 1,
        paired=dense and not any(n % 2 for cache in caches for n in (*cache.strides[:3], cache.misalignment)),
        reads_once=_reads_once(m, o),
        k_step=m.k_cache.strides[1],
        v_step=m.v_cache.strides[1],
        run=1 if step.scope == "token" or m.beam_indices is not None else run,
        adjacent=run if gapless else 1,
        scope=step.scope,
        shares=passes[-1].scope == "group",
        appends=m.k is not None and index == 0,
        resumes=index > 0,
        stores=step.splits > 0,
        block_m=step.block_m,
        threads=32 * step.warps,
        keys_as_rows=step.keys_as_rows,
        prefetch=step.prefetch if pdl and dense and m.beam_indices is None else 0,
        early=o.pdl == "early",
    )


def _count_blocks(m: AttentionArgs, batch: Batch, c: AttentionConfig) -> int:
    if c.scope == "token":
        return c.kv_heads * count_tiles(m, batch, 1, 1) * cdiv(c.group, c.block_m)
    if c.scope == "group":
        return c.kv_heads * (batch.tokens * c.group // c.block_m + batch.groups + 2)
    return c.kv_heads * count_tiles(m, batch, c.block_m, c.group)


def _merge(m: AttentionArgs, batch: Batch, c: AttentionConfig, target: Target) -> Launch:
    """A few rows are spread over many threads, for latency. Many rows keep their loads 16 bytes wide."""
    width, heads = next_power_of_2(c.dv), c.kv_heads * c.group
    few = batch.tokens * heads * width <= MERGE_FEW * target.sms
    rows, run = 1 if few else max(512 // width, 1), max(next_power_of_2(batch.slots), 8)
    return Launch(
        merge_kernel,
        (count_tiles(m, batch, 1, 1) * cdiv(heads, rows),),
        (cache_strides(m), batch.packed(), replace(c, block_m=rows, run=run)),
        m.q.device,
        target,
        warps=min(max(rows * width // 32, 1), 4),
        registers=128,
    )


def plan_launches(
    m: AttentionArgs, batch: Batch, o: Options, target: Target
) -> tuple[Meta | None, tuple[Launch, ...]] | None:
    """The scratch and the launches, or None if the new tokens are to be appended by a kernel of their own."""
    p = _problem(m, batch, o)
    # A beam may read another's new token, which one launch could not wait for.
    if m.k is not None and (p.longest * p.group > FEW_ROWS or o.latent or m.beam_indices is not None):
        return None
    passes = attention_rule.choose(p, target)
    batch = batch._replace(slots=attention_rule.count_slots(p))
    device, strides = m.q.device, cache_strides(m)
    launches = []
    for index, step in enumerate(passes):
        c, splits = _config(m, p, o, passes, index, target.overlaps(o.pdl)), step.splits or 1
        grid, constants = (
            (_count_blocks(m, batch, c), splits),
            (strides, batch._replace(splits=splits).packed(), c),
        )
        launches.append(
            Launch(
                attention_kernel,
                grid,
                constants,
                device,
                target,
                warps=step.warps,
                stages=step.stages,
                registers=step.registers,
            )
        )
    if passes[-1].splits:
        launches.append(_merge(m, batch, c, target))
    states = Meta.fresh((attention_rule.scratch_bytes(p) // 4,), torch.float32, device)
    return states if passes[0].splits else None, tuple(launches)
