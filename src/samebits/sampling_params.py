"""`SamplingParams`, whose fields are the one list of the sampling settings.

Each field says how it is checked and where it is offered. The engine's rows, the commands' options and input
columns, the server's bodies and a checkpoint's defaults are all made from `FIELDS`.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, NamedTuple

from samebits.json_schema import check_json_schema, check_regex
from samebits.logit_bias import check_logit_bias
from samebits.settings import as_python, check_flag, check_number, check_setting, check_size

MAX_TOP_LOGPROBS = 20


class Field(NamedTuple):
    default: Any
    check: Callable[[str, Any], Any]  # It takes the name and a value, and returns the value to store.
    option: str | None = None  # This is the help of the commands' option, if there is one.
    served: bool = True  # The server's bodies have a field of the same name and meaning.
    recommended: bool = False  # A checkpoint's generation_config.json may give a default.
    in_row: bool = False  # The engine keeps it in the sequence's row on the device.
    annotation: Any = None


def _field(default: Any, check: Callable[[str, Any], Any], option: str | None = None, **uses: bool) -> Any:
    return field(default=default, metadata={"field": Field(default, check, option, **uses)})


def _check_seed(name: str, value: Any) -> int | None:
    return None if value is None else check_setting(name, value)


def _check_stop(name: str, value: Any) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, Collection) or not all(isinstance(s, str) and s for s in strings):
        raise ValueError(f"{name} is {value!r}; it must be a list of strings, none of them empty")
    return as_python(tuple(strings))


def _check_token_ids(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, Collection) or not all(isinstance(as_python(token), int) for token in value):
        raise ValueError(f"{name} is {value!r}; it must be a list of integers")
    return as_python(tuple(value))


_check_count = partial(check_size, least=0)
_check_penalty = partial(check_number, least=-2, most=2)
# For the arguments of `sample` that shape the distribution.
_distribution = partial(_field, check=check_setting, recommended=True, in_row=True)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to continue one prompt. The default is greedy; the filters are those of `samebits.sample`.

    `logit_bias`, `repetition_penalty`, `frequency_penalty`, `presence_penalty` and `min_tokens` change the
    logits in that order, ahead of the temperature. Then `json_schema` or `regex` masks the tokens that
    cannot continue the answer. They all decide the pick, and never a log-probability.
    """

    # It may be 0 with `prompt_logprobs`.
    max_tokens: int = _field(256, _check_count, "The most tokens to add. By default 256.", served=False)
    min_tokens: int = _field(0, _check_count, "No stop token or string ends an answer within this many.")
    temperature: float = _distribution(
        0.0, option="0 is greedy, which is the default unless chat's model has its own."
    )
    top_k: int = _distribution(0, option="Keep this many of the likeliest tokens; 0 keeps all.")
    top_p: float = _distribution(1.0, option="Keep the likeliest tokens up to this mass.")
    min_p: float = _distribution(0.0, option="Keep tokens at least this likely, beside the best.")
    presence_penalty: float = _field(
        0.0, _check_penalty, "Subtract this from the logit of each token in the answer so far.", in_row=True
    )
    frequency_penalty: float = _field(
        0.0, _check_penalty, "Subtract this for each time that the answer has had the token.", in_row=True
    )
    repetition_penalty: float = _field(
        1.0,
        partial(check_number, least=0.001, most=1000),
        "Above 1, tokens of the prompt and the answer so far become less likely.",
        recommended=True,
        in_row=True,
    )
    logit_bias: Mapping[int, float] | None = _field(
        None, check_logit_bias, 'Add to the logits of these token ids, as in {"13": -100}.'
    )
    json_schema: Mapping[str, Any] | None = _field(
        None, check_json_schema, 'The answer is JSON that fits this schema, as in {"type": "object"}.'
    )
    regex: str | None = _field(None, check_regex, "The whole answer matches this regular expression.")
    seed: int | None = _field(None, _check_seed, "Drawn, and shown, if not given.")
    # The number of samples of the prompt.
    n: int = _field(1, check_size)
    stop: Collection[str] = _field((), _check_stop, "End before this text. Repeatable.")
    stop_token_ids: Collection[int] = _field((), _check_token_ids)
    ignore_eos: bool = _field(False, check_flag)
    # Whether log-probabilities apply the temperature.
    tempered: bool = _field(False, check_setting, served=False, in_row=True)
    # How many of the likeliest tokens to report at each position.
    top_logprobs: int = _field(0, partial(_check_count, most=MAX_TOP_LOGPROBS), served=False)
    prompt_logprobs: bool = _field(False, check_flag, served=False)
    skip_special_tokens: bool = _field(
        True, check_flag, "Leave special tokens out of the text, which is the default."
    )

    def __post_init__(self) -> None:
        for name, each in FIELDS.items():
            if (value := getattr(self, name)) is not each.default:
                object.__setattr__(self, name, each.check(name, value))
        check_size("max_tokens", self.max_tokens, least=0 if self.prompt_logprobs else 1)
        if self.min_tokens > self.max_tokens:
            raise ValueError(
                f"min_tokens is {self.min_tokens}; it must be at most max_tokens, which is {self.max_tokens}"
            )
        if self.json_schema is not None and self.regex is not None:
            raise ValueError("regex and json_schema are both given; an answer can follow only one")

    @property
    def structured(self) -> bool:
        return self.json_schema is not None or self.regex is not None


FIELDS: dict[str, Field] = {
    each.name: each.metadata["field"]._replace(annotation=each.type) for each in fields(SamplingParams)
}
