"""Attention, a query at a time. It reads only the keys that it sees, and sums from the first of them on."""

from typing import Any

import torch

from samebits.cpu.jit.softmax import weigh
from samebits.cpu.jit.threads import count_threads, helper, kernel, next_task, next_thread
from samebits.cpu.jit.vectors import HEIGHT, LANES, WIDTH, blend, dots, floats, integers
from samebits.cpu.layout import Slots
from samebits.cpu.spans import Stack

# Values are summed this many at a time, which bounds the error of a long sum. It is part of that sum's order.
KEY_BLOCK = 128
KEYS_AHEAD = 16


@helper
def _locate(table: int, cache: tuple[int, int, int, int], low: int, count: int) -> None:
    """Each key's offset in the cache. The last one repeats to fill a tile."""
    found, (pages, places, page_stride, stride) = integers(table), cache
    for i in range(count):
        found[i] = integers(pages)[low + i] * page_stride + integers(places)[low + i] * stride
    for i in range(count, count + WIDTH):
        found[i] = found[count - 1]


@kernel(
    "tasks_begun threads_begun scratch room sights queries q out top mass itemsize kv_heads group d dv "
    "k k_pages k_places k_page_stride k_stride k_head_stride "
    "v v_pages v_places v_page_stride v_stride v_head_stride",
    "scale softcap",
)
def _attend(job: Any) -> None:
    room, group, d, dv, itemsize = job.room, job.group, job.d, job.dv, job.itemsize
    table = job.scratch + next_thread(job) * room * (8 + 4 * HEIGHT)
    scores, tiles, sights = table + 8 * room, -(-group // HEIGHT), integers(job.sights)
    while True:
        rest, tile = divmod(next_task(job), tiles)
        head, query = divmod(rest, job.queries)
        if head >= job.kv_heads:
            return
        token, low, count = sights[3 * query], sights[3 * query + 1], sights[3 * query + 2]
        row, height = (
            (token * job.kv_heads + head) * group + tile * HEIGHT,
            min(HEIGHT, group - tile * HEIGHT),
        )

        _locate(table, (job.k_pages, job.k_places, job.k_page_stride, job.k_stride), low, count)
        q, k = (job.q + 4 * row * d, 4 * d), job.k + head * job.k_head_stride
        for key in range(0, count, WIDTH):
            out, keys = (scores + 4 * key, 4 * room), (k, table + 8 * key, itemsize)
            soon = k + integers(table)[min(key + KEYS_AHEAD, count)]
            dots(out, q, keys, height, d // LANES, False, (soon, itemsize * LANES))

        for i in range(height):
            top, mass = weigh(scores + 4 * room * i, count, job.scale, job.softcap)
            floats(job.top)[row + i], floats(job.mass)[row + i] = top, mass

        _locate(table, (job.v_pages, job.v_places, job.v_page_stride, job.v_stride), low, count)
        for key in range(0, count, KEY_BLOCK):
            for column in range(0, dv, WIDTH * LANES):
                v = job.v + head * job.v_head_stride + column * itemsize
                blend(
                    (job.out + 4 * (row * dv + column), 4 * dv),
                    (scores + 4 * key, 4 * room),
                    (v, table + 8 * key, itemsize, (dv - column) // LANES),
                    height,
                    min(KEY_BLOCK, count - key),
                    key > 0,
                )


def _fields(name: str, cache: torch.Tensor, at: Slots) -> dict[str, int]:
    (page, place, head, _), size = cache.stride(), cache.itemsize
    return {
        name: cache.data_ptr(),
        f"{name}_pages": at[0].data_ptr(),
        f"{name}_places": at[1].data_ptr(),
        f"{name}_page_stride": page * size,
        f"{name}_stride": place * size,
        f"{name}_head_stride": head * size,
    }


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    stack: Stack,
    scale: float,
    softcap: float | None,
    sums: tuple[torch.Tensor, ...],
) -> None:
    """Fill the stack's rows of `sums`. They and q are contiguous float32, and k and v are `readable`."""
    (_, heads, d), (kv_heads, dv), queries = q.shape, v.shape[2:], stack.sights.shape[0]
    threads = count_threads(queries * heads * stack.longest * (d + dv))
    room = stack.longest + -stack.longest % LANES + LANES
    scratch = q.new_empty(threads, 2 + HEIGHT, room)
    out, top, mass = sums
    _attend(
        threads,
        scratch=scratch.data_ptr(),
        room=room,
        sights=stack.sights.data_ptr(),
        queries=queries,
        q=q.data_ptr(),
        out=out.data_ptr(),
        top=top.data_ptr(),
        mass=mass.data_ptr(),
        itemsize=k.itemsize,
        kv_heads=kv_heads,
        group=heads // kv_heads,
        d=d,
        dv=dv,
        scale=scale,
        softcap=softcap or 0,
        **_fields("k", k, stack.k_at),
        **_fields("v", v, stack.v_at),
    )
