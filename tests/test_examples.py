"""Each script in examples/ runs, and so passes its own checks. One that takes a model gets a tiny one."""

import runpy
from pathlib import Path

import pytest

from tests.support.talker import save_talker

EXAMPLES = sorted((Path(__file__).parent.parent / "examples").glob("*.py"))
# The packages that a script needs beyond the library's own, and the options that make it short.
NEEDS = {"grpo": ["trl", "matplotlib"]}
OPTIONS = {"grpo": ["--steps", "2", "--rollouts", "8", "--unpatched"]}


@pytest.mark.large
@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.stem)
def test_example(script, tmp_path, monkeypatch, capsys):
    assert "assert " in script.read_text()
    for package in NEEDS.get(script.stem, []):
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [str(script), str(save_talker(tmp_path)), *OPTIONS.get(script.stem, [])])
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out
