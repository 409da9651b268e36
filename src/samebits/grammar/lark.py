"""Writing a grammar in llguidance's dialect of Lark. A caller's text goes in only as JSON or as a regex."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from samebits.text.markers import Markers
from samebits.text.vocabulary import any_of

ANY_TEXT = "/(?s:.*)/"
# JSON is on one line: with free space, a model that wants to write something else fills its answer with that.
# llguidance takes \u only for control characters, so a model that began \u00e9 would be led to a wrong one.
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "json_allowed_escapes": 'nrbtf"\\',
}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


class Lark:
    """Collects rules. Each method returns an expression to use in others."""

    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self._marker = re.compile(f"({any_of(markers.ids)})")
        # Without forcing, a mask has every token that fits, and the model picks how the text is cut.
        self._lines = ['%llguidance {"no_forcing": true}']

    def source(self, start: str) -> str:
        return "\n".join([*self._lines, f"start: {start}"])

    def rule(self, body: str, options: str = "") -> str:
        name = f"rule{len(self._lines)}"
        self._lines.append(f"{name}{options}: {body}")
        return name

    def terminal(self, body: str) -> str:
        name = f"TERMINAL{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name

    def literal(self, text: str, **names: str) -> str:
        """Text in which a marker is its token. Each of `names` is replaced by its value, as plain text."""
        pieces = []
        for place, part in enumerate(self._marker.split(text)):
            if place % 2:
                pieces.append(f"<[{self.markers.ids[part]}]>")
            elif part:
                for name, value in names.items():
                    part = part.replace(name, value)
                pieces.append(quoted(part))
        return " ".join(pieces)

    def text_through(self, tag: str) -> str:
        """Any text, and then the first `tag`."""
        if tag in self.markers.ids:
            return f"{ANY_TEXT} {self.literal(tag)}"
        return self.rule(f"{ANY_TEXT} {quoted(tag)}", "[lazy]")

    def json(self, schema: Mapping[str, Any], lenient: bool = False) -> str:
        """If it is `lenient`, keywords that llguidance does not know are passed over."""
        options = _JSON_OPTIONS | {"lenient": lenient}
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def regex(self, pattern: str) -> str:
        from llguidance import regex_to_lark

        return self.terminal(f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""')
