"""Keys reach `attention` at their own positions. A shift changes too few bits for a tiny model to show it."""

from types import SimpleNamespace

import pytest
import torch

from samebits.integrations.transformers.masks import make_layout

TOTAL = 300


@pytest.mark.parametrize("window", [None, 2, 8, 64, 65, 100])
@pytest.mark.parametrize("queries", [1, 70, TOTAL])
@pytest.mark.parametrize("spans", [[(0, TOTAL)] * 2, [(0, 300), (1, 300), (63, 290), (172, 300), (299, 300)]])
def test_every_key_that_a_token_sees_is_at_its_position(spans, queries, window):
    cached, columns = TOTAL - queries, torch.arange(TOTAL)
    dropped = max(cached + 1 - (window or TOTAL), 0)
    mask = torch.stack([(columns >= first) & (columns < end) for first, end in spans])
    sizes = (len(spans), queries, TOTAL - dropped, cached, dropped)
    layout = make_layout(*sizes, mask, SimpleNamespace(), torch.device("cpu"), window)
    names = torch.arange(mask.numel()).view_as(mask)
    states = names[:, None, dropped:, None]
    cache, table = layout.arrange(states)[..., 0, 0], layout.options.get("page_table")

    if table is None:
        assert cache.data_ptr() == states.data_ptr()
    else:
        assert cache.numel() <= len(spans) * (TOTAL - dropped + 128)
        cache = cache[table.long()].flatten(1)
    assert layout.options["seq_lens"].tolist() == [TOTAL - first for first, _ in spans]
    for row, (first, end) in enumerate(spans):
        seen = columns[max(first, dropped) : end]
        assert torch.equal(cache[row, seen - first], names[row, seen])
