"""Compiling and loading kernels."""

import contextlib
import threading
from unittest import mock

import torch
import triton

from samebits.ops import launch


def test_kernels_that_compile_side_by_side_are_loaded_by_one_thread():
    """Two threads that load at once can get each other's launcher."""
    loaders = []
    kernels = [mock.MagicMock() for _ in range(8)]
    for kernel in kernels:
        kernel.__getitem__.side_effect = lambda grid: loaders.append(threading.current_thread())
    with (
        mock.patch.object(triton.runtime.driver, "_active", mock.Mock()),
        mock.patch.object(torch.cuda, "device", contextlib.nullcontext),
        launch.compile_ahead(torch.device("cuda"), threads=4),
    ):
        launch._requested.get().extend(kernels)
    assert loaders == [threading.current_thread()] * 8
