"""Log-probabilities straight from the head's input, with only a chunk of the logits in memory at a time.

The forward pass takes whole rows, as `logprobs` needs. The backward pass then knows each row's log-sum-exp,
and takes a range of the vocabulary at a time, so that each row of the weight's gradient is written once.
"""

from typing import Any

import torch

from samebits.ops.autograd import backward_pass
from samebits.ops.gradients.elementwise import logits_gradient
from samebits.ops.gradients.logprobs import inverse_temperatures, row_terms
from samebits.ops.linear.op import linear
from samebits.ops.logit_cap import cap_logits
from samebits.ops.sample import logprobs

CHUNK_LOGITS = 1 << 27
# The sizes of chunks are multiples of this, which keeps their products aligned and in whole tiles.
CHUNK_UNIT = 256


def _chunks(size: int, other_size: int) -> list[slice]:
    step = max(CHUNK_LOGITS // max(other_size, 1) // CHUNK_UNIT, 1) * CHUNK_UNIT
    return [slice(first, first + step) for first in range(0, size, step)]


def _float32_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`linear` would compile a kernel for each size of chunk."""
    return torch.mm(a, b, out_dtype=torch.float32) if a.is_cuda else a.float() @ b.float()


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        tokens: torch.Tensor,
        temperature: Any,
        entropy: bool,
        cap: float | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        scales = inverse_temperatures(temperature, x)
        scores, entropies, chosen = (torch.zeros_like(scales) for _ in range(3))
        for rows in _chunks(len(x), len(weight)):
            logits = cap_logits(linear(x[rows], weight, out_dtype=torch.float32), cap)
            scores[rows] = logprobs(logits, tokens[rows], temperature=temperature)
            chosen[rows] = logits.gather(1, tokens[rows, None])[:, 0]
            if entropy:
                logits = logits.mul_(scales[rows, None]).softmax(1)
                entropies[rows] = -logits.xlogy_(logits).sum(1)
            del logits
        ctx.entropy, ctx.cap = entropy, cap
        ctx.save_for_backward(x, weight, tokens, scales, chosen * scales - scores, entropies)
        return scores, entropies

    @staticmethod
    @backward_pass
    def backward(ctx: Any, d_scores: torch.Tensor, d_entropies: torch.Tensor) -> tuple[Any, ...]:
        x, weight, tokens, scales, lse, entropies = ctx.saved_tensors
        terms = row_terms(scales, lse, d_scores, entropies if ctx.entropy else None, d_entropies)
        d_x = x.new_zeros(x.shape, dtype=torch.float32) if ctx.needs_input_grad[0] else None
        d_weight = weight.new_empty(weight.shape) if ctx.needs_input_grad[1] else None
        for columns in _chunks(len(weight), len(x)):
            part = weight[columns]
            logits = cap_logits(_float32_product(x, part.T), ctx.cap)
            d_logits = logits_gradient(logits, tokens - columns.start, terms, x.dtype)
            if ctx.cap:
                d_logits *= logits.div_(ctx.cap).square_().neg_().add_(1)
            del logits
            if d_x is not None:
                d_x += d_logits @ part
            if d_weight is not None:
                torch.mm(d_logits.T, x, out=d_weight[columns])
        return d_x, d_weight, None, None, None, None


def head_logprobs(
    x: torch.Tensor,
    weight: torch.Tensor,
    tokens: torch.Tensor,
    temperature: float | None,
    entropy: bool,
    cap: float | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The float32 log-probabilities of int64 tokens [T] under the logits of x [T, K] and a weight [V, K].

    The second result has each distribution's entropy if that is asked for, and otherwise zeros. `cap` is
    that of `cap_logits`.
    """
    return _Head.apply(x, weight, tokens, temperature, entropy, cap)
