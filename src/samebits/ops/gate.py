"""Elementwise gates, in float32 and rounded once. Only layers call them, so they check nothing."""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from samebits.cpu.fixed import widen
from samebits.cpu.linear import epilogue, sigmoid
from samebits.kernels.gate import BLOCK, GateArgs, GateConfig, gate_kernel
from samebits.ops import launch
from samebits.ops.autograd import backward_pass, needs_gradient
from samebits.ops.checks import Meta, describe, restore, strides_of
from samebits.ops.launch import PLANS_KEPT, Launch, allocate, cdiv


def sigmoid_gate(x: torch.Tensor, gate: torch.Tensor, pdl: str) -> torch.Tensor:
    """x [T, H, D] times the sigmoid of a gate of that shape."""
    return _gated(x, gate, None, pdl)


def gelu_gate(x: torch.Tensor, gate: torch.Tensor, pdl: str) -> torch.Tensor:
    """The same with GELU, in its tanh form."""
    return _gated(x, gate, "geglu_tanh", pdl)


def _gated(x: torch.Tensor, gate: torch.Tensor, activation: str | None, pdl: str) -> torch.Tensor:
    if torch.is_grad_enabled() and needs_gradient((x, gate)):
        return _Gate.apply(x, gate, activation, pdl)
    meta, kernel = _plan(describe((x, gate)), activation, pdl)
    if kernel is not None:
        out = allocate(meta)
        kernel((x, gate, out))
        return out
    if activation is None:
        return (widen(x) * sigmoid(widen(gate))).to(x.dtype)
    return epilogue(torch.cat([widen(gate), widen(x)], 2), activation=activation).to(x.dtype)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, gate: torch.Tensor, activation: str | None, pdl: str
    ) -> torch.Tensor:
        ctx.activation = activation
        ctx.save_for_backward(x, gate)
        return _gated(x, gate, activation, pdl)

    @staticmethod
    @backward_pass
    def backward(ctx: Any, d_out: torch.Tensor) -> tuple[Any, ...]:
        x, gate = ctx.saved_tensors
        with torch.enable_grad():
            gate = gate.detach().float().requires_grad_()
            opening = F.gelu(gate, approximate="tanh") if ctx.activation else gate.sigmoid()
        return d_out * opening.detach(), *torch.autograd.grad(opening, gate, d_out.float() * x), None, None


@functools.lru_cache(PLANS_KEPT)
def _plan(key: tuple[Any, ...], activation: str | None, pdl: str) -> tuple[Meta, Launch | None]:
    x, gate = restore(key)
    out, (tokens, heads, width) = Meta.fresh(x.shape, x.dtype, x.device), x.shape
    if (target := launch.target_of(x.device)) is None or not tokens:
        return out, None
    constants = (
        strides_of(GateArgs(x, gate, None)),
        GateConfig(heads, width, activation, target.overlaps(pdl)),
    )
    return out, Launch(gate_kernel, (tokens, cdiv(heads * width, BLOCK.value)), constants, x.device, target)
