"""Measurements, as a table and as JSON."""

import functools
import platform
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from importlib import metadata
from typing import Any

import torch
from rich import box
from rich.table import Table

from samebits.numerics import fingerprint

ABSENT, FAILED = "absent", "failed"


@dataclass(frozen=True)
class Measurement:
    """Microseconds for one case. A peer's entry is its time, or why it has none."""

    suite: str
    case: str
    time: float
    bytes: int | None = None  # that the case must read
    peers: dict[str, float | str] = field(default_factory=dict)
    memory: dict[str, int] = field(default_factory=dict)  # bytes on the card, by what holds them

    def floor(self, bandwidth: float | None) -> float | None:
        return self.bytes / bandwidth if self.bytes and bandwidth else None

    @property
    def ratio(self) -> float | None:
        """Our speed over the best peer's. One that runs our kernels is no peer."""
        times = [t for name, t in self.peers.items() if not isinstance(t, str) and "samebits" not in name]
        return min(times) / self.time if times else None


def peers_at(peers: dict[str, list[float] | str], index: int) -> dict[str, float | str]:
    """One case's entries, from each peer's times for all cases or the reason that it has none."""
    return {name: got if isinstance(got, str) else got[index] for name, got in peers.items()}


@functools.cache
def version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ABSENT


def _processor() -> str:
    return f"the CPU ({platform.machine()}, threads: {torch.get_num_threads()})"


def as_json(measurements: list[Measurement], bandwidth: float | None) -> dict[str, Any]:
    """The `bandwidth` is the GPU's, or None if the run used none."""
    return {
        "card": torch.cuda.get_device_name() if bandwidth else None,
        "processor": _processor(),
        "fingerprint": fingerprint(torch.device("cuda" if bandwidth else "cpu")),
        "versions": {name: version_of(name) for name in ("torch", "triton", "flashinfer-python", "vllm")},
        "read_bytes_per_microsecond": bandwidth,
        "unit": "microseconds",
        "measurements": [{**asdict(m), "floor": m.floor(bandwidth), "ratio": m.ratio} for m in measurements],
    }


def show(measurements: Iterable[Measurement]) -> None:
    """Print each as it comes, beside its peers."""
    for m in measurements:
        times = (f"{name} {t:.0f}" for name, t in m.peers.items() if not isinstance(t, str))
        held = (f"{name} {size / 1e9:.2f} GB" for name, size in m.memory.items())
        print("; ".join([f"{m.case}: {m.time:.0f} us", *times, *held]), flush=True)


def as_table(suite: str, measurements: list[Measurement], bandwidth: float | None) -> Table:
    def shown(time: float | str | None) -> str:
        return time if isinstance(time, str) else "" if time is None else f"{time:.{2 if time < 100 else 0}f}"

    peers = list(dict.fromkeys(peer for m in measurements for peer in m.peers))
    place = _processor()
    if bandwidth:
        place = f"{torch.cuda.get_device_name()}, which reads {bandwidth / 1e6:.2f} TB/s"
    table = Table("case", title=f"{suite}: microseconds on {place}", box=box.MARKDOWN)
    for column in ("samebits", *peers, "floor", "of bandwidth", "vs best peer"):
        table.add_column(column, justify="right")
    for m in measurements:
        floor = m.floor(bandwidth)
        times = map(shown, (m.time, *(m.peers.get(peer) for peer in peers), floor))
        table.add_row(
            m.case, *times, f"{floor / m.time:.0%}" if floor else "", f"{m.ratio:.2f}x" if m.ratio else ""
        )
    held = (f"{name}: {size / 1e9:.2f} GB" for m in measurements for name, size in m.memory.items())
    table.caption = "; ".join(held) or None
    return table
