"""What the lookup drafts, and which draft models are refused."""

import pytest
import torch

import samebits as sb
from samebits.engine.drafters import Lookup
from samebits.engine.request import Request
from samebits.engine.rows import Rows
from samebits.engine.transfer import upload
from samebits.models.decoder import Batch
from tests.support.engines import save_model


@pytest.mark.parametrize(
    ("tokens", "want"),
    [
        ([1, 2, 3, 4, 5, 6, 9, 2, 7, 1, 2], [3, 4, 5]),  # the longest match
        ([2, 3, 4, 5, 2, 6, 7, 8, 9, 2], [6, 7, 8]),  # the latest of equals
        ([9, 1, 2, 1], [2, 1, 2]),  # a loop
        ([*range(20, 60), 0, 49, 50], [51, 52, 53]),  # across pages
        ([1, 2, 10], [11, 12, 11]),  # no match, so what the model last picked
    ],
)
def test_lookup(device, tokens, want):
    lookup, known = Lookup(64, device, 4, 128), tokens[:-1]
    lookup.learn(upload([[10, 11, 12]], device), upload([[11, 12, 11]], device))
    # The second row is padding, with as many queries as would reach the first one's page.
    rows = Rows.of([Request(known, sb.SamplingParams(), 1, pages=[0, 3])], [len(known), 0], 4, device)
    starts = upload([0, len(known), len(known) + 32], device)
    lookup.read(
        upload(known + [63] * 32, device), Batch(rows.field("length"), rows.page_table, starts), False
    )
    rows.field("token").fill_(tokens[-1])
    drafts = lookup.draft(rows, 3, False)
    assert drafts.dtype == torch.int32 and drafts[0].tolist() == want and drafts.min() >= 0


def test_bad_drafters_are_named(folder, tmp_path):
    with pytest.raises(ValueError, match="vocabulary of 300"):
        sb.LLM(folder, "cpu", speculate=save_model(tmp_path, vocab_size=300))
    with pytest.raises(ValueError, match="speculate is True"):
        sb.LLM(folder, "cpu", speculate=True)
