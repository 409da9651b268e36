"""A sigmoid gate, as on attention's heads or a shared expert. Only layers call it, so it checks nothing."""

import functools
from typing import Any

import torch

from samebits.cpu.fixed import widen
from samebits.cpu.linear import sigmoid
from samebits.kernels.delta.gates import BLOCK, GateArgs, GateConfig, gate_kernel
from samebits.ops import launch
from samebits.ops.autograd import backward_pass, needs_gradient
from samebits.ops.checks import Meta, describe, restore, strides_of
from samebits.ops.launch import PLANS_KEPT, Launch, allocate, cdiv


def sigmoid_gate(x: torch.Tensor, gate: torch.Tensor, pdl: str) -> torch.Tensor:
    """x [T, H, D] times the sigmoid of a gate of that shape, in float32 and rounded once."""
    if torch.is_grad_enabled() and needs_gradient((x, gate)):
        return _Gate.apply(x, gate, pdl)
    meta, kernel = _plan(describe((x, gate)), pdl)
    if kernel is None:
        return (widen(x) * sigmoid(widen(gate))).to(x.dtype)
    out = allocate(meta)
    kernel((x, gate, out))
    return out


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, gate: torch.Tensor, pdl: str) -> torch.Tensor:
        ctx.save_for_backward(x, gate)
        return sigmoid_gate(x, gate, pdl)

    @staticmethod
    @backward_pass
    def backward(ctx: Any, d_out: torch.Tensor) -> tuple[Any, ...]:
        x, gate = ctx.saved_tensors
        opening = gate.float().sigmoid()
        d_x = d_out * opening
        return d_x, d_x * x * (1 - opening), None


@functools.lru_cache(PLANS_KEPT)
def _plan(key: tuple[Any, ...], pdl: str) -> tuple[Meta, Launch | None]:
    x, gate = restore(key)
    out, (tokens, heads, width) = Meta.fresh(x.shape, x.dtype, x.device), x.shape
    if (target := launch.target_of(x.device)) is None or not tokens:
        return out, None
    constants = (strides_of(GateArgs(x, gate, None)), GateConfig(heads, width, target.overlaps(pdl)))
    return out, Launch(gate_kernel, (tokens, cdiv(heads * width, BLOCK.value)), constants, x.device, target)
