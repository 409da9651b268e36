"""`delta_rule`."""

import functools
from typing import Any, NamedTuple

import torch

from samebits.cpu import delta as cpu
from samebits.delta_args import DeltaArgs, Heads
from samebits.operands import FLOATS, HALVES, DeltaRule, DeltaState, delta_heads
from samebits.ops import launch
from samebits.ops.bridge import Bridge, Results, describe_example, example
from samebits.ops.checks import (
    Meta,
    describe,
    need_bound,
    need_choice,
    need_pair,
    need_record,
    need_tensor,
    plan_output,
    restore,
)
from samebits.ops.delta import rule as schedules
from samebits.ops.delta.launches import plan_launches
from samebits.ops.dispatch import Op
from samebits.ops.gradients.delta import record_delta
from samebits.ops.launch import PDL_MODES, PLANS_KEPT, Launch, allocate
from samebits.settings import as_python

_SLOT_FIELDS = {
    "sources": "sources",
    "targets": "targets",
    "snapshot_counts": "snapshots[0]",
    "snapshot_slots": "snapshots[1]",
}


class Options(NamedTuple):
    key_heads: int
    eps: float
    max_q_len: int | None
    out_dtype: torch.dtype | None
    pdl: str


def delta_rule(
    qkv: torch.Tensor,
    gate: torch.Tensor | None,
    b: torch.Tensor,
    a: torch.Tensor,
    rule: DeltaRule,
    state: DeltaState | None = None,
    *,
    q_starts: torch.Tensor | None = None,
    max_q_len: int | None = None,
    sources: torch.Tensor | None = None,
    targets: torch.Tensor | None = None,
    snapshots: tuple[torch.Tensor, torch.Tensor] | None = None,
    out_dtype: torch.dtype | None = None,
    pdl: str = "safe",
) -> Any:
    """The gated delta rule between its short convolution and its gated norm, as a tensor [T, Hv Dv].

    `qkv` [T, 2 Hk Dk + Hv Dv] has the queries, keys and values. `gate` is [T, Hv Dv]; b and a are [T, Hv].
    With no `gate`, only the state is advanced, and the result is None. `q_starts` [S + 1] rises from 0 to T,
    and by default each token is a sequence. `max_q_len` is a hint: up to 16 tokens take one launch.

    Sequence i starts from slot `sources[i]` of `state`, by default slot i, and leaves its last state in slot
    `targets[i]`, by default its source. `snapshots` is (counts, slots): its state after `counts[i]` tokens
    goes to slot `slots[i]`. Slot -1 is an empty state that keeps nothing. No sequence may write a slot that
    another one uses. A token's bits depend only on its own sequence, however that is cut into calls.
    """
    need_record("rule", rule, DeltaRule)
    kept = (None, None) if state is None else need_pair("state", state, "matrices and history")
    saved = (None, None) if snapshots is None else need_pair("snapshots", snapshots, "counts and slots")
    weights = (rule.conv, rule.a_log, rule.dt_bias, rule.norm.weight)
    args = (qkv, gate, b, a, *weights, *kept, q_starts, sources, targets, *saved)
    out = _DELTA_RULE.call(args, (rule.key_heads, rule.norm.eps, max_q_len, out_dtype, pdl))
    return None if gate is None else out


def run(args: tuple[Any, ...], options: tuple[Any, ...]) -> torch.Tensor | None:
    """Takes the caller's fields of a `DeltaArgs`, and those of an `Options`."""
    plan = _plan(describe(args), options)
    if plan.launches is None:
        real = cpu.delta_rule(DeltaArgs(*args), plan.heads, options[1])
        return None if plan.out is None else real.to(plan.out.dtype)
    made = tuple([meta and allocate(meta) for meta in (plan.records, plan.reads, plan.out)])
    for each in plan.launches:
        each(args + made)
    return made[-1]


def _results(args: tuple[Any, ...], options: tuple[Any, ...]) -> Results:
    out = _plan(describe_example(args), example(options)).out
    return [out and (DeltaArgs(*args).gate.shape, out)]


_DELTA_RULE = Op(
    "delta_rule",
    run,
    Bridge("delta_rule", run, _results),
    Options._fields,
    differentiate=record_delta,
    state=[DeltaArgs._fields.index(field) for field in DeltaState._fields],
)


class _Plan(NamedTuple):
    heads: Heads
    records: Meta
    reads: Meta | None
    out: Meta | None
    launches: list[Launch] | None = None


def _check_tokens(m: DeltaArgs, heads: Heads) -> None:
    need_tensor("qkv", m.qkv, HALVES, ["T", heads.channels])
    tokens, device = m.qkv.shape[0], m.qkv.device
    if m.gate is not None:
        need_tensor("gate", m.gate, FLOATS, [tokens, heads.value_heads * heads.value_dim], device)
    for name in ("b", "a"):
        need_tensor(name, getattr(m, name), FLOATS, [tokens, heads.value_heads], device)
    for name in ("conv", "a_log", "dt_bias", "norm"):
        shape = [heads.value_heads] if name == "dt_bias" else None
        need_tensor(f"rule.{name}", getattr(m, name), FLOATS, shape, device)


def _count_sequences(m: DeltaArgs) -> int:
    if m.q_starts is None:
        return m.qkv.shape[0]
    need_tensor("q_starts", m.q_starts, [torch.int32], ["S + 1"], m.qkv.device)
    sequences = m.q_starts.shape[0] - 1
    if sequences < min(m.qkv.shape[0], 1):
        raise ValueError(f"q_starts has shape {list(m.q_starts.shape)}; it must rise from 0 to the tokens")
    return sequences


def _check_state(m: DeltaArgs, heads: Heads, sequences: int) -> None:
    given = [name for field, name in _SLOT_FIELDS.items() if getattr(m, field) is not None]
    if m.matrices is None:
        if given or m.gate is None:
            raise ValueError(f"{given[0] + ' is given' if given else 'gate is None'}, which needs a state")
        return
    device = m.qkv.device
    need_tensor("state.matrices", m.matrices, [torch.float32], ["slots", *heads.matrices_shape], device)
    slots = m.matrices.shape[0]
    need_tensor("state.history", m.history, [m.qkv.dtype], [slots, *heads.history_shape], device)
    for name, meta in zip(DeltaState._fields, (m.matrices, m.history), strict=True):
        dense = Meta.fresh(meta.shape, meta.dtype, device).strides
        steps = zip(meta.shape[1:], meta.strides[1:], dense[1:], strict=True)
        if any(n > 1 and got != want for n, got, want in steps) or (slots > 1 and meta.strides[0] < dense[0]):
            raise ValueError(
                f"state.{name} has strides {meta.strides}; each slot must be contiguous and apart"
            )
    if slots < (1 if m.sources else max(sequences, 1)):
        raise ValueError(f"state has {slots} slots for {sequences} sequences; give it more, or give sources")
    for field, name in _SLOT_FIELDS.items():
        if name in given or (field == "snapshot_slots" and m.snapshot_counts is not None):
            need_tensor(name, getattr(m, field), [torch.int32], [sequences], device)


@functools.lru_cache(PLANS_KEPT)
def _plan(key: tuple[Any, ...], options: tuple[Any, ...]) -> _Plan:
    m, o = DeltaArgs(*restore(key)), Options(*as_python(options))
    need_choice("pdl", o.pdl, PDL_MODES)
    need_bound("max_q_len", o.max_q_len)
    heads = delta_heads(m.conv.shape, m.a_log.shape[0], m.norm.shape[0], o.key_heads)
    _check_tokens(m, heads)
    sequences = _count_sequences(m)
    _check_state(m, heads, sequences)
    tokens, device = m.qkv.shape[0], m.qkv.device
    out = m.gate and plan_output(None, o.out_dtype, m.qkv.dtype, FLOATS, m.gate.shape, device)
    records = Meta.fresh([tokens, heads.value_heads, heads.record], torch.float32, device)
    plan = _Plan(heads, records, out and out._replace(dtype=torch.float32), out)
    if (target := launch.target_of(device)) is None:
        return plan
    if not sequences:
        return plan._replace(launches=[])
    schedule = schedules.choose(heads, 1 if m.q_starts is None else o.max_q_len)
    m = m._replace(records=records, reads=plan.reads, out=out)
    return plan._replace(launches=plan_launches(m, heads, sequences, o.eps, o.pdl, schedule, target))
