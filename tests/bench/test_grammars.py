"""The suite that times decoding under a schema."""

from unittest import mock

import pytest

from samebits import checkpoint
from samebits.bench import grammars
from samebits.bench.steps import REPEATS
from samebits.bench.turns import Case
from samebits.grammar import Matcher
from tests.support.engines import VOCABULARY, running_ahead, save_model

pytestmark = pytest.mark.large


def test_only_one_side_has_a_grammar(tmp_path):
    loaded = grammars.with_vocabulary(checkpoint.load(save_model(tmp_path), "cpu"))
    assert len(loaded.tokenizer) == VOCABULARY and loaded.stop_tokens == {loaded.tokenizer.eos_token_id}
    llm = running_ahead(loaded, None, "self")
    with mock.patch("samebits.llm.Matcher", wraps=Matcher) as made:
        (row,) = grammars.measure("grammar", "tiny", llm, [Case(batch=2, prompt_tokens=4, steps=6)])
    # Each repeat has a run of one token, and a run of one token and then the steps.
    assert made.call_count == REPEATS * 2 * 2 and "of drafts accepted" in row.case
