"""The gradients of log-probabilities and entropies with respect to their logits."""

from typing import Any

import torch

from samebits.ops.autograd import Run, backward_pass
from samebits.ops.gradients.elementwise import logits_gradient


def inverse_temperatures(temperature: float | torch.Tensor | None, like: torch.Tensor) -> torch.Tensor:
    """What each row of the matrix `like` is multiplied by, [R]. A temperature of 0 leaves a row as it is."""
    if isinstance(temperature, torch.Tensor):
        return temperature.masked_fill(temperature == 0, 1).reciprocal()
    return like.new_full(like.shape[:1], 1 / (temperature or 1), dtype=torch.float32)


def row_terms(
    scales: torch.Tensor,
    lse: torch.Tensor,
    d_logprobs: torch.Tensor,
    entropies: torch.Tensor | None = None,
    d_entropies: torch.Tensor | None = None,
) -> torch.Tensor:
    """The `terms` of `logits_gradient`, for logits times `scales` whose log-sum-exp is `lse`."""
    chosen = flat = d_logprobs * scales
    slope = torch.zeros_like(chosen)
    if entropies is not None and d_entropies is not None:
        slope = d_entropies * scales
        flat = chosen + slope * entropies
    return torch.stack([scales, lse, chosen, flat, slope], 1)


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, args: tuple[Any, ...], pdl: str, logits: torch.Tensor) -> torch.Tensor:
        _, temperature, *_, tokens, _, _ = args
        _, scores = run(args, pdl)
        ctx.save_for_backward(logits, tokens, inverse_temperatures(temperature, logits))
        return scores

    @staticmethod
    @backward_pass
    def backward(ctx: Any, d_scores: torch.Tensor) -> tuple[Any, ...]:
        logits, tokens, scales = ctx.saved_tensors
        terms = row_terms(scales, (logits * scales[:, None]).logsumexp(1), d_scores)
        return None, None, None, logits_gradient(logits, tokens, terms, logits.dtype)


def record_logprobs(run: Run, args: tuple[Any, ...], pdl: str) -> tuple[None, torch.Tensor] | None:
    logits, temperature, *_ = args
    if isinstance(temperature, torch.Tensor) and temperature.requires_grad:
        return None
    return None, _Logprobs.apply(run, args, pdl, logits)
