"""What a layer needs from whoever runs it: the engine, a patched transformers model or vLLM."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from samebits.models.spec import Projection
from samebits.operands import DeltaRule, Norm
from samebits.ops.add_norm import add_norm
from samebits.ops.linear.heads import project_heads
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

    def project_heads(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Each head of x [T, H, K] times the transpose of its own matrix in weight [H, N, K]."""
        return project_heads(x, weight)

    def add_projection(self, hidden: torch.Tensor, x: torch.Tensor, projection: Projection) -> torch.Tensor:
        """The residual stream plus a sublayer's last projection. Tensor parallelism all-reduces here."""
        return self.project(x, projection, residual=hidden, out=hidden if self.in_place else None)

    def normalize(self, x: torch.Tensor, norm: Norm, out: torch.Tensor | None = None) -> torch.Tensor:
        return rms_norm(x, norm, out=out, pdl=self.pdl)

    def normalize_scratch(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        """As `normalize`, for an intermediate result that may be overwritten."""
        return self.normalize(x, norm, out=x if self.in_place else None)

    def add_normalized(
        self, hidden: torch.Tensor, x: torch.Tensor, norm: Norm, scale: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The residual stream plus the norm of a sublayer's output x, and then times any `scale` [1]."""
        if self.in_place:
            return add_norm(hidden, x, norm, scale, self.pdl)
        total = hidden + self.normalize(x, norm)
        return total if scale is None else total * scale

    def add_output(
        self, hidden: torch.Tensor, x: torch.Tensor, projection: Projection, norm: Norm | None
    ) -> torch.Tensor:
        """As `add_projection`, with a norm on the projection's result if there is one."""
        if norm is None:
            return self.add_projection(hidden, x, projection)
        return self.add_normalized(hidden, self.project(x, projection), norm)


class Context(Ops, ABC):
    """One forward pass over T tokens: where they sit in their sequences, and each layer's KV cache."""

    # Each token's position, [T]. It must be set if any layer's mixer `needs_positions`.
    positions: torch.Tensor | None = None

    # Each token's embedding for each layer, [T, layers, width]. It must be set if the model has those.
    per_layer_inputs: torch.Tensor | None = None

    @functools.cached_property
    def lent(self) -> dict[int, tuple[torch.Tensor, torch.Tensor]]:
        """The keys, before RoPE, and the values of each layer whose cache later ones read."""
        return {}

    @functools.cached_property
    def previous_positions(self) -> torch.Tensor:
        """Each token's position less 1. Padding, which has no position, counts as a first token."""
        assert self.positions is not None
        return self.positions.clamp(min=0) - 1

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

    def recurrent_inputs(self, layer: int) -> torch.Tensor | None:
        """Where a recurrent layer must project its inputs to, if the host will need them again."""
        return None

    def recur(self, layer: int, inputs: Sequence[torch.Tensor], rule: DeltaRule) -> torch.Tensor:
        """What `delta_rule` gives for its first four arguments, from this layer's state of each sequence."""
        raise NotImplementedError(f"{type(self).__name__} does not run recurrent layers")
