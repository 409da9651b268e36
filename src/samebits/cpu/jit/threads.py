"""Compiling a kernel, and running it on torch's threads.

numba's own pool is never started. Starting it sets OpenMP's thread count and multiprocessing's start method,
and one of its layers aborts the process when two threads call at once.
"""

import ctypes
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import intrinsic

from samebits.cpu.openmp import parallel

# Fewer multiplications than this are done before another thread has woken.
WORTH_SHARING = 1 << 15

_SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))

helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def count_threads(multiplications: int) -> int:
    return torch.get_num_threads() if parallel and multiplications >= WORTH_SHARING else 1


def kernel(integers: str, floats: str = "") -> Callable[[Callable[[Any], None]], Callable[..., None]]:
    """Compile a function of one record with these fields. Call it with a number of threads, then the fields.

    Every thread runs the function on the same record, whose fields start as 0 unless given.
    """
    fields: list[Any] = [(name, ctypes.c_int64) for name in integers.split()]
    fields += [(name, ctypes.c_float) for name in floats.split()]
    record = type("Job", (ctypes.Structure,), {"_fields_": fields})
    signature = numba.void(numba.from_dtype(np.dtype(record)))

    def build(function: Callable[[Any], None]) -> Callable[..., None]:
        # numba names its cache after this, and would not notice a change in a helper from another file.
        function.__qualname__ += f"_{_SOURCES:08x}"
        try:
            compiled = numba.cfunc(signature, cache=True, error_model="numpy")(function)
        except (RuntimeError, OSError):
            # Neither the package's directory nor the user's cache can be written.
            compiled = numba.cfunc(signature, error_model="numpy")(function)
        alone = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiled.address)

        def run(threads: int, **values: float) -> None:
            job = ctypes.byref(record(**values))
            if parallel and threads > 1:
                parallel(compiled.address, job, threads, 0)
            else:
                alone(job)

        return run

    return build


def counter(field: str) -> Any:
    """A function that gives each thread that calls it the next number from this field of a record."""

    @intrinsic
    def take(_: Any, job: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            one = context.get_constant(numba.int64, 1)
            at = builder.gep(args[0], [one.type(0), one.type(job.offset(field))])
            return builder.atomic_rmw("add", builder.bitcast(at, one.type.as_pointer()), one, "monotonic")

        return numba.int64(job), emit

    return take


next_task, next_thread = counter("tasks_begun"), counter("threads_begun")
