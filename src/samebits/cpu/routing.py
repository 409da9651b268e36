"""Top-k as a stable sort, and the routers of mixture-of-experts models."""

import torch
import torch.nn.functional as F

from samebits.cpu.fixed import row_sum, widen
from samebits.cpu.linear import sigmoid, softplus


def _ranking(x: torch.Tensor) -> torch.Tensor:
    return x.sort(dim=-1, descending=True, stable=True).indices


def topk(x: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    indices = _ranking(x)[..., :k]
    return x.detach().gather(-1, indices), indices


def _scores(x: torch.Tensor, score: str) -> torch.Tensor:
    x = x.clamp(max=torch.finfo(torch.float32).max)
    if score == "sigmoid":
        return sigmoid(x)
    if score == "sqrt_softplus":
        return softplus(x).sqrt()
    mass = torch.exp(x - x.amax(-1, keepdim=True).nan_to_num(neginf=0.0))
    return mass / row_sum(mass).clamp(min=1)


def _in_kept_groups(rank_by: torch.Tensor, groups: int, keep: int, members: int) -> torch.Tensor:
    """The experts, in ascending order, of the `keep` groups whose best `members` have the largest sum."""
    grouped = rank_by.unflatten(-1, (groups, -1))
    kept = _ranking(row_sum(topk(grouped, members)[0])[..., 0])[..., :keep].sort().values
    size = grouped.shape[-1]
    return (kept[..., None] * size + torch.arange(size, device=rank_by.device)).flatten(-2)


def route(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    k: int,
    score: str,
    renormalize: bool,
    groups: int,
    keep_groups: int,
    scale: float,
    shared_gate: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    x = widen(logits).masked_fill(logits.isnan(), -torch.inf)
    if shared_gate:
        weights, ids = route(x[..., :-1], bias, k, score, renormalize, groups, keep_groups, scale)
        return torch.cat([weights, sigmoid(x[..., -1:])], -1), F.pad(ids, (0, 1), value=x.shape[-1] - 1)
    scores = _scores(x, score)
    # Every score rises with its logit, which still tells experts apart where their scores round alike.
    rank_by = x if bias is None else scores + widen(bias)
    allowed = _in_kept_groups(rank_by, groups, keep_groups, 1 if bias is None else 2)
    ids = allowed.gather(-1, topk(rank_by.gather(-1, allowed), k)[1])
    weights = scores.gather(-1, ids)
    if renormalize:
        weights = weights / (row_sum(weights) + 1e-20)
    return weights * scale, ids
