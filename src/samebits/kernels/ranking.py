"""The k largest of a row, by integer keys that all differ.

A key is a value's order-preserving bits above its inverted position, so the larger key is the larger value
or, of two equal ones, the earlier. A 16-bit value and its position fit an int32, and all else an int64.

Each thread of a warp sorts its own keys. A round then takes the largest of the 32 at the front, which is one
instruction for an int32 and two for an int64, and the thread that had it moves up its next. Where a row has
several warps, their lists are then merged.
"""

import triton
import triton.language as tl

from samebits.kernels.reductions import log2

WARP = tl.constexpr(32)
LAST_POSITION = tl.constexpr(4095)
# Below the order of any float. An int32 that equals it still beats padding, by its position.
LOWEST = tl.constexpr(-(1 << 31))


@triton.jit
def _mirror(bits: tl.tensor) -> tl.tensor:
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def order_of(x: tl.tensor) -> tl.tensor:
    """Return an int32 that sorts as x does, with -0 equal to +0 and every NaN above infinity."""
    if x.dtype == tl.int32:
        return x
    else:
        x = x.to(tl.float32)
        return tl.where(x != x, 0x7FFFFFFF, _mirror((x + 0.0).to(tl.int32, bitcast=True)))


@triton.jit
def float_of(order: tl.tensor) -> tl.tensor:
    return _mirror(order).to(tl.float32, bitcast=True)


@triton.jit
def keys_of(order: tl.tensor, position: tl.tensor, narrow: tl.constexpr) -> tl.tensor:
    if narrow:
        return order & ~LAST_POSITION | (position ^ LAST_POSITION)
    else:
        return order.to(tl.int64) << 32 | (position ^ LAST_POSITION).to(tl.int64)


@triton.jit
def _merge(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    """Batcher's odd-even merge of two descending runs of one length."""
    if len(a) == 1:
        return tl.maximum(a[0], b[0]), tl.minimum(a[0], b[0])
    else:
        even, odd = _merge(a[::2], b[::2]), _merge(a[1::2], b[1::2])
        run: tl.tuple = (even[0],)
        for i in tl.static_range(len(a) - 1):
            run += _merge((odd[i],), (even[i + 1],))
        return run + (odd[len(a) - 1],)


@triton.jit
def _sorted_run(keys: tl.tensor) -> tl.tuple:
    """Sort keys [warps, 32, n] into n tensors [warps, 32], in descending order."""
    if keys.shape[2] == 1:
        return (tl.reshape(keys, [keys.shape[0], WARP]),)
    else:
        a, b = tl.split(tl.reshape(keys, [keys.shape[0], WARP, keys.shape[2] // 2, 2]))
        return _merge(_sorted_run(a), _sorted_run(b))


@triton.jit
def _take_largest(run: tl.tuple) -> tuple[tl.tensor, tl.tuple]:
    """Return each warp's largest key, as [warps, 1], and the runs without it."""
    low = run[0].to(tl.int32)
    if run[0].dtype == tl.int32:
        best_low = tl.max(low, 1, keep_dims=True)
        best = best_low
    else:
        high = (run[0] >> 32).to(tl.int32)
        best_high = tl.max(high, 1, keep_dims=True)
        best_low = tl.max(tl.where(high == best_high, low, 0), 1, keep_dims=True)
        best = best_high.to(tl.int64) << 32 | best_low.to(tl.uint32).to(tl.int64)
    rest: tl.tuple = ()
    for i in tl.static_range(len(run)):
        behind = run[i + 1] if i + 1 < len(run) else run[0].dtype.get_int_min_value()
        rest += (tl.where(low == best_low, behind, run[i]),)
    return best, rest


@triton.jit
def _backwards(lists: tl.constexpr) -> tl.tensor:
    """Return 1 for every other list, which runs from its smallest key to its largest."""
    return tl.arange(0, lists) % 2


@triton.jit
def _best_list(found: tl.tensor) -> tl.tensor:
    """Return the n largest keys of [lists, n], in order.

    The larger key at each place of two lists that run opposite ways gives their n largest, as a sequence
    that falls and then rises. Bitonic exchanges sort it.
    """
    lists: tl.constexpr = found.shape[0] // 2
    n: tl.constexpr = found.shape[1]
    if lists == 0:
        return tl.reshape(found, [n])
    else:
        found = tl.max(tl.reshape(found, [lists, 2, n]), 1)
        takes_larger = tl.arange(0, 2)[None, None, :, None] == _backwards(lists)[:, None, None, None]
        for level in tl.static_range(log2(n)):
            found = tl.reshape(found, [lists, 1 << level, 2, n >> level + 1])
            other = tl.sum(found, 2, keep_dims=True) - found
            found = tl.where((found > other) == takes_larger, found, other)
        return _best_list(tl.reshape(found, [lists, n]))


@triton.jit
def best_positions(keys: tl.tensor, k: tl.constexpr, warps: tl.constexpr) -> tl.tensor:
    """Return the positions of the k largest keys, best first, padded to a power of 2.

    Consecutive keys lie in consecutive threads.
    """
    n: tl.constexpr = triton.next_power_of_2(k)
    run = _sorted_run(tl.permute(tl.reshape(keys, [keys.shape[0] // (warps * WARP), warps, WARP]), (1, 2, 0)))
    place = tl.arange(0, n)[None, :] ^ _backwards(warps)[:, None] * (n - 1)
    found = tl.full([warps, n], keys.dtype.get_int_min_value(), keys.dtype)
    for i in tl.static_range(k):
        best, run = _take_largest(run)
        found = tl.where(place == i, best, found)
    return ~_best_list(found).to(tl.int32) & LAST_POSITION
