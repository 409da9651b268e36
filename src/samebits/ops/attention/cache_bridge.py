"""A cache on its way through a `Bridge`.

A `v_cache` inside `k_cache` crosses as its width alone. As a tensor, the compiler could copy it apart from
`k_cache`, or mishandle the writes to two inputs that overlap.
"""

from collections.abc import Callable
from typing import Any

import torch

from samebits.attention_args import AttentionArgs
from samebits.ops.attention.cache import WIDE_LATENT
from samebits.ops.bridge import define, example

_FIRST_COLUMNS = "first columns of k_cache"


def send(args: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[torch.Tensor]]:
    """Return an `AttentionArgs`' fields as the compiler is to see them, and the tensors that are written."""
    q, k_cache, v_cache, *rest = args
    width = _latent_width(k_cache, v_cache)
    if width is not None:
        args = (q, k_cache, (_FIRST_COLUMNS, width), *rest)
    a = AttentionArgs(*args)
    if a.k is not None:
        _check_written(a.k_cache, a.v_cache)
        _check_written(a.k_scale, a.v_scale)
    workspace = [a.states] if isinstance(a.states, torch.Tensor) else []
    return args, caches_written(args) + workspace


def caches_written(args: tuple[Any, ...]) -> list[torch.Tensor]:
    """The caches, and their scales by token, that a call with the fields of an `AttentionArgs` appends to."""
    a = AttentionArgs(*args)
    stores = () if a.k is None else (a.k_cache, a.v_cache, a.k_scale, a.v_scale)
    return [t for t in stores if isinstance(t, torch.Tensor) and t.dim() >= 3]


def receive(args: tuple[Any, ...]) -> tuple[tuple[Any, ...], bool]:
    """Return the arguments that `send` was given, and whether their cache is latent."""
    q, k_cache, v_cache, *rest = args
    if isinstance(v_cache, tuple) and v_cache[:1] == (_FIRST_COLUMNS,):
        return (q, k_cache, k_cache.narrow(3, 0, v_cache[1]), *rest), True
    return args, False


def _check_written(k: Any, v: Any) -> None:
    if isinstance(k, torch.Tensor) and isinstance(v, torch.Tensor) and min(k.dim(), v.dim()) >= 3:
        _while_tracing(_need_apart, k, v)


def _while_tracing(check: Callable[[Any], None], k: torch.Tensor, v: torch.Tensor) -> None:
    """Call `check` in the compiler, with a frame from which it can get `k` and `v`."""
    # The module is slow to import, and the compiler has it loaded.
    from torch._dynamo.comptime import comptime

    comptime(check)


def _need_apart(frame: Any) -> None:
    """torch remakes overlapping inputs from one base, at the offsets of the call that it compiled."""
    pair = frame.get_local("k"), frame.get_local("v")
    k, v = (x.as_fake() for x in pair)
    inputs = all(x.as_proxy().node.op == "placeholder" for x in pair)
    if inputs and _share_storage(k, v) and _start(k) <= _end(v) and _start(v) <= _end(k):
        raise ValueError(
            "k_cache and v_cache, or their scales, are written and interleave in memory; pass the tensor "
            "that holds both to the compiled function, and slice it there"
        )


def _share_storage(k: torch.Tensor, v: torch.Tensor) -> bool:
    return k.untyped_storage() is v.untyped_storage()


def _start(x: torch.Tensor) -> int:
    return example(x.storage_offset())


def _end(x: torch.Tensor) -> int:
    return _start(x) + sum(
        (n - 1) * step for n, step in zip(example(x.shape), example(x.stride()), strict=True)
    )


def _latent_width(k: Any, v: Any) -> int | None:
    """The width of v if `is_latent`, for traced code, which can read no address or offset."""
    if not (isinstance(k, torch.Tensor) and isinstance(v, torch.Tensor) and k.dim() == v.dim() == 4):
        return None
    if v.shape[3] >= k.shape[3] or k.dtype != v.dtype:
        return None
    if _differ((*k.shape[:3], *k.stride()), (*v.shape[:3], *v.stride())):
        return None
    if _differ((k.shape[3], v.shape[3]), WIDE_LATENT):
        return v.shape[3] if _same_start(k, v).dim() else None
    # No other cache has these sizes, so a check will do, which keeps v out of the graph's inputs.
    _while_tracing(_need_same_start, k, v)
    return WIDE_LATENT[1]


def _differ(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """One pair at a time: comparing whole tuples leaves nodes in the graph, which would keep v in it."""
    for a, b in zip(first, second, strict=True):  # noqa: SIM110
        if a != b:
            return True
    return False


def _start_together(k: torch.Tensor, v: torch.Tensor) -> bool:
    return _share_storage(k, v) and _start(k) == _start(v)


def _need_same_start(frame: Any) -> None:
    if not _start_together(frame.get_local("k").as_fake(), frame.get_local("v").as_fake()):
        raise ValueError("v_cache does not start where k_cache does; it must be k_cache[..., :512]")


def _answer_by_rank(k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Traced code can read a result's rank. Nothing uses the result itself, so it leaves the graph."""
    return k.new_empty([1] if _start_together(k, v) else [])


_same_start = define("same_start", "(Tensor k, Tensor v) -> Tensor", _answer_by_rank, _answer_by_rank)
