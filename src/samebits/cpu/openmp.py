"""The OpenMP runtime that torch loaded. A second pool of threads would compete with its own."""

import ctypes
import os
from typing import Any

import torch

_RUNTIME, _PROCESS = ctypes.CDLL(torch._C.__file__), os.getpid()
_PAUSE_SOFT = 1

# parallel(function, argument, threads, flags), which GNU's, LLVM's and Intel's all have. None without OpenMP.
parallel: Any = getattr(_RUNTIME, "GOMP_parallel", None)
if parallel is not None:
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None


def release_workers() -> None:
    """End this thread's idle workers. Its next parallel op starts new ones.

    Every thread has workers of its own, and while they outnumber the cores GNU's runtime puts them all to
    sleep after each op. Waking them takes longer than most ops of a decode step.
    """
    # A forked child would wait forever for its parent's workers. One that imports this late has one thread,
    # or torch's own ops would wait too.
    may_be_forked = os.getpid() != _PROCESS or torch.get_num_threads() == 1
    if not may_be_forked and (pause := getattr(_RUNTIME, "omp_pause_resource_all", None)):
        pause(_PAUSE_SOFT)
