"""Hashable descriptions of arguments, and the checks that plans run on them."""

import math
from collections.abc import Collection, Iterable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samebits.operands import Norm

_NUMBERS = (int, float, np.integer, np.floating, np.bool_)


class Meta(NamedTuple):
    """All that a plan may know of a tensor."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    misalignment: int

    @classmethod
    def fresh(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "Meta":
        """Describe what `torch.empty` would return."""
        strides = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
        return cls(torch.Size(shape), strides, dtype, device, 0)

    def row_stride(self, leading: int) -> int | None:
        """The stride of the first `leading` dimensions taken as one, or None if they have none."""
        steps = [(n, s) for n, s in zip(self.shape[:leading], self.strides, strict=False) if n > 1]
        if any(outer != n * inner for (_, outer), (n, inner) in zip(steps, steps[1:], strict=False)):  # noqa: RUF007
            return None
        # One row gets the stride it would have among several, and so the same binary.
        return steps[-1][1] if steps else self.strides[leading - 1] if leading else 0

    def by_row(self, leading: int) -> tuple[Any, ...]:
        """The strides with the first `leading` dimensions taken as one."""
        return self.row_stride(leading), *self.strides[leading:]


def describe(args: Iterable[Any]) -> tuple[Any, ...]:
    """Return a plan's key. This runs on every call, so a tensor becomes a bare tuple, not a `Meta`."""
    return tuple(
        [
            None
            if a is None
            else (a.shape, a.stride(), a.dtype, a.device, a.data_ptr() & 15)
            if isinstance(a, Tensor)
            else a
            if type(a) is float
            else type(a)
            for a in args
        ]
    )


def restore(key: tuple[Any, ...]) -> list[Any]:
    """Return the items of a key from `describe`, with each tensor's tuple as a `Meta`."""
    return [Meta(*item) if isinstance(item, tuple) else item for item in key]


def strides_of(metas: Any) -> Any:
    """The named tuple of strides that goes with a named tuple of descriptions."""
    return metas._make(m.strides if isinstance(m, Meta) else None for m in metas)


def as_scale(value: Any) -> Any:
    """Convert a number to a Python float, which is how kernels take a scale by value."""
    return float(value) if isinstance(value, _NUMBERS) else value


def need_tensor(
    name: str,
    meta: Any,
    dtypes: Collection[torch.dtype],
    shape: Sequence[int | str] | None = None,
    device: torch.device | None = None,
) -> None:
    """Raise unless `meta` describes such a tensor. A string in `shape` names a size that is free."""
    if not isinstance(meta, Meta):
        got = "None" if meta is None else f"a {(meta if isinstance(meta, type) else type(meta)).__name__}"
        raise TypeError(f"{name} is {got}; it must be a tensor")
    if meta.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {meta.dtype}; it must be {' or '.join(map(str, dtypes))}")
    if shape is not None and (
        len(shape) != len(meta.shape)
        or any(want != got for want, got in zip(shape, meta.shape, strict=True) if not isinstance(want, str))
    ):
        raise ValueError(f"{name} has shape {list(meta.shape)}; it must be [{', '.join(map(str, shape))}]")
    if device is not None and meta.device != device:
        raise ValueError(f"{name} is on {meta.device}; it must be on {device} with the other arguments")


def need_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, choices))}")


def need_hashable(names: Any, options: Any) -> None:
    """`names` is an option's name, or a tuple of them that nests as `options` does."""
    if isinstance(names, tuple):
        for name, option in zip(names, options or (), strict=False):
            need_hashable(name, option)
        return
    try:
        hash(options)
    except TypeError:
        raise TypeError(f"{names} is {options!r}; it must be a single value, not a collection") from None


def need_pair(name: str, value: Any, parts: str) -> Any:
    if not (isinstance(value, (tuple, list)) and len(value) == 2 and value[0] is not None):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a pair of tensors, {parts}")
    return value


def need_bound(name: str, value: Any, least: int = 0) -> None:
    """Raise unless `value` is None, which means no bound, or an integer of at least `least`."""
    if value is not None and not (isinstance(value, Integral) and int(value) >= least):
        raise ValueError(f"{name} is {value!r}; it must be an integer of at least {least}, or None")


def need_record(name: str, value: Any, kind: type) -> None:
    """Raise unless `value` is a `kind`, which is one of the public records such as `Norm`."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a samebits.{kind.__name__}")


def norm_parts(norm: Norm | None, name: str = "norm") -> tuple[torch.Tensor | None, float | None]:
    """Return a `Norm`'s weight and eps, or two Nones if there is no norm."""
    if norm is None:
        return None, None
    need_record(name, norm, Norm)
    return norm.weight, norm.eps


def need_rows(name: str, meta: Any, dtypes: Collection[torch.dtype]) -> None:
    need_tensor(name, meta, dtypes)
    if not meta.shape or not meta.shape[-1]:
        raise ValueError(f"{name} has shape {list(meta.shape)}; it must be [..., K] with K at least 1")


def need_one_scale(name: str, meta: Any, device: torch.device) -> None:
    """Raise unless `meta` is a positive number, or a tensor that holds one number."""
    if isinstance(meta, float):
        if not 2.0**-126 <= meta < 2.0**126:
            raise ValueError(f"{name} is {meta}; it must be positive, and between 2^-126 and 2^126")
        return
    need_tensor(name, meta, (torch.float32, torch.bfloat16, torch.float16), device=device)
    if meta.shape.numel() != 1:
        raise ValueError(f"{name} has shape {list(meta.shape)}; it must be a float or have shape []")


def plan_output(
    out: Any,
    out_dtype: torch.dtype | None,
    default: torch.dtype,
    dtypes: Collection[torch.dtype],
    shape: Sequence[int],
    device: torch.device,
) -> Meta:
    """Check the caller's `out` and `out_dtype`, or describe the output to allocate."""
    if out_dtype is not None:
        need_choice("out_dtype", out_dtype, dtypes)
    if out is None:
        return Meta.fresh(shape, out_dtype or default, device)
    need_tensor("out", out, [out_dtype] if out_dtype else dtypes, shape, device)
    if any(n > 1 and stride == 0 for n, stride in zip(out.shape, out.strides, strict=True)):
        raise ValueError(f"out has strides {out.strides}; its elements must not share memory")
    return out
