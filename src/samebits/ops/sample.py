"""`sample` and `logprobs`."""

import functools
from typing import Any, NamedTuple

import torch

from samebits.cpu import sample as cpu_sample
from samebits.kernels.sample.kernel import (
    BLOCK,
    PLANES,
    SURVEY_BLOCKS,
    SampleArgs,
    SampleConfig,
    pick_kernel,
    survey_kernel,
)
from samebits.operands import FLOATS
from samebits.ops import launch
from samebits.ops.attention.cache import INDEX
from samebits.ops.bridge import Bridge, Results, describe_example
from samebits.ops.checks import Meta, describe, need_choice, need_pair, need_tensor, restore, strides_of
from samebits.ops.dispatch import Op
from samebits.ops.gradients.logprobs import record_logprobs
from samebits.ops.launch import PDL_MODES, PLANS_KEPT, Launch, Target, allocate, cdiv
from samebits.settings import SETTINGS, check_setting

MAX_VOCABULARY = 1 << 20
# `logprobs` takes a temperature, and none of the settings that follow it.
_NO_OTHER_SETTINGS = (None,) * (len(SETTINGS) - 1)
_DTYPES = {float: (torch.float32,), int: (torch.int64, torch.int32), bool: (torch.bool, *INDEX)}


def sample(
    logits: torch.Tensor,
    *,
    temperature: float | torch.Tensor = 0.0,
    top_k: int | torch.Tensor | None = None,
    top_p: float | torch.Tensor | None = None,
    min_p: float | torch.Tensor | None = None,
    seed: int | torch.Tensor | None = None,
    sample_index: int | torch.Tensor | None = None,
    position: int | torch.Tensor | None = None,
    tempered: bool | torch.Tensor = False,
    out: tuple[torch.Tensor, torch.Tensor] | None = None,
    pdl: str = "safe",
) -> tuple[torch.Tensor, torch.Tensor]:
    """Pick a token from each row of logits [R, V]. Returns int32 tokens and their float32 log-probabilities.

    Each setting is one number or a tensor [R]. Temperature 0 is greedy, with ties going to the lower id.
    Otherwise `top_k`, then `top_p` of what is left, then `min_p` filter the tempered distribution, each
    keeping ties, and the draw is a function of (`seed`, `sample_index`, `position`, token id).
    Log-probabilities are those of the raw logits, or with `tempered` of logits / temperature.
    """
    if seed is None and (isinstance(temperature, torch.Tensor) or temperature != 0):
        raise ValueError("seed is None; sampling at a temperature needs one, and a position that advances")
    greedy = not isinstance(temperature, torch.Tensor) and temperature == 0
    settings = (None if greedy else temperature, top_k, top_p, min_p, seed, sample_index, position)
    tokens, scores = (None, None) if out is None else need_pair("out", out, "(tokens, log-probabilities)")
    args = (logits, *settings, None if tempered is False else tempered, None, tokens, scores)
    return _SAMPLE.call(args, pdl)


def logprobs(
    logits: torch.Tensor,
    tokens: torch.Tensor,
    *,
    temperature: float | torch.Tensor | None = None,
    pdl: str = "safe",
) -> torch.Tensor:
    """The float32 log-probability of tokens [R] under logits [R, V], with the bits that `sample` gives."""
    if not isinstance(tokens, torch.Tensor):
        raise TypeError(f"tokens is a {type(tokens).__name__}; it must be a tensor")
    args = (logits, temperature, *_NO_OTHER_SETTINGS, tokens, None, None)
    _, scores = _LOGPROBS.call(args, pdl)
    return scores


def _as_tensor(name: str, value: Any, logits: Any) -> Any:
    if not isinstance(logits, torch.Tensor):
        return value
    value = check_setting(name, value)
    return torch.full(logits.shape[:1], value, dtype=_DTYPES[SETTINGS[name].kind][0], device=logits.device)


def sample_with_scratch(args: SampleArgs, pdl: str) -> torch.Tensor | None:
    """Sample into `args`' own outputs. On a GPU, returns the planes that the kernels have filled."""
    return _run_with_scratch(args[:-1], pdl)[2]


def sample_config(vocabulary: int, target: Target, pdl: str) -> SampleConfig:
    return SampleConfig(vocabulary, cdiv(vocabulary, BLOCK.value), target.overlaps(pdl))


def _run(args: tuple[Any, ...], pdl: str) -> tuple[torch.Tensor, torch.Tensor]:
    return _run_with_scratch(args, pdl)[:2]


def _run_with_scratch(args: tuple[Any, ...], pdl: str) -> tuple[torch.Tensor, torch.Tensor, Any]:
    """Return tokens, log-probabilities and scratch. `args` are a `SampleArgs` without that, as a bare tuple.

    A setting may still be a number here.
    """
    logits, *given_settings, given, tokens, scores = args
    settings = [
        value if value is None or isinstance(value, torch.Tensor) else _as_tensor(name, value, logits)
        for name, value in zip(SETTINGS, given_settings, strict=True)
    ]
    plan = _plan(describe((logits, *settings, given, tokens, scores)), pdl)
    tokens = allocate(plan.tokens) if tokens is None else tokens
    scores = allocate(plan.scores) if scores is None else scores
    blocks = None if plan.blocks is None else allocate(plan.blocks)
    if blocks is not None:
        pointers = (logits, *settings, given, tokens, scores, blocks)
        for step in plan.launches:
            step(pointers)
    elif len(logits):
        named = dict(zip(SETTINGS, settings, strict=True))
        for name, values in named.items():
            for value in [] if values is None else values.tolist():
                check_setting(name, value)
        temperature, tempered = named["temperature"], named["tempered"]
        if given is None:
            given = tokens.copy_(cpu_sample.pick(logits, **named))
            temperature = None if temperature is None or tempered is None else temperature * tempered
        scores.copy_(cpu_sample.logprobs(logits, given, temperature))
    return tokens, scores, blocks


def _results(args: tuple[Any, ...], pdl: str) -> Results:
    """A number is checked when the op runs, so that the graph serves any seed or position."""
    logits, *settings, given, tokens, scores = args
    settings = [value if isinstance(value, torch.Tensor) else None for value in settings]
    plan = _plan(describe_example((logits, *settings, given, tokens, scores)), pdl)
    return (logits.shape[:1], plan.tokens), (logits.shape[:1], plan.scores)


_BRIDGE = Bridge("sample", _run, _results, 2)
_SAMPLE = Op("sample", _run, _BRIDGE, "pdl", outs=[-2, -1])
_LOGPROBS = Op("logprobs", _run, _BRIDGE, "pdl", differentiate=record_logprobs)


class _Plan(NamedTuple):
    tokens: Meta
    scores: Meta
    blocks: Meta | None = None
    launches: tuple[Launch, ...] = ()


@functools.lru_cache(PLANS_KEPT)
def _plan(key: tuple[Any, ...], pdl: str) -> _Plan:
    m = SampleArgs._make([*restore(key), None])
    need_choice("pdl", pdl, PDL_MODES)
    need_tensor("logits", m.logits, FLOATS, ["R", "V"])
    (rows, vocabulary), device = m.logits.shape, m.logits.device
    if not 0 < vocabulary <= MAX_VOCABULARY:
        raise ValueError(f"logits has {vocabulary} columns; it must have from 1 to {MAX_VOCABULARY}")
    by_row = [
        *((name, getattr(m, name), _DTYPES[setting.kind]) for name, setting in SETTINGS.items()),
        ("tokens", m.given, INDEX),
        ("out[0]", m.tokens, INDEX),
        ("out[1]", m.logprobs, _DTYPES[float]),
    ]
    for name, meta, dtypes in by_row:
        if meta is not None:
            need_tensor(name, meta, dtypes, [rows], device)
    tokens = m.tokens or Meta.fresh([rows], torch.int32, device)
    scores = m.logprobs or Meta.fresh([rows], torch.float32, device)
    target = launch.target_of(device)
    if target is None or not rows:
        return _Plan(tokens, scores)

    config = sample_config(vocabulary, target, pdl)
    blocks = config.blocks
    constants = (strides_of(m._replace(tokens=tokens, logprobs=scores)), config)
    launches = (
        Launch(survey_kernel, (rows * cdiv(blocks, SURVEY_BLOCKS.value),), constants, device, target),
        Launch(pick_kernel, (rows,), constants, device, target, warps=8),
    )
    return _Plan(tokens, scores, Meta.fresh((rows, PLANES, blocks), torch.float32, device), launches)
