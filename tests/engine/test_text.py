"""Text from tokens that are bytes, or pieces of them."""

from hypothesis import example, given, settings
from hypothesis import strategies as st

from samebits.engine.text import Text

LETTERS = "ab é猫🦊"


def decode(tokens):
    """Like SentencePiece, it drops a leading space. 256 is a special token."""
    return bytes(token for token in tokens if token < 256).decode(errors="replace").removeprefix(" ")


@settings(max_examples=300)
@given(st.text(LETTERS, max_size=20), st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=3))
@example("aab", ["ab"])
@example(" a 猫", [])
def test_the_pieces_add_up_to_the_text_before_the_first_stop(whole, stops):
    text, pieces = Text(decode, [*b"x"], stops, streamed=True), []
    for token in (token for letter in whole for token in (256, *letter.encode())):
        text.add(token)
        if text.stopped:
            break
        pieces.append(text.take())
    text.close()
    seen = next((whole[:end] for end in range(len(whole)) if any(s in whole[:end] for s in stops)), whole)
    want = seen[: min((seen.index(s) for s in stops if s in seen), default=None)]
    assert "".join(pieces) + text.take() == text.whole == want
    assert text.stopped == (want != whole)
    assert Text(decode, [*b"x"]).of([*whole.encode()]) == whole


def test_only_what_may_become_a_stop_or_a_character_is_held_back():
    text, pieces = Text(decode, [*b"x"], ["END"]), []
    for token in "aENxé".encode() + b"\xc3":
        text.add(token)
        pieces.append(text.take())
    text.close()
    assert [*pieces, text.take()] == ["a", "", "", "ENx", "", "é", "", "\ufffd"]
