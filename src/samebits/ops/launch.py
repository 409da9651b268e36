"""The device a plan is for, and the launch of one planned kernel."""

import collections
import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton

from samebits.collector import collector_paused
from samebits.operands import FP8
from samebits.ops.checks import Meta

PDL_MODES = ("off", "safe", "early")
# Each op remembers this many plans. A plan holds shapes and compiled kernels, never a tensor.
PLANS_KEPT = 4096
# Unless it is offered this many registers, ptxas saves them by waiting for loads a few at a time.
LATENCY_REGISTERS = 168
COMPILE_THREADS = min(os.cpu_count() or 1, 16)

# `torch.cuda.current_device` without its wrappers. A build of torch for the CPU has none.
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
# Inductor's way to torch's allocator, which skips the dispatcher. It is private, so a torch may not have it.
try:
    from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]
except ImportError:
    _empty_strided_cuda = None
_RUNTIME = triton.knobs.runtime
# Triton's launchers are extension modules of one name, and two threads that load them can get each other's.
_LOADING = threading.Lock()


class Target(NamedTuple):
    arch: int
    sms: int
    shared_bytes: int

    def overlaps(self, pdl: str) -> bool:
        return pdl != "off" and self.arch >= 90


def pick_device(device: torch.device | str | None) -> torch.device:
    """The device asked for, or else the GPU if there is one."""
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise ValueError(f'device is {device!r}; it must be "cpu", "cuda" or "cuda:N"') from None
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {chosen}, but torch sees {torch.cuda.device_count()} GPUs")
    return chosen


@functools.cache
def target_of(device: torch.device) -> Target | None:
    """What the kernels need to know of a GPU, or None for the CPU."""
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip:
        raise ValueError(f"device is {device}; samebits runs on the CPU and on NVIDIA GPUs")
    card: Any = torch.cuda.get_device_properties(device)
    if card.major < 8:
        raise ValueError(f"{card.name} is sm_{card.major}{card.minor}; the kernels need sm_80 or later")
    return Target(
        card.major * 10 + card.minor, card.multi_processor_count, card.shared_memory_per_block_optin
    )


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def allocate(meta: Meta) -> torch.Tensor:
    """Allocate the tensor that `Meta.fresh` described."""
    shape, strides, dtype, device, _ = meta
    if _empty_strided_cuda and device.index is not None and device.index == current_device():
        return _empty_strided_cuda((*shape,), strides, dtype)
    return torch.empty(shape, dtype=dtype, device=device)


@functools.cache
def _closed(fields: tuple[str, ...]) -> Any:
    """A named tuple that ends in None. Without one, Triton 3.6 loses the constants in nested tuples."""
    return collections.namedtuple("Strides", (*fields, "end"), defaults=[None])


def _bare(value: Any) -> Any:
    """Convert named tuples to bare ones, which Triton's launcher reads several times as fast."""
    return tuple(map(_bare, value)) if isinstance(value, tuple) else value


_requested: ContextVar[list[Any] | None] = ContextVar("requested", default=None)


def _compiled_since(kernel: Any, moment: float) -> bool:
    """Whether Triton wrote the kernel's files after `moment`. An older kernel's launcher is on disk too."""
    try:
        return any(os.path.getmtime(path) >= moment for path in kernel.metadata_group.values())
    except FileNotFoundError:
        # The cache was emptied while the kernel was in memory.
        return True


def _cache_launcher(kernel: Any) -> None:
    """Put the kernel's launcher in Triton's cache on disk, which takes a C compiler and so is worth a thread.

    The launcher made here is dropped, since it may be another thread's: see `_LOADING`.
    """
    triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)


@contextlib.contextmanager
def compile_ahead(device: torch.device, threads: int = COMPILE_THREADS) -> Iterator[None]:
    """Inside, an op that has not run before only asks for its kernels, and its outputs are undefined.

    They are compiled side by side, and are loaded on `device` by the end of the block.
    """

    started = time.time()
    requested: list[Any] = []
    token = _requested.set(requested)
    # Before Python 3.11.8, `ast.parse` fails if a collection lets another thread parse in the middle of it.
    with collector_paused(), ThreadPoolExecutor(threads) as pool:
        try:
            with triton.AsyncCompileMode(pool):
                yield
        finally:
            _requested.reset(token)
        kernels = {k.result() if isinstance(k, triton.FutureKernel) else k for k in requested}
        with _LOADING:
            list(pool.map(_cache_launcher, [k for k in kernels if _compiled_since(k, started)]))
            for kernel in kernels:
                with torch.cuda.device(device):
                    kernel[1, 1, 1]


class Launch:
    """A kernel with everything but its tensors. The first call compiles; later ones skip Triton's JIT.

    Kernels take (pointers, strides, scalars..., config). `constants` is all of that after the pointers,
    and whatever follows comes with each call. `pointers` may be a bare tuple, in the order of the strides.
    The plan that owns a launch is keyed by dtypes, strides and alignment, so one binary serves it.
    """

    def __init__(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        constants: tuple[Any, ...],
        device: torch.device,
        target: Target,
        *,
        warps: int = 4,
        stages: int = 1,
        registers: int | None = None,
        overlaps: bool = True,
    ) -> None:
        self.kernel = kernel
        self.grid = (*grid, 1, 1)[:3]
        self.constants = (_closed(constants[0]._fields)(*constants[0]), *constants[1:])
        # Left to itself the compiler contracts a * b + c in some tilings and not in others.
        self.options = {
            "num_warps": warps,
            "num_stages": stages,
            "maxnreg": registers,
            "enable_fp_fusion": False,
            "launch_pdl": constants[-1].pdl and overlaps,
        }
        self._device = device.index
        self._has_fp8 = target.arch >= 89
        self._name = constants[0]._make
        self._compiled: Any = None
        self._direct: tuple[Any, ...] | None = None

    def __call__(self, pointers: tuple[Any, ...], *last: Any) -> None:
        # A profiler's hooks need the metadata that Triton's own path makes. Each is a chain, or a function.
        enter, leave = _RUNTIME.launch_enter_hook, _RUNTIME.launch_exit_hook
        hooked = getattr(enter, "calls", enter) or getattr(leave, "calls", leave)
        if self._direct is not None and not hooked and self._device == current_device():
            run, stream_of, (x, y, z), function, metadata, constants = self._direct
            head = (x, y, z, stream_of(self._device), function, metadata, None, None, None, pointers)
            run(*head + constants + last)
        elif self._has_fp8:
            self.start(self._name(pointers), *last)
        else:
            as_bytes = (p.view(torch.uint8) if getattr(p, "dtype", None) == FP8 else p for p in pointers)
            self.start(self._name(as_bytes), *last)

    def start(self, pointers: Any, *last: Any) -> None:
        """Launch by Triton's own path, and keep what it takes to call the kernel's launcher directly."""
        args = (pointers, *self.constants, *last)
        with torch.cuda.device(self._device):
            if self._compiled is not None:
                self._compiled[self.grid](*args)
            elif (requested := _requested.get()) is not None:
                requested.append(self.kernel.warmup(*args, grid=self.grid, **self.options))
            else:
                with _LOADING:
                    self._compiled = kernel = self.kernel[self.grid](*args, **self.options)
                stream_of = triton.runtime.driver.active.get_current_stream
                loaded = (kernel.function, kernel.packed_metadata)
                self._direct = (kernel.run, stream_of, self.grid, *loaded, _bare(self.constants))
