"""Compiling and loading kernels."""

import ast
import contextlib
import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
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


def test_threads_can_parse_kernels_side_by_side():
    """Before Python 3.11.8, a finaliser that lets the other thread in makes `ast.parse` raise SystemError."""

    class Garbage:
        def __del__(self):
            time.sleep(0.002)

    def parse(depth):
        if depth:
            return parse(depth - 1)
        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
        return len(ast.parse("x = 1\n" * 2000).body)

    with launch.compile_ahead(torch.device("cuda")), ThreadPoolExecutor(2) as pool:
        assert list(pool.map(parse, range(8))) == [2000] * 8
    assert gc.isenabled()


def test_launchers_are_built_ahead_only_for_kernels_that_were_not_on_disk(tmp_path):
    cached, compiled, deleted = kernels = [
        mock.MagicMock(metadata_group={"kernel.json": tmp_path / name}) for name in "abc"
    ]
    for name, age in (("a", 60), ("b", -60)):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (time.time() - age,) * 2)
    with (
        mock.patch.object(triton.runtime.driver, "_active", mock.Mock()) as driver,
        mock.patch.object(torch.cuda, "device", contextlib.nullcontext),
        launch.compile_ahead(torch.device("cuda"), threads=1),
    ):
        launch._requested.get().extend(kernels)
    assert {call.args[0] for call in driver.launcher_cls.call_args_list} == {compiled.src, deleted.src}
    assert [kernel.__getitem__.call_count for kernel in (cached, compiled, deleted)] == [1, 1, 1]
