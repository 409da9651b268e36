"""What the lookup drafts, and which draft models are refused."""

import pytest

import samebits as sb
from samebits.engine.draft_policy import DraftShape
from samebits.engine.drafters.lookup import Lookup
from samebits.engine.request import Request
from samebits.engine.rows import Rows
from samebits.engine.transfer import upload
from samebits.models.cache import Placement
from samebits.models.decoder import Batch
from tests.support.engines import save_model
from tests.support.tokenizers import byte_level


def test_a_lookup_copies_from_a_prefill(llm, device):
    lookup, known = Lookup(llm.engine.runner.decoder, Placement(4)), [*range(60, 20, -1), 31]
    # The second row is padding, with as many queries as would reach the first one's page.
    rows = Rows.of([Request(known, sb.SamplingParams(), 1, tables=[[0, 3]])], [len(known), 0], 4, device)
    batch = Batch(rows.field("length"), rows.page_table, upload([0, len(known), len(known) + 32], device))
    with lookup.prefilling(upload(known + [63] * 32, device), batch, False):
        rows.field("token").fill_(30)
    lookup.draft(rows, DraftShape(3), out := upload([[0] * 4] * 2, device), False)
    assert out[0].tolist() == [30, 29, 28, 27]


def test_bad_drafters_are_named(folder, tmp_path):
    with pytest.raises(ValueError, match="vocabulary of 300"):
        sb.LLM(folder, "cpu", speculate=save_model(tmp_path, vocab_size=300))
    with pytest.raises(ValueError, match="speculate is True"):
        sb.LLM(folder, "cpu", speculate=True)


@pytest.mark.parametrize("padding", [-8, 8])
def test_a_draft_model_may_pad_its_vocabulary_differently(tmp_path, padding):
    tokenizer = byte_level()
    for name, size in (("main", len(tokenizer) + 8), ("draft", len(tokenizer) + 8 + padding)):
        tokenizer.save_pretrained(save_model(tmp_path / name, vocab_size=size))
    prompt, params = [3, len(tokenizer) + 7, 5], sb.SamplingParams(max_tokens=12, temperature=1, seed=1)
    plain = sb.LLM(tmp_path / "main", "cpu", speculate=False).generate([prompt], params)
    assert sb.LLM(tmp_path / "main", "cpu", speculate=tmp_path / "draft").generate([prompt], params) == plain
