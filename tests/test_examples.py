"""Each script in examples/ runs, and so passes its own checks. One that takes a model gets a tiny one."""

import runpy
from pathlib import Path

import pytest

from tests.support.talker import save_talker

EXAMPLES = sorted((Path(__file__).parent.parent / "examples").glob("*.py"))


@pytest.mark.large
@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.stem)
def test_example(script, tmp_path, monkeypatch, capsys):
    assert "assert " in script.read_text()
    monkeypatch.setattr("sys.argv", [str(script), str(save_talker(tmp_path))])
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out
