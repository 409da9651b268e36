"""The brackets that a chat template leaves open, for a value to follow.

Some templates make a tag of each key in a tool's schema, as in `'<' ~ key ~ '>'`, so a caller's key could
finish a control token. Each such bracket is swapped for a stand-in, as the caller's own are: see `escaping`.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import takewhile

from jinja2 import Environment

from samebits.text.escaping import new_stand_in

# The start of a tag, where its text ends or a format's field begins.
_OPEN_BRACKET = re.compile(r"[<\[](?=[/|\uff5c]*(?:\Z|[%{]))")
_JOINS = ("~", "+")
_COMPARISONS = ("==", "!=", "in")
# An operand such as `messages[0]['role']` has no more tokens than this.
_OPERAND_TOKENS = 8


def _tokens(template: str) -> Iterator[tuple[str, str]]:
    """Each token's kind and text. The space that Jinja strips is kept, since `{ {{-` needs it."""
    template, end = re.sub(r"\r\n?", "\n", template), 0
    for _, kind, text in Environment(keep_trailing_newline=True).lex(template):
        start = template.index(text, end)
        yield from (("whitespace", template[end:start]), (kind, text))
        end = start + len(text)


def _is_sought(before: str, after: str) -> bool:
    """Whether a string between these tokens is one that the template looks for, as in `split('[')`."""
    if after in (*_JOINS, "%", "|", "."):
        return False
    return before in ("(", *_COMPARISONS) or after in (")", *_COMPARISONS)


def _is_role(following: Sequence[str]) -> bool:
    """Whether the next operand is a message's role, of which some templates make a turn's control token."""
    operand = takewhile(lambda text: text not in _JOINS and not text.endswith("}"), following[1:])
    return any(text.strip("'\"") == "role" for text in operand)


class OpenBrackets:
    """`source` is the template with a stand-in for each open bracket that could begin one of `control`."""

    def __init__(self, template: str, control: Collection[str]) -> None:
        self._control, self._firsts = control, {text[0] for text in control}
        self.stand_ins: dict[str, str] = {}  # the bracket that each stands for
        tokens = list(_tokens(template))
        places = [place for place, (kind, _) in enumerate(tokens) if kind != "whitespace"]
        pieces = [text for _, text in tokens]
        words = [pieces[place].strip() for place in places]
        for index, place in enumerate(places):
            (kind, text), following = tokens[place], words[index + 1 : index + 2 + _OPERAND_TOKENS]
            if kind == "data" and not _is_role(following):
                pieces[place] = _OPEN_BRACKET.sub(self._stand_in, text)
            elif kind == "string" and not (_is_role(following) or _is_sought(words[index - 1], following[0])):
                pieces[place] = text[0] + _OPEN_BRACKET.sub(self._stand_in, text[1:-1]) + text[-1]
        self.source = "".join(pieces)

    def keep_own(self, samples: Iterable[str]) -> None:
        """Put back the brackets that begin a control token in harmless chats, as rendered from `source`."""
        rendered = "\n".join(samples)
        for stand_in, bracket in list(self.stand_ins.items()):
            if any(stand_in + text[1:] in rendered for text in self._control if text[0] == bracket):
                self.source = self.source.replace(stand_in, self.stand_ins.pop(stand_in))

    def restore(self, text: str) -> str:
        for stand_in, bracket in self.stand_ins.items():
            text = text.replace(stand_in, bracket)
        return text

    def _stand_in(self, match: re.Match[str]) -> str:
        if match[0] not in self._firsts:
            return match[0]
        self.stand_ins[stand_in := new_stand_in()] = match[0]
        return stand_in
