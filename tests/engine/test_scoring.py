"""Ranking the likeliest tokens."""

import pytest
import torch

from samebits.engine.scoring import largest

pytestmark = pytest.mark.large


def test_ranking_is_a_stable_sort_in_any_batch(device):
    x = torch.randint(-3, 3, (40, 5000), device=device) * torch.tensor([1.0, -0.5], device=device).repeat(
        2500
    )
    x[0], x[1, :4990], x[2] = 0.0, -torch.inf, -x[2].abs()
    want = x.cpu().sort(descending=True, stable=True).indices[:, :20]
    assert torch.equal(largest(x, 20).cpu(), want) and torch.equal(largest(x[2:3], 20).cpu(), want[2:3])
