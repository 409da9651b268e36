"""The norms and RoPE of a pass's queries and keys, by the kernel that appends to the engine's cache."""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch

from samebits.models.spec import RopeSpec
from samebits.operands import Rope
from samebits.ops.attention.append import append_kv
from samebits.ops.autograd import backward_pass
from samebits.ops.gradients.elementwise import norm_gradient


class OneSequence(NamedTuple):
    """The arguments with which `append_kv` takes all T tokens of a pass as one sequence."""

    q_starts: torch.Tensor  # [0, T]
    seq_lens: torch.Tensor  # [T]


@functools.cache
def _frequencies_on(device: torch.device, rope: RopeSpec) -> torch.Tensor:
    return torch.tensor(rope.frequencies, dtype=torch.float32, device=device)


def token_table(rope: RopeSpec, position_ids: torch.Tensor) -> torch.Tensor:
    """For each token, the row that `Rope.make_table` has for its position."""
    if rope.limit and position_ids.max() >= rope.limit:
        raise ValueError(
            f"a sequence is longer than {rope.limit} tokens, where LongRoPE would switch its factors"
        )
    positions = position_ids.reshape(-1, 1).float()
    angles = (positions * _frequencies_on(positions.device, rope)).double()
    return (torch.cat([angles.cos(), angles.sin()], 1) * rope.factor).float()


def rotate(
    q: torch.Tensor, k: torch.Tensor, rope: Rope, tokens: OneSequence, latent_width: int | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The values that `append_kv` stores are not used."""
    keys = k.new_empty(1, *k.shape)
    values = torch.empty_like(keys) if latent_width is None else keys[..., :latent_width]
    v = k if latent_width is None else k[..., :latent_width]
    rotated = append_kv(k, v, keys, values, tokens.seq_lens, q=q, q_starts=tokens.q_starts, rope=rope)
    assert rotated is not None
    return rotated, keys[0]


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rope: Rope, layout: tuple[Any, ...], *inputs: Any) -> tuple[torch.Tensor, ...]:
        """`inputs` are q and k, and then the weights of their norms."""
        q, k, q_weight, k_weight = inputs
        ctx.layout, ctx.rope = layout, dataclasses.replace(rope, q_norm=None, k_norm=None)
        ctx.eps = [norm and norm.eps for norm in (rope.q_norm, rope.k_norm)]
        ctx.save_for_backward(rope.q_norm and q, rope.k_norm and k, q_weight, k_weight)
        return rotate(q, k, rope, *layout)

    @staticmethod
    @backward_pass
    def backward(ctx: Any, d_q: torch.Tensor, d_k: torch.Tensor) -> tuple[Any, ...]:
        # A rotation's transpose is the rotation by the opposite angle.
        cosines, sines = ctx.rope.table.chunk(2, 1)
        opposite = dataclasses.replace(ctx.rope, table=torch.cat([cosines, -sines], 1))
        q, k, q_weight, k_weight = ctx.saved_tensors
        d_q, d_k = rotate(d_q, d_k, opposite, *ctx.layout)
        d_q, d_q_weight = (d_q, None) if q is None else norm_gradient(d_q, q, q_weight, ctx.eps[0])
        d_k, d_k_weight = (d_k, None) if k is None else norm_gradient(d_k, k, k_weight, ctx.eps[1])
        return None, None, d_q, d_k, d_q_weight, d_k_weight


def differentiable_rotate(q: torch.Tensor, k: torch.Tensor, rope: Rope, *layout: Any) -> Any:
    """As `rotate`, with gradients."""
    return _Rotate.apply(rope, layout, q, k, *(norm and norm.weight for norm in (rope.q_norm, rope.k_norm)))
