"""`samebits chat`."""

import io
import shutil
import sys
from dataclasses import replace

import pytest

from tests.support.checkpoints import edited_json
from tests.support.commands import PARAMS, SEEDED, user

pytestmark = pytest.mark.large


def test_chat_keeps_its_history_until_cleared(tiny, llm, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("the fox\n\nand then\n/clear\nthe fox\n"))
    status, printed = tiny("chat", "--system", "Be brief.", *SEEDED)
    opening = [{"role": "system", "content": "Be brief."}, user("the fox")]
    (first,) = llm.chat(opening, PARAMS)
    (second,) = llm.chat([*opening, {"role": "assistant", "content": first.text}, user("and then")], PARAMS)
    assert (status, printed.out) == (0, f"{first.text}\n{second.text}\n{first.text}\n")


def test_chat_on_a_terminal_survives_a_turn_that_is_too_long(tiny, llm, monkeypatch):
    typed = io.StringIO(f"{'0' * 600}\nthe fox\n")
    monkeypatch.setattr(typed, "isatty", lambda: True)
    monkeypatch.setattr(sys, "stdin", typed)
    status, printed = tiny("chat", *SEEDED)
    assert status == 0 and "That turn is dropped" in printed.err
    assert printed.out == f"> > {llm.chat([user('the fox')], PARAMS)[0].text}\n> "


def test_chat_has_the_checkpoints_sampling_defaults_and_generate_does_not(
    samebits, llm, folder, tmp_path, monkeypatch
):
    model = shutil.copytree(folder, tmp_path / "model")
    with edited_json(model / "generation_config.json") as config:
        config.update(do_sample=True, temperature=2.0, top_k=30)

    def answer(command, *words):
        monkeypatch.setattr(sys, "stdin", io.StringIO("the fox\n"))
        return samebits(command, "--model", model, "--device", "cpu", "--max-tokens", 5, "--seed", 2, *words)[
            1
        ].out

    changes = [{"temperature": 2.0, "top_k": 30}, {"temperature": 2.0}, {"temperature": 0}]
    theirs, unfiltered, greedy = (
        llm.chat([user("the fox")], replace(PARAMS, **each))[0].text + "\n" for each in changes
    )
    assert len({theirs, unfiltered, greedy}) == 3
    assert (answer("chat"), answer("chat", "--top-k", 0)) == (theirs, unfiltered)
    assert answer("chat", "--temperature", 0) == answer("generate", "the fox") == greedy
