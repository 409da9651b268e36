"""Compile the kernels that ops plan for a GPU that is not there."""

import contextlib
import re
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from samebits.ops.launch import Launch, Target
from tests.support.backends import routed_to

SHARED_BYTES = {80: 166912, 89: 101376, 90: 232448, 100: 232448, 120: 101376}


@contextlib.contextmanager
def _planning_for(arch, heard, device, sms=132):
    """Inside, ops on CPU tensors do not run. `heard` gets each launch, and what Triton compiled for it.

    Triton keeps the kernels of each `device` number apart.
    """
    driver = SimpleNamespace(
        get_current_device=lambda: device,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )

    def start(launch, pointers, *last):
        kernel = launch.kernel.run(
            pointers, *launch.constants, *last, grid=launch.grid, warmup=True, **launch.options
        )
        heard(launch, kernel)

    with (
        routed_to(Target(arch, sms, SHARED_BYTES[arch])),
        mock.patch.object(Launch, "start", start),
        mock.patch.object(triton.runtime.driver, "_active", driver),
    ):
        yield


@contextlib.contextmanager
def compiling_for(arch, sms=132):
    """Inside, ops on CPU tensors compile and do not run. Yields the list that collects the kernels."""
    compiled = []

    def check(launch, kernel):
        assert kernel.metadata.shared <= SHARED_BYTES[arch], launch.constants
        compiled.append(kernel)

    with _planning_for(arch, check, arch, sms):
        yield compiled


@contextlib.contextmanager
def listing_variants(arch):
    """Inside, ops neither compile nor run. Yields the set that collects what they would have compiled."""
    variants = set()

    def skip(kernel, key, *about):
        variants.add((kernel.__name__, key))

    with (
        _planning_for(arch, lambda launch, kernel: None, -arch),
        mock.patch.object(triton.JITFunction, "_do_compile", skip),
    ):
        yield variants


def ahead_of_the_wait(ptx):
    """The instructions that can run before a kernel's PDL wait, wherever they stand in its text.

    Specialised warps start at barrier 1, which the block's first warps must reach only after their wait.
    """
    lines = [line.strip() for line in ptx[ptx.index(".entry") :].splitlines()]
    labels = {line.partition(":")[0]: at for at, line in enumerate(lines) if line.startswith("$L__BB")}
    seen, starts, gates = set(), [0], 0
    while starts:
        for at in range(starts.pop(), len(lines)):
            if at in seen:
                break
            seen.add(at)
            line = lines[at]
            gate = line.split() == ["barrier.sync", "1;"]
            gates += gate
            starts += [labels[name] for name in re.findall(r"\bbra\S*\s+(\$L__BB\w+);", line)]
            if gate or "griddepcontrol.wait" in line or line.startswith(("bra", "ret;")):
                break
    assert gates <= 1
    return "\n".join(lines[at] for at in sorted(seen))
