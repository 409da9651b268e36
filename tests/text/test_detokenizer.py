"""Text from tokens, on a byte-level and on a SentencePiece tokenizer."""

import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from samebits import SamplingParams
from samebits.text import ChatPrompt, Detokenizer, Vocabulary, detokenizer_for
from samebits.text.answer_format import AnswerFormat
from tests.support.tokenizers import (
    CHANNEL_MARKERS,
    KINDS,
    SPECIAL,
    byte_ids,
    byte_level,
    plain_ids,
    sentencepiece,
)

LETTERS = "ab the\né猫🦊\r\ufffd"
PREFILLED = AnswerFormat(new_turn=False)
SEEDED = settings(max_examples=120, derandomize=True, deadline=None)


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request):
    return request.param()


def pieces_of(tokenizer, prompt, tokens, stops=(), **options):
    """The streamed pieces, which are checked against the text of a detokenizer that is read at the end."""
    vocabulary, pieces = Vocabulary(tokenizer), []
    params = SamplingParams(stop=stops, **options)
    streamed, whole = (detokenizer_for(vocabulary, prompt, params) for _ in range(2))
    for token in tokens:
        streamed.add(token)
        pieces.append(streamed.take())
    whole.extend(tokens)
    streamed.close()
    whole.close()
    pieces.append(streamed.take())
    assert "".join(pieces) == streamed.whole == whole.whole
    return pieces, whole.stopped


def text_of(*arguments, **options):
    pieces, stopped = pieces_of(*arguments, **options)
    return "".join(pieces), stopped


@SEEDED
@given(text=st.text(LETTERS, max_size=24), cut=st.integers(0, 40))
def test_a_prompt_and_its_continuation_add_up_wherever_they_are_cut(tokenizer, text, cut):
    ids = tokenizer.encode(f"x{text}")
    echo = Detokenizer(Vocabulary(tokenizer))
    echo.extend(ids[:cut])
    assert echo.whole + text_of(tokenizer, ids[:cut], ids[cut:])[0] == f"x{text}"


@SEEDED
@given(data=st.lists(st.sampled_from(b"a \x80\xa0\xbf\xc3\xe7\xed\xf0\x9f\xff"), max_size=12).map(bytes))
def test_any_bytes_decode_as_utf_8_does(tokenizer, data):
    got, _ = text_of(tokenizer, plain_ids(tokenizer, "x"), byte_ids(tokenizer, data))
    assert got == data.decode(errors="replace")


@SEEDED
@given(tokens=st.lists(st.integers(0, 330), max_size=16), skip=st.booleans())
def test_any_tokens_decode_as_the_tokenizer_decodes_them(tokenizer, tokens, skip):
    got, _ = text_of(tokenizer, [], tokens, skip_special_tokens=skip)
    want = tokenizer.decode(tokens, skip_special_tokens=skip)
    # With byte fallback, the library spoils a whole run of bytes for one that is wrong.
    assert got == want or ("\ufffd" in got and tokenizer.convert_ids_to_tokens(0) == "<0x00>")


@SEEDED
@given(
    text=st.text(LETTERS, max_size=20), stops=st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=3)
)
@example(text="aab", stops=["ab"])
@example(text="abab a", stops=["ab ", "b a"])
def test_the_text_ends_before_the_first_stop(tokenizer, text, stops):
    tokens = [t for byte in byte_ids(tokenizer, text.encode()) for t in (tokenizer.bos_token_id, byte)]
    seen = next((text[:end] for end in range(len(text)) if any(s in text[:end] for s in stops)), text)
    want = seen[: min((seen.index(s) for s in stops if s in seen), default=None)]
    assert text_of(tokenizer, plain_ids(tokenizer, "x"), tokens, stops) == (want, want != text)


@SEEDED
@given(text=st.text(LETTERS, max_size=12))
def test_a_token_starts_at_the_character_that_holds_its_first_byte(tokenizer, text):
    detokenizer = Detokenizer(Vocabulary(tokenizer), plain_ids(tokenizer, "x"))
    offsets = detokenizer.extend(byte_ids(tokenizer, b"\xc3" + text.encode()))
    assert offsets == [0, *(at for at, letter in enumerate(text, 1) for _ in letter.encode())]


def test_only_what_may_become_a_stop_or_a_character_is_held_back(tokenizer):
    pieces, _ = pieces_of(tokenizer, [], byte_ids(tokenizer, "aENxé".encode() + b"\xc3"), ["END"])
    assert pieces == ["a", "", "", "ENx", "", "é", "", "\ufffd"]


def test_a_newline_and_an_emoji_after_a_prompt_that_ends_in_bytes(tokenizer):
    prompt, tokens = tokenizer.encode("the 𠮷龘鱻"), byte_ids(tokenizer, "\n🦊".encode())
    assert text_of(tokenizer, prompt, tokens) == ("\n🦊", False)
    assert text_of(tokenizer, prompt, tokens, ["\n"]) == ("", True)
    assert text_of(tokenizer, prompt, tokens[:-1]) == ("\n\ufffd", False)


@pytest.mark.parametrize(
    ("stop", "skip", "want"),
    [
        ("<|im_end|>", True, "a\nb"),
        ("<|im_end|>", False, "a\n<|im_start|>b"),
        ("\n<|im_start|>b", True, "a"),
        ("\nb", True, "a"),
        ("<|im_start|>x", True, "a\nbd"),
        ("im_", True, "a\nbd"),
        ("im_", False, "a\n<|"),
    ],
)
def test_stop_strings_with_special_tokens(tokenizer, stop, skip, want):
    tokens = plain_ids(tokenizer, "a\n<|im_start|>b<|im_end|>d")
    assert text_of(tokenizer, [], tokens, [stop], skip_special_tokens=skip) == (want, want != "a\nbd")


@pytest.mark.parametrize(("kind", "answer"), [(sentencepiece, "the end"), (byte_level, " the end")])
def test_only_a_new_turn_loses_sentencepieces_space(kind, answer):
    tokenizer = kind()
    prompt, tokens = tokenizer.encode("hi[INST]"), [tokenizer.bos_token_id, *plain_ids(tokenizer, " the end")]
    assert text_of(tokenizer, ChatPrompt(prompt), tokens)[0] == answer
    assert text_of(tokenizer, ChatPrompt(prompt, PREFILLED), tokens)[0] == " the end"
    assert text_of(tokenizer, prompt + prompt[-1:] * 20, tokens)[0] == " the end"


def test_channels_never_run_together():
    tokenizer = byte_level(special=SPECIAL + CHANNEL_MARKERS)
    prompt = tokenizer.encode("<|start|>user<|message|>Well?<|end|><|start|>assistant")
    reasoning = "<|channel|>analysis<|message|>Hmm<|end|><|start|>assistant"
    remark = "<|channel|>commentary <|constrain|>json<|message|>First<|end|><|start|>assistant"
    final = "<|channel|>final<|message|>Yes"

    def answer(prompt, output, *stops, **options):
        return text_of(tokenizer, prompt, plain_ids(tokenizer, output), stops, **options)[0]

    assert answer(ChatPrompt(prompt), reasoning + final + "<|return|>", "Hmm") == "Yes"
    assert answer(ChatPrompt(prompt), reasoning + remark + final) == "First\n\nYes"
    assert answer(ChatPrompt(prompt + plain_ids(tokenizer, final), PREFILLED), ", it is") == ", it is"
    assert answer(ChatPrompt(prompt), reasoning + final, skip_special_tokens=False) == reasoning + final
    assert answer(prompt, reasoning + final) == reasoning + final


@pytest.mark.parametrize("data", [b"\xff", b"\xe7", b"a"])
def test_work_grows_linearly(data):
    """The work is the lines that run, and the characters and tokens in their variables."""
    tokenizer = sentencepiece()
    vocabulary, (token,) = Vocabulary(tokenizer), byte_ids(tokenizer, data)

    def work(count):
        total = 0

        def trace(frame, event, argument):
            nonlocal total
            values = [*frame.f_locals.values(), *vars(text).values()]
            total += 1 + sum(len(value) for value in values if isinstance(value, str | bytes | list))
            return trace

        text, before = Detokenizer(vocabulary, [], ["aab", "\ufffd</s>"]), sys.gettrace()
        sys.settrace(trace)
        try:
            for _ in range(count):
                text.add(token)
                text.take()
        finally:
            sys.settrace(before)
        text.close()
        assert text.whole == data.decode(errors="replace") * count
        return total

    assert work(500) < 11 * work(50)


@pytest.mark.parametrize(("min_tokens", "text"), [(1, ""), (2, "ab "), (4, "ab "), (5, "ab ab c")])
def test_a_stop_string_counts_if_it_ends_after_min_tokens(min_tokens, text):
    tokenizer = byte_level()
    tokens = byte_ids(tokenizer, b"ab ab c")
    assert "".join(pieces_of(tokenizer, [], tokens, ["ab"], min_tokens=min_tokens)[0]) == text
