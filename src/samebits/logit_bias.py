"""The `logit_bias` of `SamplingParams`, checked and frozen."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from samebits.settings import as_python, check_number

# This is OpenAI's range. Its ends are enough to ban a token or to force it.
MAX_BIAS = 100
# Any number of tokens may have a bias, but the engine keeps a table of the different values.
MAX_BIAS_VALUES = 1024
_TOKEN_ID = re.compile(r"[0-9]{1,10}")


class LogitBias(Mapping[int, float]):
    """A mapping from token ids to biases that cannot change, and so can be hashed."""

    def __init__(self, biases: Mapping[int, float]) -> None:
        self._biases = dict(sorted(biases.items()))

    def __getitem__(self, token: int) -> float:
        return self._biases[token]

    def __iter__(self) -> Iterator[int]:
        return iter(self._biases)

    def __len__(self) -> int:
        return len(self._biases)

    def __hash__(self) -> int:
        return hash(tuple(self._biases.items()))

    def __repr__(self) -> str:
        return repr(self._biases)


def check_logit_bias(name: str, value: Any) -> LogitBias | None:
    """A key may be a string of digits, as JSON has it. An empty mapping is returned as None."""
    if value is None or isinstance(value, LogitBias):
        return value
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} is {value!r}; it must map token ids to numbers")
    biases: dict[int, float] = {}
    for key, bias in value.items():
        token = int(key) if isinstance(key, str) and _TOKEN_ID.fullmatch(key) else as_python(key)
        if type(token) is not int or token < 0:
            raise ValueError(f"{name} has the key {key!r}; each must be a token id")
        if token in biases:
            raise ValueError(f"{name} has token {token} twice")
        biases[token] = float(check_number(f"{name} of token {token}", bias, -MAX_BIAS, MAX_BIAS))
    if (count := len(set(biases.values()))) > MAX_BIAS_VALUES:
        raise ValueError(f"{name} has {count} different values; it may have {MAX_BIAS_VALUES}")
    return LogitBias(biases) if biases else None
