"""The sampling settings that a checkpoint's authors recommend."""

from typing import Any

from samebits.checkpoint.files import GENERATION_CONFIG, Files
from samebits.settings import check_setting

_SETTINGS = ("temperature", "top_k", "top_p", "min_p")


def read_sampling_defaults(files: Files) -> dict[str, Any]:
    """The fields of `SamplingParams` that generation_config.json sets to a value in range."""
    content, defaults = files.json(GENERATION_CONFIG), {}
    for name in _SETTINGS:
        try:
            check_setting(name, content.get(name))
        except ValueError:  # It is absent, or has a value such as -1, which other engines take for "off".
            continue
        defaults[name] = content[name]
    return defaults | {"temperature": 0.0} if content.get("do_sample") is False else defaults
