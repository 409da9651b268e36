"""The steps of `kernels/gradients.py`, in torch. Each writes the tensors that its kernel would."""

import torch
import torch.nn.functional as F

from samebits.cpu.linear import epilogue
from samebits.kernels.gradients import (
    LEAST_LOGPROB,
    GateArgs,
    GateGradientArgs,
    LogitsGradientArgs,
    NormGradientArgs,
)


def gate(a: GateArgs, activation: str) -> None:
    a.out.copy_(epilogue(a.sums.float(), activation=activation))
    if a.kept is not None:
        a.kept.copy_(a.sums)


def _activate(gate: torch.Tensor, up: torch.Tensor, activation: str) -> torch.Tensor:
    if activation == "swiglu":
        return F.silu(gate) * up
    if activation == "swiglu_oss":
        return F.silu(1.702 * gate.clamp(max=7)) / 1.702 * (up.clamp(-7, 7) + 1)
    return F.gelu(gate, approximate="tanh" if activation == "geglu_tanh" else "none") * up


def gate_gradient(a: GateGradientArgs, activation: str) -> None:
    with torch.enable_grad():
        sums = a.sums.detach().float().requires_grad_()
        gate, up = sums.chunk(2, 1)
        out = _activate(gate, up, activation)
    a.d_sums.copy_(torch.autograd.grad(out, sums, a.d_out.float())[0])


def norm_gradient(a: NormGradientArgs, eps: float) -> None:
    x, d_out = a.x.float(), a.d_out.float()
    rstd = (x.square().mean(1, keepdim=True) + eps).rsqrt()
    unit, d_unit = x * rstd, d_out * a.weight
    a.d_x.copy_((d_unit - unit * (d_unit * unit).mean(1, keepdim=True)) * rstd)
    a.d_weights.copy_((d_out * unit).sum(0))


def logits_gradient(a: LogitsGradientArgs) -> None:
    scale, lse, chosen, flat, slope = a.terms.split(1, 1)
    logprobs = (a.logits * scale).sub_(lse).clamp_(min=LEAST_LOGPROB.value)
    is_token = torch.arange(a.logits.shape[1], device=a.logits.device) == a.tokens[:, None]
    a.d_logits.copy_(torch.where(is_token, chosen, 0) - logprobs.exp() * (flat + slope * logprobs))
