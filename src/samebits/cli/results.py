"""The JSON line that `generate` writes for each sample."""

import json
from collections.abc import Mapping
from typing import Any

from samebits import LLM, Completion, SamplingParams
from samebits.cli.inputs.entry import Entry
from samebits.cli.inputs.fields import SETTINGS
from samebits.text.tools import strict_names

# Lines that do not state a version are of version 1.
FORMAT_VERSION = 2
# A line has these only if they are not empty.
OPTIONAL = ("reasoning", "reasoning_tokens", "tool_calls", "grammar_error")
# Lines of every version start with this, by which a torn one is recognised.
LINE_START = b'{"index": '


def changed_settings(params: SamplingParams) -> dict[str, Any]:
    """Only settings that differ from the defaults are listed, so that adding a setting changes no line."""
    changed = {name: value for name, value in vars(params).items() if value != SETTINGS[name]}
    return {name: dict(value) if isinstance(value, Mapping) else value for name, value in changed.items()}


def line_settings(entry: Entry) -> dict[str, Any]:
    """What decides an answer besides its prompt, which shows the tools but not which of them are strict."""
    settings = changed_settings(entry.params) | {k: v for k, v in entry.template.items() if k != "tools"}
    return settings | (
        {"strict_tools": strict} if (strict := strict_names(entry.template.get("tools", []))) else {}
    )


def result_line(index: int, entry: Entry, done: Completion, llm: LLM) -> bytes:
    fields = vars(done).copy()
    # How much was cached depends on timing, and a result must not.
    del fields["cached_tokens"]
    fields["tool_calls"] = list(map(vars, done.tool_calls))
    fields = {name: value for name, value in fields.items() if value or name not in OPTIONAL}
    record = {
        "index": index,
        "sample": fields.pop("index"),
        **entry.carried,
        **fields,
        "settings": line_settings(entry),
        "fingerprint": llm.fingerprint,
        "revision": llm.revision,
        "format_version": FORMAT_VERSION,
    }
    return f"{json.dumps(record)}\n".encode()
