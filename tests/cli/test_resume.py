"""`samebits generate --resume`.

The results in `data/` were written by samebits 0.4.0, with `--max-tokens 3` on `save_dated_talker`'s model.
"""

import contextlib
import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import samebits as sb
from samebits.cli.generate import generate
from samebits.cli.inputs import read_entries
from samebits.cli.inputs.fields import EntryBuilder
from samebits.cli.options import EngineOptions, SamplingOptions
from samebits.cli.resume import read_finished
from tests.support.commands import read_results, save_dated_talker

pytestmark = pytest.mark.large

DATA = Path(__file__).parent / "data"
OLD_PROMPTS = (DATA / "prompts-0.4.0.jsonl").read_text()
PARAMS = sb.SamplingParams(max_tokens=3)
PROMPTS = """\
{"id": "a", "prompt": "the fox", "topic": "naïve"}
{"prompt": [4, 5], "n": 3, "temperature": 0.7, "seed": 1, "tempered": true, "stop": ["zz"]}
{"messages": [{"role": "user", "content": "home"}], "n": 2, "top_logprobs": 1}
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_dated_talker(tmp_path_factory.mktemp("dated"))


@pytest.fixture(scope="module")
def llm(model):
    return sb.LLM(model, "cpu")


@pytest.fixture(scope="module")
def resume(llm, model, tmp_path_factory):
    """Resumes an output with the given bytes, and returns its bytes afterwards. The model loads only once."""
    folder = tmp_path_factory.mktemp("resume")
    source, output = folder / "in.jsonl", folder / "out.jsonl"

    class Loaded(EngineOptions):
        def load(self, samples):
            return contextlib.nullcontext(llm)

    def resume(earlier, prompts=PROMPTS, **options):
        source.write_text(prompts, encoding="utf-8")
        output.write_bytes(earlier)
        try:
            generate(Loaded(model), SamplingOptions(3), source=source, output=output, resume=True, **options)
        except ValueError as error:
            assert output.read_bytes() == earlier or "not finite" in str(error)
            raise
        return output.read_bytes()

    return resume


@pytest.fixture(scope="module")
def whole(resume):
    return resume(b"")


def edited(lines, **changes):
    first, rest = lines.split(b"\n", 1)
    return json.dumps(json.loads(first) | changes).encode() + b"\n" + rest


@settings(max_examples=30)
@given(st.data())
def test_any_order_cut_at_any_byte_resumes_to_the_same_lines(resume, whole, data):
    lines = data.draw(st.permutations(whole.splitlines(keepends=True)))
    count = data.draw(st.integers(0, len(lines) - 1))
    size = len(lines[count])
    cut = data.draw(st.integers(0, size) | st.sampled_from([1, size - 2, size - 1, size]))
    earlier = b"".join(lines[:count]) + lines[count][:cut]
    after = resume(earlier)
    assert after.startswith(earlier[: earlier.rfind(b"\n") + 1])
    assert len(lines) == 6 and sorted(after.splitlines(keepends=True)) == sorted(lines)


def test_every_cut_of_a_line_is_torn_until_only_its_newline_is_missing(whole, llm, tmp_path):
    (source := tmp_path / "in.jsonl").write_text(PROMPTS, encoding="utf-8")
    entries, line = read_entries(source, EntryBuilder(PARAMS)), whole.splitlines(keepends=True)[0]
    sizes = [read_finished([line[:cut]], "out", entries, llm).size for cut in range(1, len(line) + 1)]
    assert sizes == [0] * (len(line) - 2) + [len(line) - 1, len(line)]


def test_nuls_from_a_power_cut_are_replaced(resume, whole):
    assert sorted(resume(whole[:-20] + b"\0" * 50).splitlines()) == sorted(whole.splitlines())


def test_samples_of_one_prompt_keep_their_drawn_seed(resume):
    prompts = '{"prompt": "the fox", "n": 4, "temperature": 1}'
    lines = resume(b"", prompts).splitlines(keepends=True)
    assert sorted(resume(lines[2], prompts).splitlines(keepends=True)) == sorted(lines)


def test_finished_prompts_do_not_run_again_and_new_ones_do(resume, whole, monkeypatch):
    submitted, submit = [], sb.LLM.submit
    monkeypatch.setattr(sb.LLM, "submit", lambda *given: submitted.append(given[1]) or submit(*given))
    assert resume(whole) == whole
    after = resume(whole, PROMPTS + '{"prompt": [9]}')
    assert submitted == [[9]] and json.loads(after.removeprefix(whole))["index"] == 3


@pytest.mark.parametrize("raw", [False, True])
def test_results_of_version_1_are_kept_and_finished(resume, llm, capsys, raw):
    old = (DATA / f"results-0.4.0{'-raw' * raw}.jsonl").read_bytes()
    assert resume(old, OLD_PROMPTS, raw=raw) == old
    lines = old.splitlines(keepends=True)
    earlier = b"".join(lines[:2] + lines[4:6])
    after = resume(earlier + lines[2][:70], OLD_PROMPTS, raw=raw)
    assert after.startswith(earlier) and "Lines from samebits 0.4.0 are kept" in capsys.readouterr().err
    added = read_results(after.removeprefix(earlier))
    assert [(row["index"], row["sample"]) for row in added] == [(1, 1), (1, 2), (4, 0)]
    want = llm.generate([[4, 5]], replace(PARAMS, n=3, temperature=1, seed=json.loads(lines[1])["seed"]))
    assert [row["logprobs"] for row in added[:2]] == [done.logprobs for done in want[1:]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("the fox", "the dog", "line 1: it is of another input"),
        ('"id": "a"', '"id": "b"', "line 1: it is of another input: its id"),
        ("[4, 5]", "[4, 6]", "line 2: it is of another input"),
        ('"n": 3', '"n": 2', "line 4: it is sample 2"),
        ("1776", "1777", "line 5: it is of another input"),
        ('"seed": 5', '"seed": 6', "line 6: its seed is 5"),
        ('"max_tokens": 6', '"max_tokens": 5', "line 7: it is longer than"),
        ('{"prompt": "home", "max_tokens": 6}', "", "line 7: it is of another input: it has index 4"),
    ],
)
def test_results_of_version_1_for_another_input_are_refused(resume, old, new, message):
    with pytest.raises(ValueError, match=message):
        resume((DATA / "results-0.4.0.jsonl").read_bytes(), OLD_PROMPTS.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("the fox", "the dog", "its prompt is not that of .*line 1"),
        ("naïve", "wise", "its extra is not that of .*line 1"),
        ("0.7", "0.8", "its temperature is 0.7, and that of .*line 2 is 0.8"),
        (', "n": 2', "", "its n is 2, and that of .*line 3 is the default"),
    ],
)
def test_results_for_another_input_are_refused(resume, whole, old, new, message):
    with pytest.raises(ValueError, match=message):
        resume(whole + b'{"ind', PROMPTS.replace(old, new))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda whole: b"my notes", "line 1: it is not a result"),
        (lambda whole: b'{"index": 0, "prompt": "a"}', "line 1: it is not a result"),
        (lambda whole: b"[" * 100_000, "line 1: .* nested too deeply"),
        (lambda whole: whole[:30] + b"\n" + whole, "line 1: it is not a result"),
        (lambda whole: whole + whole, "line 7: it repeats"),
        (lambda whole: edited(whole, format_version=3), "needs a later samebits"),
    ],
)
def test_a_file_that_generate_did_not_leave_is_refused(resume, whole, spoil, message):
    with pytest.raises(ValueError, match=message):
        resume(spoil(whole))


def test_only_version_1_may_have_another_date(resume, llm):
    prompts = '{"id": "a", "prompt": "the fox"}'
    ids = llm.tokenizer.encode("03 Feb 2001\nuser: the fox<end>assistant:", add_special_tokens=False)
    old = edited((DATA / "results-0.4.0.jsonl").read_bytes(), prompt_token_ids=ids).splitlines(keepends=True)[
        0
    ]
    assert resume(old, prompts) == old
    with pytest.raises(ValueError, match="pass the first run's --date"):
        resume(edited(resume(b"", prompts), prompt_token_ids=ids), prompts)


def test_a_raw_text_with_its_own_bos_resumes(resume):
    prompts = '{"prompt": "<end>the fox", "n": 2}'
    lines = resume(b"", prompts, raw=True).splitlines(keepends=True)
    assert sorted(resume(lines[1], prompts, raw=True).splitlines(keepends=True)) == sorted(lines)


def test_another_revision_is_refused(resume, whole, monkeypatch):
    monkeypatch.setattr(sb.LLM, "revision", "beef")
    with pytest.raises(ValueError, match="pass --revision c0ffee"):
        resume(edited(whole, revision="c0ffee"))


def test_another_fingerprint_is_kept_with_a_notice(resume, whole, capsys):
    earlier = edited(whole, fingerprint="sm90", logprobs=[-1.0] * 3).splitlines(keepends=True)[0]
    after = resume(earlier).splitlines(keepends=True)
    assert after[0] == earlier and sorted(after[1:]) == sorted(whole.splitlines(keepends=True)[1:])
    assert "Lines from sm90 are kept" in capsys.readouterr().err


def test_an_earlier_failure_still_fails_the_command(resume, whole):
    with pytest.raises(ValueError, match="not finite"):
        resume(edited(whole, finish_reason="error"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--max-batch", 1], None),
        (["--kv-dtype", "int8"], "other log-probabilities"),
        (["--raw"], "or --raw"),
    ],
)
def test_only_options_that_change_no_bit_may_differ(samebits, model, whole, tmp_path, words, message):
    (source := tmp_path / "in.jsonl").write_text(PROMPTS, encoding="utf-8")
    (output := tmp_path / "out.jsonl").write_bytes(whole[:-20])
    files = ("--input", source, "--output", output, "--resume")
    status, _ = samebits("generate", "--model", model, "--device", "cpu", "--max-tokens", 3, *files, *words)
    if message:
        assert message in status and output.read_bytes() == whole[:-20]
    else:
        assert (status, output.read_bytes()) == (0, whole)
