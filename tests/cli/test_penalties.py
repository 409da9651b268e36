"""Penalties, `logit_bias`, `min_tokens` and `skip_special_tokens` as options and as columns."""

from dataclasses import replace

import pytest

from samebits.cli.inputs.fields import EntryBuilder
from tests.support.commands import PARAMS, SEEDED, read_results

pytestmark = pytest.mark.large


def test_options_and_columns_reach_the_engine_and_are_compared_on_resuming(tiny, llm, tmp_path):
    source, output = tmp_path / "in.csv", tmp_path / "out.jsonl"
    source.write_text('prompt,logit_bias,presence_penalty,min_tokens\nthe,,,\nfox,"{""41"": 9}",2,4\n')

    def run(bias, *words):
        options = ("--logit-bias", bias, "--frequency-penalty", 1.5, "--repetition-penalty", 1.2, *SEEDED)
        return tiny("generate", "--input", source, "--output", output, "--raw", *options, *words)[0]

    assert run('{"40": 9}') == 0
    first = replace(PARAMS, logit_bias={40: 9}, frequency_penalty=1.5, repetition_penalty=1.2)
    second = replace(first, logit_bias={41: 9}, presence_penalty=2, min_tokens=4)
    written = output.read_text()
    rows, want = read_results(written), llm.generate(["the", "fox"], [first, second])
    assert [row["token_ids"] for row in rows] == [done.token_ids for done in want]
    assert [type(first)(**row["settings"]) for row in rows] == [first, second]

    assert "its logit_bias is {'40': 9.0}" in run('{"40": 8}', "--resume")
    output.write_text(written.splitlines(keepends=True)[0])
    assert run('{"40": 9}', "--resume") == 0 and read_results(output.read_text()) == rows


def test_special_tokens_can_be_kept(tiny, llm, tmp_path):
    source = tmp_path / "in.jsonl"
    source.write_text('{"prompt": "the", "max_tokens": 2, "ignore_eos": true}')
    words = ("generate", "--input", source, "--logit-bias", f'{{"{llm.tokenizer.eos_token_id}": 100}}')
    printed = [tiny(*words, *more)[1].out for more in ((), ("--no-skip-special-tokens",))]
    assert [read_results(out)[0]["text"] for out in printed] == ["", "<end><end>"]


def test_a_count_of_tokens_is_data_and_a_slip_for_min_tokens_is_not():
    builder = EntryBuilder(PARAMS)
    assert builder.build("", {"prompt": "a", "n_tokens": 3}).carried == {"extra": {"n_tokens": 3}}
    with pytest.raises(ValueError, match="use 'min_tokens'"):
        builder.build("", {"prompt": "a", "min_token": 3})


def test_a_bad_bias_is_named(tiny):
    status, printed = tiny("generate", "hi", "--logit-bias", "40=9")
    assert status == 2 and "not JSON" in printed.err
    assert "logit_bias has token 99999" in tiny("generate", "hi", "--logit-bias", '{"99999": 1}')[0]
