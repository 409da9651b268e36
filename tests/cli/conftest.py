import sys

import pytest

import samebits as sb
from samebits import cli
from tests.support.talker import save_talker


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return save_talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="package")
def llm(folder):
    return sb.LLM(folder, "cpu")


@pytest.fixture
def samebits(monkeypatch, capsys):
    """Runs the command, and returns its exit status or message, and what it printed."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["samebits", *map(str, words)])
        with pytest.raises(SystemExit) as end:
            cli.main()
        return end.value.code, capsys.readouterr()

    return run


@pytest.fixture
def tiny(samebits, folder):
    """Runs a command on the tiny model."""
    return lambda command, *words: samebits(command, "--model", folder, "--device", "cpu", *words)
