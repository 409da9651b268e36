"""Top-k and the routers."""

import math

import torch.nn.functional as F


def stable_topk(row, k):
    """Return the indices of the k largest, with NaN first. Python's sort is stable."""
    return sorted(range(len(row)), key=lambda i: (0, 0) if row[i] != row[i] else (1, -row[i]))[:k]


def route_one(logits, k, score="softmax", renormalize=True, bias=None, groups=1, keep_groups=1, scale=1):
    """Return the weights and ids for one row of logits."""
    x = logits.double()
    scores = {"softmax": x.softmax(0), "sigmoid": x.sigmoid(), "sqrt_softplus": F.softplus(x).sqrt()}[score]
    merit = (scores if bias is None else scores + bias).view(groups, -1)
    best = merit.sort(descending=True).values[:, : 1 if bias is None else 2].sum(1)
    kept = stable_topk(best.tolist(), keep_groups)
    ids = stable_topk([m if g in kept else -math.inf for g, row in enumerate(merit.tolist()) for m in row], k)
    return scores[ids] / (scores[ids].sum() + 1e-20 if renormalize else 1) * scale, ids
