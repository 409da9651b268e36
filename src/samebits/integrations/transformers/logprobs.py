"""`token_logprobs`: a batch's real tokens go through the model as one packed row, and the head in chunks.

The model is called as a whole, so that DDP, FSDP and PEFT see an ordinary forward pass. transformers hands
the head nothing but hidden states, so what it is to score reaches it in a context variable.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from samebits.checkpoint.live_tensors import pretrained_in
from samebits.integrations.transformers.marks import ATTRIBUTE
from samebits.integrations.transformers.masks import token_spans
from samebits.integrations.transformers.packing import first_columns
from samebits.ops.attention.cache import INDEX
from samebits.ops.checks import describe, need_tensor, restore
from samebits.ops.gradients.head import head_logprobs
from samebits.settings import check_setting


@dataclass
class Scoring:
    rows: torch.Tensor  # the hidden states that are scored
    tokens: torch.Tensor  # the token after each
    temperature: float | None
    entropy: bool
    exact: torch.Tensor | None = None  # the head's result, before any wrapper has cast it

    def run(self, hidden: torch.Tensor, weight: torch.Tensor, cap: float | None) -> torch.Tensor:
        """Log-probabilities and entropies, [2, rows], which leave the model in place of its logits."""
        x = hidden.flatten(0, 1).index_select(0, self.rows)
        scores = torch.stack(head_logprobs(x, weight, self.tokens, self.temperature, self.entropy, cap))
        self.exact = scores.detach()
        return scores


SCORING: ContextVar[Scoring | None] = ContextVar("scoring", default=None)


class _Restored(torch.autograd.Function):
    """The values `exact`, with the history of their rounded copy."""

    @staticmethod
    def forward(ctx: Any, rounded: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
        return exact.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class TokenScores(NamedTuple):
    logprobs: torch.Tensor
    entropies: torch.Tensor  # zeros, unless they were asked for
    output: Any  # the model's, whose logits are not logits


def _check(model: nn.Module, input_ids: Any, attention_mask: Any, position_ids: Any) -> int:
    """Returns the size of the vocabulary."""
    inner = pretrained_in(model)
    if ATTRIBUTE not in vars(inner):
        raise ValueError("model is not patched; call samebits.integrations.transformers.patch(model) first")
    if inner.get_output_embeddings() is None:
        raise TypeError(f"model is a {type(inner).__name__}, which has no lm_head; it must be a causal LM")
    ids, mask, positions = restore(describe((input_ids, attention_mask, position_ids)))
    need_tensor("input_ids", ids, INDEX, ["B", "T"])
    if not input_ids.numel():
        raise ValueError(f"input_ids has shape {list(ids.shape)}; it must have a row and a column")
    if mask is not None:
        need_tensor("attention_mask", mask, [getattr(mask, "dtype", torch.bool)], ids.shape, ids.device)
    if positions is not None:
        shared = isinstance(position_ids, torch.Tensor) and position_ids.shape[:1] == (1,)
        need_tensor(
            "position_ids", positions, INDEX, [1 if shared else len(input_ids), ids.shape[1]], ids.device
        )
    return inner.config.get_text_config().vocab_size


def score_tokens(
    model: nn.Module,
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor | None,
    position_ids: torch.Tensor | None,
    temperature: float | None,
    *,
    last: int | None = None,
    entropy: bool = False,
    **model_arguments: Any,
) -> TokenScores:
    """As `token_logprobs`, for only the `last` columns if that is given, and with entropies on request."""
    vocabulary = _check(model, input_ids, attention_mask, position_ids)
    temperature = None if temperature is None else check_setting("temperature", temperature)
    real = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
    token_spans(real)
    tokens = input_ids.long() * real
    if (wrong := (tokens < 0) | (tokens >= vocabulary)).any():
        raise ValueError(
            f"input_ids holds {tokens[wrong][0]}; the model's ids are from 0 to {vocabulary - 1}"
        )
    positions = (real.cumsum(1) - 1).clamp(min=0) if position_ids is None else position_ids.expand_as(tokens)
    firsts = first_columns(positions) | ~F.pad(real[:, :-1], (1, 0))
    scored = real & ~firsts
    columns = input_ids.shape[1] - 1 if last is None else last
    scored[:, : input_ids.shape[1] - columns] = False
    # With only padding the model still runs, on one token, since other ranks may be waiting for this one.
    kept = real.flatten().nonzero()[:, 0] if real.any() else tokens.new_zeros(1)

    tokens, positions, firsts, packed_scored = (
        x.flatten()[kept] for x in (tokens, positions, firsts, scored)
    )
    targets = packed_scored.nonzero()[:, 0]
    starts = F.pad(firsts.nonzero()[:, 0], (0, 1), value=len(kept)).int()
    scoring = Scoring(targets - 1, tokens[targets], temperature, entropy)
    previous = SCORING.set(scoring)
    try:
        output = model(
            input_ids=tokens[None],
            position_ids=positions[None],
            cu_seq_lens_q=starts,
            use_cache=False,
            return_dict=True,
            **model_arguments,
        )
    finally:
        SCORING.reset(previous)
    if scoring.exact is None:
        raise ValueError("the model's forward did not call its lm_head, so it cannot be scored")
    # FSDP's mixed precision may have rounded the output.
    scores = _Restored.apply(output.logits, scoring.exact).to(input_ids.device)
    spread = scores.new_zeros(2, input_ids.numel()).index_copy(1, kept[targets], scores)
    logprobs, entropies = spread.unflatten(1, input_ids.shape)[..., input_ids.shape[1] - columns :]
    return TokenScores(logprobs.contiguous(), entropies.contiguous(), output)


def token_logprobs(
    model: nn.Module,
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    position_ids: torch.Tensor | None = None,
    temperature: float | None = None,
) -> torch.Tensor:
    """The log-probability of each token after the first, as float32 [B, T - 1] with the bits of `LLM.score`.

    `model` is a patched causal LM, which DDP, FSDP2 or PEFT may wrap. A position that does not follow on from
    the one before starts a new sequence. The result is 0 there and at padding, and it is differentiable.
    The logits are divided by `temperature`, and only a chunk of them is in memory at a time.
    """
    return score_tokens(model, input_ids, attention_mask, position_ids, temperature).logprobs
