"""The one rule by which a trainer and an engine round a 16-bit matrix from a parameter and its adapters."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from samebits.ops.linear.op import linear


class Adapter(NamedTuple):
    """It adds `scaling * b @ a` to a matrix. For experts, each factor has those of all of them."""

    a: torch.Tensor  # [rank, K], or [experts x rank, K]
    b: torch.Tensor  # [N, rank], or [N, rank x experts]
    scaling: float
    transposed: bool = False  # if the parameter holds experts, they are [E, K, N]

    def factors(self, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """a, and b times the scaling. FSDP may hand over either rounded already, so that comes first."""
        return self.a.to(dtype), self.b.to(dtype) * self.scaling


class Adapted(NamedTuple):
    """A parameter of any float type, and its LoRA adapters if it has any."""

    base: torch.Tensor
    adapters: tuple[Adapter, ...] = ()

    def tensors(self) -> Iterator[torch.Tensor]:
        yield self.base
        for adapter in self.adapters:
            yield from (adapter.a, adapter.b)

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Adapted":
        """`change` is called in the order of `tensors`."""
        base = change(self.base)
        return Adapted(base, tuple(x._replace(a=change(x.a), b=change(x.b)) for x in self.adapters))

    def rounded(self, dtype: torch.dtype) -> torch.Tensor:
        """Its value in `dtype`, which is differentiable. `linear` adds each adapter, and rounds once."""
        value = self.base if self.base.dtype == dtype else self.base.to(dtype)
        for adapter in self.adapters:
            a, b = adapter.factors(dtype)
            if value.dim() == 2:
                value = linear(b, a.T, residual=value)
                continue
            a_of = a.unflatten(0, (len(value), -1)).mT
            b_of = b.unflatten(1, (-1, len(value))).permute(2, 0, 1).contiguous()
            pairs = (a_of.contiguous(), b_of) if adapter.transposed else (b_of, a_of)
            value = torch.stack([linear(x, w, residual=old) for x, w, old in zip(*pairs, value, strict=True)])
        return value
