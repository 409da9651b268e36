"""What a layer needs from whoever runs it: the engine, a patched transformers model or vLLM."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from samebits.models.spec import Projection
from samebits.operands import Norm
from samebits.ops.linear.op import linear
from samebits.ops.norm import rms_norm


class Ops:
    """How projections and norms are launched. A host overrides these to run some as modules of its own."""

    def __init__(self, pdl: str = "safe", in_place: bool = False) -> None:
        self.pdl = pdl
        # Whether a layer may overwrite the residual stream and its own intermediate results.
        self.in_place = in_place

    def project(self, x: torch.Tensor, projection: Projection, **fused: Any) -> torch.Tensor:
        """`fused` holds keywords of `linear`, such as `norm` and `activation`."""
        return linear(
            x, projection.weight, projection.bias, x_scale=projection.x_scale, pdl=self.pdl, **fused
        )

    def add_projection(self, hidden: torch.Tensor, x: torch.Tensor, projection: Projection) -> torch.Tensor:
        """The residual stream plus a sublayer's last projection. Tensor parallelism all-reduces here."""
        return self.project(x, projection, residual=hidden, out=hidden if self.in_place else None)

    def normalize(self, x: torch.Tensor, norm: Norm, out: torch.Tensor | None = None) -> torch.Tensor:
        return rms_norm(x, norm, out=out, pdl=self.pdl)


class Context(Ops, ABC):
    """One forward pass over T tokens: where they sit in their sequences, and each layer's KV cache."""

    # Each token's position, [T]. It must be set if any layer's mixer `needs_positions`.
    positions: torch.Tensor | None = None

    @abstractmethod
    def attend(
        self,
        layer: int,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        scale: float | None,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        """Attention [T, Hq, Dv] of q [T, Hq, D], once k [T, Hkv, D] and v [T, Hkv, Dv] are in the cache.

        The layer's mixer says the rest: its `make_rope` rotates q and k if it has a `rope`, and its `cache`
        gives the window or chunk.
        """
