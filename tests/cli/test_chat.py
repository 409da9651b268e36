"""`samebits chat`."""

import io
import sys

import pytest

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
