"""The JSON line that `generate` writes for each sample."""

import json
from collections.abc import Mapping
from typing import Any

from samebits import LLM, Completion, SamplingParams
from samebits.cli.inputs.entry import Entry
from samebits.cli.inputs.fields import SETTINGS

# Lines that do not state a version are of version 1.
FORMAT_VERSION = 2
# Lines of every version start with this, by which a torn one is recognised.
LINE_START = b'{"index": '


def changed_settings(params: SamplingParams) -> dict[str, Any]:
    """Only settings that differ from the defaults are listed, so that adding a setting changes no line."""
    changed = {name: value for name, value in vars(params).items() if value != SETTINGS[name]}
    return {name: dict(value) if isinstance(value, Mapping) else value for name, value in changed.items()}


def result_line(index: int, entry: Entry, done: Completion, llm: LLM) -> bytes:
    fields = vars(done).copy()
    # How much was cached depends on timing, and a result must not.
    del fields["cached_tokens"]
    record = {
        "index": index,
        "sample": fields.pop("index"),
        **entry.carried,
        **fields,
        "settings": changed_settings(entry.params),
        "fingerprint": llm.fingerprint,
        "revision": llm.revision,
        "format_version": FORMAT_VERSION,
    }
    return f"{json.dumps(record)}\n".encode()
