"""`samebits bench`: its list of suites, what it prints and saves, and its chart of saved runs."""

import json
import subprocess
import sys

import pytest
import torch

from samebits import cli
from samebits.bench import ops, report, results
from samebits.bench.report import Measurement


def bench(*words):
    return cli.app(["bench", *map(str, words)], standalone_mode=False)


def run_of(model, time, peers, card="H200"):
    rows = [Measurement("model", f"{model}, step at batch {n}", time * n, 1000, peers) for n in (1, 8, 32)]
    rows += [Measurement("model", f"{model}, getting ready", 1e6), Measurement("linear", "M = 1", 3)]
    run = report.as_json(rows, None) | {"card": card}
    run["measurements"][0]["floor"] = time / 2
    return run


@pytest.mark.large
@pytest.mark.parametrize("name", ops.SUITES)
def test_every_suite_loads(name):
    if name == "server":
        pytest.importorskip("fastapi")
    assert callable(ops.load(name))


@pytest.mark.large
def test_the_help_lists_the_suites_and_imports_none():
    code = (
        "import sys; from samebits import cli; cli.app(['bench', '--help'], standalone_mode=False);"
        "assert not {'transformers', 'matplotlib', 'fastapi'} & set(sys.modules)"
    )
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert all(f"{name}," in shown for name in ops.SUITES)


def test_a_failure_keeps_its_rows_and_the_other_suites(monkeypatch, tmp_path, capsys):
    def suite(name):
        yield Measurement(name, "first", 2.0, peers={"peer": 3.0})
        raise RuntimeError("the second is wrong")

    monkeypatch.setattr(ops, "load", lambda name: suite)
    with pytest.raises(SystemExit, match="these suites failed: cpu, cpu"):
        bench("cpu", "cpu", "--json", tmp_path / "out.json")
    saved, printed = json.loads((tmp_path / "out.json").read_text()), capsys.readouterr()
    assert saved["card"] is None and [row["ratio"] for row in saved["measurements"]] == [1.5, 1.5]
    assert "1.50x" in printed.out and "the second is wrong" in printed.err


def test_later_figures_replace_earlier_ones_and_a_missing_one_does_not():
    first = run_of("small, tied", 800, {"a": 1500, "b": 1900, "c": "absent"})
    second = run_of("small, tied", 700, {"a": "failed", "b": 1800})
    table = results.step_table({"first": first, "second": second})
    assert list(table.steps) == [("small, tied", batch) for batch in (1, 8, 32)]
    assert table.steps["small, tied", 1] == results.Step({"samebits": 700, "a": 1500, "b": 1800}, 350)


def test_runs_on_different_cards_are_not_mixed():
    with pytest.raises(ValueError, match="H100 and H200"):
        results.step_table({card: run_of("m", 1, {}, card) for card in ("H200", "H100")})


def test_a_chart_shows_every_figure_of_several_files(tmp_path):
    pytest.importorskip("matplotlib")
    runs = [run_of("small", 810, {r"_odd $\x$": 1480, "gone": "failed"}), run_of("large", 3950, {})]
    paths = [tmp_path / "small.json", tmp_path / "large.json"]
    for path, run in zip(paths, runs, strict=True):
        path.write_text(json.dumps(run, indent=1), encoding="utf-8-sig", newline="\r\n")
    bench("--from", *paths, "--chart", tmp_path / "chart.svg")
    drawn = (tmp_path / "chart.svg").read_text()
    for text in ("small", "large", "0.81", "1.48", "3.95", "31.60", r"_odd $\x$", "memory-bandwidth floor"):
        assert f"<!-- {text} -->" in drawn
    assert "gone" not in drawn and "Batch 32" not in drawn


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"{", "is not JSON"),
        (b"\xff\x00\xfe", "is not JSON"),
        (b"[]", "is not from samebits bench"),
        (b'{"unit": "microseconds"}', "'measurements' is missing"),
        (b'{"unit": "microseconds", "measurements": [1]}', "is not from samebits bench"),
        (b'{"unit": "microseconds", "measurements": []}', "no model steps"),
        (json.dumps(run_of("m", float("nan"), {})).encode(), "a time is nan"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (path := tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(ValueError, match=message) as error:
        results.step_table({str(path): results.read_run(path)})
    assert "bad.json" in str(error.value)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--from", "a.json"], "needs --chart"),
        (["--chart", "a.txt"], "suffix of --chart"),
        (["--json", "no/such/a.json"], "no folder"),
        (["linear", "--chart", "a.svg"], "needs --model"),
    ],
)
def test_a_mistake_shows_before_any_timing(words, message):
    pytest.importorskip("matplotlib")
    with pytest.raises(ValueError, match=message):
        bench(*words)


def test_a_chart_says_that_it_needs_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "samebits.bench.chart", raising=False)
    monkeypatch.delattr("samebits.bench.chart", raising=False)
    with pytest.raises(ValueError, match="--chart needs matplotlib"):
        bench("--chart", "a.svg")


@pytest.mark.large
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_bench_says_that_it_needs_a_gpu(samebits):
    assert "no GPU" in samebits("bench")[0]


@pytest.mark.gpu
@pytest.mark.large
def test_bench_prints_a_table_and_writes_json(samebits, tmp_path, monkeypatch):
    from samebits.bench import attention

    monkeypatch.setattr(attention, "DECODES", [(1, 1024)])
    monkeypatch.setattr(attention, "find_spec", lambda name: None)
    status, printed = samebits("bench", "attention", "--json", tmp_path / "out.json")
    row, *_ = json.loads((tmp_path / "out.json").read_text())["measurements"]
    assert status == 0 and "decode 1 x 1024" in printed.out and "absent" in printed.out
    assert row["peers"]["XQA"] == "absent" and row["ratio"] == row["peers"]["cuDNN"] / row["time"]
