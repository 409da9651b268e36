"""Compile the kernels that ops plan for a GPU that is not there."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from samebits.ops.launch import Launch, Target
from tests.support.backends import routed_to

SHARED_BYTES = {80: 166912, 89: 101376, 90: 232448, 100: 232448, 120: 101376}


@contextlib.contextmanager
def _planning_for(arch, heard, device):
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
        routed_to(Target(arch, 132, SHARED_BYTES[arch])),
        mock.patch.object(Launch, "start", start),
        mock.patch.object(triton.runtime.driver, "_active", driver),
    ):
        yield


@contextlib.contextmanager
def compiling_for(arch):
    """Inside, ops on CPU tensors compile and do not run. Yields the list that collects the kernels."""
    compiled = []

    def check(launch, kernel):
        assert kernel.metadata.shared <= SHARED_BYTES[arch], launch.constants
        compiled.append(kernel)

    with _planning_for(arch, check, arch):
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
