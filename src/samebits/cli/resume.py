"""`--resume`: finds the samples that an output file has, and checks that they belong to this run."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from samebits import LLM
from samebits.cli.inputs.entry import Entry, located
from samebits.cli.results import FORMAT_VERSION, LINE_START, line_settings
from samebits.engine.request import NOT_FINITE
from samebits.text.history import REASONING_KEYS

REQUIRED = {
    "index": int,
    "sample": int,
    "seed": int,
    "finish_reason": str,
    "token_ids": list,
    "logprobs": list,
    "prompt_token_ids": list,
}
# Chat templates write a day as 2025-01-31, 31 Jan 2025 or January 31, 2025.
DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d? [A-Z][a-z]{2,8},? \d{4}|[A-Z][a-z]{2,8} \d\d?, \d{4}")
# So many tokens of one line are scored again, to tell whether the model is the same.
RESCORED_TOKENS = 16


@dataclass
class Finished:
    """What an output file holds already. Prompts are known by their index in the input."""

    samples: set[tuple[int, int]] = field(default_factory=set)
    seeds: dict[int, int] = field(default_factory=dict)
    failed: dict[int, str] = field(default_factory=dict)  # each with its cause
    fingerprints: set[str | None] = field(default_factory=set)  # Lines of version 1 have None.
    size: int = 0  # These bytes are whole lines, and any that follow are a torn one.
    needs_newline: bool = False


def read_finished(lines: Iterable[bytes], name: str, entries: Sequence[Entry], llm: LLM) -> Finished:
    """An error names the first line that this input, these options and this model did not give."""
    finished, rescored = Finished(), False
    for number, line in enumerate(lines, 1):
        if _is_torn(line):
            break
        finished.size, finished.needs_newline = finished.size + len(line), not line.endswith(b"\n")
        if not line.strip():
            continue
        with located(f"cannot resume {name}, line {number}"):
            result = _parse(line)
            index, sample = result["index"], result["sample"]
            if not 0 <= index < len(entries):
                raise ValueError(
                    f"it is of another input: it has index {index}, and this one ends before that"
                )
            if (index, sample) in finished.samples:
                raise ValueError(f"it repeats sample {sample} of index {index}; remove one of the two lines")
            _check_revision(result, llm)
            _check_request(result, entries[index])
            _check_prompt(result, entries[index], llm)
            if finished.seeds.setdefault(index, result["seed"]) != result["seed"]:
                raise ValueError(f"it is of another run: an earlier sample of index {index} has another seed")
            if result["finish_reason"] == "error":
                finished.failed[index] = result.get("grammar_error") or NOT_FINITE
            elif not rescored and result["token_ids"] and result.get("fingerprint") == llm.fingerprint:
                _check_bits(result, entries[index], llm)
                rescored = True
            finished.samples.add((index, sample))
            finished.fingerprints.add(result.get("fingerprint"))
    return finished


def _is_torn(line: bytes) -> bool:
    """Only the start of a result counts as torn, so that the end of some other file is never cut off."""
    # After a power cut, a file system may leave NULs in place of the last bytes.
    if line.endswith(b"\n") or not LINE_START.startswith(line.rstrip(b"\0")[: len(LINE_START)]):
        return False
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return True
    return False


def _parse(line: bytes) -> dict[str, Any]:
    try:
        result = json.loads(line)
    except ValueError:
        result = None
    if isinstance(result, dict) and result.get("format_version", 1) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"its format_version is {result['format_version']!r}, which needs a later samebits")
    if not isinstance(result, dict) or any(
        type(result.get(key)) is not kind for key, kind in REQUIRED.items()
    ):
        raise ValueError("it is not a result of samebits generate")
    return result


def _is_version_1(result: dict[str, Any]) -> bool:
    return result.get("format_version", 1) == 1


def _check_revision(result: dict[str, Any], llm: LLM) -> None:
    if (revision := result.get("revision")) and llm.revision and revision != llm.revision:
        raise ValueError(
            f"it is from revision {revision} of the checkpoint, and this run has {llm.revision}; "
            f"check --model, or pass --revision {revision}"
        )


def _check_request(result: dict[str, Any], entry: Entry) -> None:
    params = entry.params
    for name in ("id",) if _is_version_1(result) else ("id", "custom_id", "extra"):
        if result.get(name) != entry.carried.get(name):
            raise ValueError(f"it is of another input: its {name} is not that of {entry.place}")
    if not _is_version_1(result):
        # The round trip turns tuples into lists, as in the file.
        then, now = dict(result.get("settings", {})), json.loads(json.dumps(line_settings(entry)))
        for name in sorted(then.keys() | now.keys()):
            if then.get(name) != now.get(name):
                was, wanted = (settings.get(name, "the default") for settings in (then, now))
                raise ValueError(f"its {name} is {was}, and that of {entry.place} is {wanted}")
    # Version 1 does not list its settings, but its lines show these three.
    if not 0 <= result["sample"] < params.n:
        raise ValueError(f"it is sample {result['sample']}, and {entry.place} has n of {params.n}")
    if params.seed not in (None, result["seed"]):
        raise ValueError(f"its seed is {result['seed']}, and that of {entry.place} is {params.seed}")
    if len(result["token_ids"]) > params.max_tokens:
        raise ValueError(f"it is longer than the max_tokens of {entry.place}, which is {params.max_tokens}")


def _check_prompt(result: dict[str, Any], entry: Entry, llm: LLM) -> None:
    then, prompt = result["prompt_token_ids"], entry.engine_prompt(llm)
    raw_text = isinstance(prompt, str)
    now = llm.tokenizer.encode(prompt, verbose=False) if raw_text else list(prompt)
    if then == now:
        return
    if not isinstance(entry.prompt, list) and _same_but_for_date_and_bos(then, now, entry, llm.tokenizer):
        # Version 1 told templates the day on which it ran. In a raw text only BOS and EOS can differ.
        if _is_version_1(result) or raw_text:
            return
        raise ValueError(f"its prompt has another date than {entry.place}; pass the first run's --date")
    if _is_version_1(result) and _same_but_for_history(then, entry, llm.tokenizer):
        return
    raise ValueError(f"it is of another input, model or --raw: its prompt is not that of {entry.place}")


def _are_tokens(ids: list[Any], tokenizer: Any) -> bool:
    return all(type(token) is int and 0 <= token < len(tokenizer) for token in ids)


def _same_but_for_history(then: list[int], entry: Entry, tokenizer: Any) -> bool:
    """Version 1 did not fit earlier calls and reasoning to the template, so only the rest is compared."""
    messages = entry.messages or ()
    fitted = any(each.get(key) for each in messages for key in ("tool_calls", *REASONING_KEYS))
    if not (fitted and _are_tokens(then, tokenizer)):
        return False
    text = _text_between_ends(then, tokenizer)
    asked = (each.get("content") for each in messages if each["role"] in ("system", "user"))
    return all(isinstance(content, str) and content.strip() in text for content in asked)


def _same_but_for_date_and_bos(then: list[int], now: list[int], entry: Entry, tokenizer: Any) -> bool:
    if not _are_tokens(then, tokenizer):
        return False
    old, new = (_text_between_ends(ids, tokenizer) for ids in (then, now))
    # Only the template's dates may differ, not those that the user wrote.
    texts = [entry.prompt] if entry.messages is None else [each.get("content") for each in entry.messages]
    written = Counter(day for text in texts if isinstance(text, str) for day in DATE.findall(text))
    return DATE.split(old) == DATE.split(new) and written <= Counter(DATE.findall(old))


def _text_between_ends(ids: list[int], tokenizer: Any) -> str:
    """The text without the BOS and EOS tokens that a tokenizer may have put round it."""
    start, end = 0, len(ids)
    while start < end and ids[start] == tokenizer.bos_token_id:
        start += 1
    while start < end and ids[end - 1] == tokenizer.eos_token_id:
        end -= 1
    return tokenizer.decode(ids[start:end], clean_up_tokenization_spaces=False)


def _check_bits(result: dict[str, Any], entry: Entry, llm: LLM) -> None:
    """Under one fingerprint, the same model gives a line's tokens the same log-probabilities again."""
    prompt = result["prompt_token_ids"]
    tokens = result["token_ids"][: min(RESCORED_TOKENS, llm.context - len(prompt))]
    temperature = entry.params.temperature if entry.params.tempered else None
    # A model that overflows on these tokens is not the one that wrote them either.
    with contextlib.suppress(FloatingPointError):
        (scores,) = llm.score([prompt + tokens], temperature=temperature)
        if scores[len(prompt) - 1 :] == result["logprobs"][: len(tokens)]:
            return
    raise ValueError(
        "this model gives its tokens other log-probabilities; "
        "use the first run's --model, --dtype, --kv-dtype and --quantize"
    )
