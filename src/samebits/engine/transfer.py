"""Copies between the host and the device that wait for neither."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    host = torch.as_tensor(values, dtype=dtype)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def take(matrix: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
    return matrix.index_select(0, upload(rows, matrix.device))


def download(values: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Start copying to the host. Calling the result waits for the copy."""
    host = values.to("cpu", non_blocking=True, copy=True)
    if not values.is_cuda:
        return lambda: host
    done = torch.cuda.current_stream(values.device).record_event()

    def wait() -> torch.Tensor:
        done.synchronize()
        return host

    return wait
