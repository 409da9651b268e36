"""The day that chat templates are told, which is fixed so that a chat has the same bits on every day."""

import contextlib
import datetime
import functools
import re
from typing import Any

DEFAULT_DAY = datetime.date(2026, 1, 1)

# transformers gives templates a `strftime_now` that reads the clock, and passes them only plain data. So
# this macro, put before a template, takes that function's place and fills formats from `strftime_fields`.
STRFTIME_MACRO = """\
{% macro strftime_now(format) %}
{% for part in format.split('%%') %}
{% set filled = namespace(text=part) %}
{% for field, value in strftime_fields.items() %}
{% set filled.text = filled.text.replace(field, value) %}
{% endfor %}
{{ filled.text }}{{ '' if loop.last else '%' -}}
{% endfor %}
{% endmacro %}
"""
_FIELDS = [
    f"%{flag}{letter}" for flag in ("", "-", "_", "^") for letter in "aAbBcCdDeFgGhHIjklmMpPrRSTuUVwWxXyYzZ"
]


def check_date(date: object) -> None:
    if date is None or date == "today":
        return
    if isinstance(date, str) and re.fullmatch(r"\d{4}-\d\d-\d\d", date):
        with contextlib.suppress(ValueError):
            datetime.date.fromisoformat(date)
            return
    raise ValueError(f'date is {date!r}; it must be "today" or a day as "YYYY-MM-DD"')


def date_variables(date: str | None) -> dict[str, Any]:
    """The variables that tell a template the day."""
    if date is None:
        return {"strftime_fields": _strftime_fields(DEFAULT_DAY)}
    day = datetime.date.today() if date == "today" else datetime.date.fromisoformat(date)
    # Llama 3.1's template does not read the clock. It has a fixed day of its own, which this replaces.
    return {"strftime_fields": _strftime_fields(day), "date_string": day.strftime("%d %b %Y")}


@functools.lru_cache(maxsize=4)
def _strftime_fields(day: datetime.date) -> dict[str, str]:
    return {field: day.strftime(field) for field in _FIELDS}
