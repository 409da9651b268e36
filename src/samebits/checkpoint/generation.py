"""The sampling settings that a checkpoint's authors recommend."""

import contextlib
from typing import Any

from samebits.checkpoint.files import GENERATION_CONFIG, Files
from samebits.sampling_params import FIELDS


def read_sampling_defaults(files: Files) -> dict[str, Any]:
    """The fields of `SamplingParams` that generation_config.json sets to a value in range."""
    content, defaults = files.json(GENERATION_CONFIG), {}
    for name, field in FIELDS.items():
        if field.recommended:
            # It may be absent, or have a value such as -1, which other engines take for "off".
            with contextlib.suppress(ValueError):
                defaults[name] = field.check(name, content.get(name))
    return defaults | {"temperature": 0.0} if content.get("do_sample") is False else defaults
