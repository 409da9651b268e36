"""One op beside its peers. Every timed call is first checked against a float32 result."""

from collections.abc import Callable, Mapping
from typing import Protocol

import torch

from samebits.bench.report import ABSENT, Measurement
from samebits.bench.timing import graph_time

Call = Callable[[int], torch.Tensor]
TOLERANCE = 0.01


class Case(Protocol):
    """Operands in several `copies`, each of which has `bytes` to read. A graph holds `calls` calls."""

    bytes: int
    copies: int
    calls: int
    out: torch.Tensor

    def call(self, index: int) -> torch.Tensor: ...
    def expected(self) -> torch.Tensor: ...


def time_checked(
    name: str, case: Case, call: Call, want: torch.Tensor, tolerance: float = TOLERANCE
) -> float:
    case.out.fill_(torch.nan)
    error = (call(0).float().view_as(want) - want).norm() / want.norm()
    if not error < tolerance:
        raise RuntimeError(f"{name} is wrong: its relative error is {error:.3g}")
    return graph_time(call, case.copies, case.calls)


def measure(
    suite: str,
    label: str,
    case: Case,
    peers: Mapping[str, Call | None],
    bound_by_reads: bool,
    peer_tolerance: float = TOLERANCE,
) -> Measurement:
    want = case.expected()
    ours = time_checked(f"samebits on {label}", case, case.call, want)
    times = {
        name: ABSENT if call is None else time_checked(f"{name} on {label}", case, call, want, peer_tolerance)
        for name, call in peers.items()
    }
    return Measurement(suite, label, ours, case.bytes if bound_by_reads else None, times)
