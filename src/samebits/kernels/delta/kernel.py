"""`delta_rule` in three phases: the records, the recurrence, and the gated norm.

Short sequences run them all in one launch, with a block for each head. Long ones have a launch for each
phase, so that the first and last go over tokens side by side. Both call the same functions, which pass their
results through memory, so the bits are the same.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from samebits.delta_args import DeltaArgs
from samebits.kernels import pdl
from samebits.kernels.delta.output import write_output
from samebits.kernels.delta.records import prefetch_history, prefetch_weights, write_history, write_records
from samebits.kernels.delta.scan import load_state, scan, store_state
from samebits.kernels.delta.sequences import is_slot, locate, snapshot_of, tile_owner

_SIZES = ["tokens", "sequences", "slots"]


@dataclass(frozen=True)
class DeltaConfig:
    """The fields up to `record` are those of `Heads`. Those from `fused` on are schedule."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    inputs: int
    record: int
    history_rows: int  # a power of two, at least `taps - 1`
    lanes: int
    query_length: float
    eps: float
    fused: bool
    tile: int  # tokens that the first and last phases take at a time
    columns: int  # of the value, in one block's recurrence
    in_flight: int  # records in registers, at most 4
    prefetched: int  # how many tokens ahead L2 is asked for records, or 0
    early: bool  # the state, the starts and the slots may be loaded ahead of the wait
    pdl: bool


@triton.jit(do_not_specialize=_SIZES)
def delta_records_kernel(
    p: DeltaArgs, s: tl.tuple, tokens: tl.tensor, sequences: tl.tensor, slots: tl.tensor, c: tl.constexpr
) -> None:
    """Axis 0 counts the heads of each tile of tokens."""
    pdl.wait(c)
    pdl.release(c)
    tile, head = tl.program_id(0) // c.value_heads, tl.program_id(0) % c.value_heads
    index, start = tile_owner(p, s, tile, tokens, sequences, c.tile)
    sequence = locate(p, s, index, tokens)
    if start < sequence[1]:
        write_records(p, s, sequence, slots, head, start, c)


@triton.jit(do_not_specialize=_SIZES)
def delta_kernel(
    p: DeltaArgs, s: tl.tuple, tokens: tl.tensor, sequences: tl.tensor, slots: tl.tensor, c: tl.constexpr
) -> None:
    """Axis 0 counts the blocks of columns of each head of each sequence."""
    blocks: tl.constexpr = c.value_dim // c.columns
    block, pair = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    index, head = pair // c.value_heads, pair % c.value_heads
    column = block * c.columns + tl.arange(0, c.columns)
    if c.fused:
        pdl.release(c)
        if index == 0:
            prefetch_weights(p, s, head, c)
    if not c.early:
        pdl.wait(c)
    sequence = locate(p, s, index, tokens)
    first, count, source, target = sequence
    state = load_state(p, s, source, slots, head, column, c)
    if p.snapshot_slots is not None:
        after, snapshot = snapshot_of(p, s, index, count)
    if c.early:
        if p.history is not None:
            prefetch_history(p, s, source, slots, head, c)
        pdl.wait(c)

    if c.fused:
        for start in range(0, count, c.tile):
            write_records(p, s, sequence, slots, head, start, c)
        tl.debug_barrier()
    if p.snapshot_slots is None:
        state = scan(p, state, first, count, head, column, c)
    else:
        end = count
        if p.reads is None:
            end = tl.where(is_slot(target, slots), count, after)
        # As a loop, the two stretches share one copy of the recurrence's code.
        for stretch in range(2):
            start = tl.where(stretch == 0, 0, after)
            state = scan(p, state, first + start, tl.where(stretch == 0, after, end) - start, head, column, c)
            if stretch == 0:
                store_state(p, s, state, snapshot, slots, head, column, c)
    if p.matrices is not None:
        store_state(p, s, state, target, slots, head, column, c)
    if c.fused and p.out is not None:
        tl.debug_barrier()
        for start in range(0, count, c.tile):
            write_output(p, s, first + start, count - start, head, c)
    if p.history is not None:
        if block == 0:
            if p.snapshot_slots is None:
                write_history(p, s, sequence, slots, head, ((count, target),), c)
            else:
                write_history(p, s, sequence, slots, head, ((after, snapshot), (count, target)), c)


@triton.jit(do_not_specialize=_SIZES)
def delta_output_kernel(
    p: DeltaArgs, s: tl.tuple, tokens: tl.tensor, sequences: tl.tensor, slots: tl.tensor, c: tl.constexpr
) -> None:
    """Axis 0 counts the heads of each tile of tokens."""
    pdl.wait(c)
    pdl.release(c)
    first = tl.program_id(0) // c.value_heads * c.tile
    write_output(p, s, first.to(tl.int64), tokens - first, tl.program_id(0) % c.value_heads, c)
