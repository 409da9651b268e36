"""The gradients of `linear`, whose products are torch's."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from samebits.cpu.linear import epilogue
from samebits.operands import Norm, Temperature
from samebits.ops.autograd import backward_pass
from samebits.ops.gradients.elementwise import as_rows, gate, gate_gradient
from samebits.ops.norm import rms_norm

Tensors = Sequence[torch.Tensor]


class Recipe(Protocol):
    """How a weight is made from tensors. It is made again for the backward pass, and so is never kept."""

    def build(self, tensors: Tensors) -> torch.Tensor:
        """The 16-bit matrix [N, K]."""

    def gradients(
        self, tensors: Tensors, wanted: Sequence[bool], x: torch.Tensor, d_product: torch.Tensor
    ) -> list[torch.Tensor | None]:
        """Those of the tensors, given x [T, K] and the gradient [T, N] of its product with the matrix."""


class PlainWeight:
    """The recipe for a weight that is given as it is."""

    def build(self, tensors: Tensors) -> torch.Tensor:
        return tensors[0]

    def gradients(
        self, tensors: Tensors, wanted: Sequence[bool], x: torch.Tensor, d_product: torch.Tensor
    ) -> list[torch.Tensor | None]:
        return [d_product.T @ x]


class _Call(NamedTuple):
    linear: Callable[..., torch.Tensor]
    recipe: Recipe
    activation: str | None
    temperature: Temperature | None
    dtype: torch.dtype


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: _Call, x: torch.Tensor, bias: Any, residual: Any, *tensors: torch.Tensor
    ) -> torch.Tensor:
        weight, kept = call.recipe.build(tensors), None
        if call.activation is None:
            out = call.linear(
                x, weight, bias, residual=residual, temperature=call.temperature, out_dtype=call.dtype
            )
        else:
            # The fused activation reads unrounded sums, and drops them. Keeping them spares a second product.
            sums = call.linear(x, weight, bias, out_dtype=torch.float32)
            kept = torch.empty_like(sums, dtype=x.dtype)
            out = gate(sums, call.activation, call.dtype if residual is None else torch.float32, kept)
            if residual is not None:
                out = out.add_(residual).to(call.dtype)
        ctx.call, ctx.x_shape, ctx.x_dtype = call, x.shape, x.dtype
        ctx.save_for_backward(x if any(ctx.needs_input_grad[4:]) else None, kept, *tensors)
        return out

    @staticmethod
    @backward_pass
    def backward(ctx: Any, d_out: torch.Tensor) -> tuple[Any, ...]:
        call, (x, kept, *tensors) = ctx.call, ctx.saved_tensors
        _, wants_x, wants_bias, wants_residual, *wanted = ctx.needs_input_grad
        d_sums = d_out
        if call.activation is not None:
            d_sums = gate_gradient(d_out, kept, call.activation)
        elif call.temperature is not None:
            d_sums = epilogue(d_out.to(torch.float32, copy=True), temperature=call.temperature)
        d_bias = as_rows(d_sums).sum(0, dtype=torch.float32) if wants_bias else None
        d_product = as_rows(d_sums).to(ctx.x_dtype)
        d_x = (d_product @ call.recipe.build(tensors)).view(ctx.x_shape) if wants_x else None
        d_tensors = [None] * len(tensors)
        if x is not None:
            d_tensors = call.recipe.gradients(tensors, wanted, as_rows(x), d_product)
        return None, d_x, d_bias, d_out if wants_residual else None, *d_tensors


def differentiable_linear(
    linear: Callable[..., torch.Tensor],
    x: torch.Tensor,
    recipe: Recipe,
    tensors: Tensors,
    bias: torch.Tensor | None,
    *,
    norm: Norm | None = None,
    activation: str | None = None,
    residual: torch.Tensor | None = None,
    temperature: Temperature | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """What the op `linear` gives for the weight that `recipe` makes of `tensors`, with gradients."""
    if norm is not None:
        x = rms_norm(x, norm)
    call = _Call(linear, recipe, activation, temperature, out_dtype or x.dtype)
    return _Product.apply(call, x, bias, residual, *tensors)
