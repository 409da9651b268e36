"""The delta rule's recurrence. A dot with a row of the state goes in 16 lanes, which a tree joins."""

from typing import Any

import torch

from samebits.cpu.jit.threads import count_threads, helper, kernel, next_task, next_thread
from samebits.cpu.jit.vectors import LANES, floats, inner, integers
from samebits.delta_args import Heads

# A sequence's first token, its count, its source and target, and its snapshot's count and slot.
FIELDS = 6


@helper
def _copy(source: int, target: int, count: int) -> None:
    old, new = floats(source), floats(target)
    for i in range(count):
        new[i] = old[i]


@helper
def _step(state: int, record: int, out: int, key_dim: int, value_dim: int) -> None:
    key, values, reads = record + 4 * key_dim, floats(record + 8 * key_dim), floats(out)
    decay, rate, overlap = values[value_dim], values[value_dim + 1], values[value_dim + 2]
    for column in range(value_dim):
        row = state + 4 * column * key_dim
        change = (values[column] - inner(row, key, key_dim // LANES) * decay) * rate
        reads[column] = inner(row, record, key_dim // LANES) * decay + change * overlap
        cells, keys = floats(row), floats(key)
        for i in range(key_dim):
            cells[i] = cells[i] * decay + change * keys[i]


@kernel(
    "tasks_begun threads_begun table sequences records record reads matrices slot_stride scratch heads "
    "key_dim value_dim"
)
def _scan(job: Any) -> None:
    size = job.key_dim * job.value_dim
    state = job.scratch + 4 * size * next_thread(job)
    while True:
        sequence, head = divmod(next_task(job), job.heads)
        if sequence >= job.sequences:
            return
        fields, slots = integers(job.table + 8 * FIELDS * sequence), job.matrices + 4 * size * head
        first, count, source, target = fields[0], fields[1], fields[2], fields[3]
        after, snapshot = fields[4], fields[5]
        if source >= 0:
            _copy(slots + source * job.slot_stride, state, size)
        else:
            for i in range(size):
                floats(state)[i] = 0
        for token in range(count + 1):
            if token == after and snapshot >= 0:
                _copy(state, slots + snapshot * job.slot_stride, size)
            if token < count:
                row = (first + token) * job.heads + head
                record, out = job.records + 4 * row * job.record, job.reads + 4 * row * job.value_dim
                _step(state, record, out, job.key_dim, job.value_dim)
        if target >= 0:
            _copy(state, slots + target * job.slot_stride, size)


def scan(
    records: torch.Tensor, table: torch.Tensor, matrices: torch.Tensor | None, heads: Heads
) -> torch.Tensor:
    """Each token's read [T, Hv, Dv], from contiguous records and an int64 table [S, FIELDS]."""
    reads = records.new_empty(len(records), heads.value_heads, heads.value_dim)
    threads = count_threads(4 * reads.numel() * heads.key_dim)
    scratch = records.new_empty(threads, heads.value_dim, heads.key_dim)
    _scan(
        threads,
        table=table.data_ptr(),
        sequences=len(table),
        records=records.data_ptr(),
        record=records.shape[2],
        reads=reads.data_ptr(),
        matrices=0 if matrices is None else matrices.data_ptr(),
        slot_stride=0 if matrices is None else 4 * matrices.stride(0),
        scratch=scratch.data_ptr(),
        heads=heads.value_heads,
        key_dim=heads.key_dim,
        value_dim=heads.value_dim,
    )
    return reads
