"""The device a plan is for, and the launch of one planned kernel."""

import collections
import functools
from typing import Any, NamedTuple

import torch

from samebits.operands import FP8

PDL_MODES = ("off", "safe", "early")
# Each op remembers this many plans. A plan holds shapes and compiled kernels, never a tensor.
PLANS_KEPT = 4096


class Target(NamedTuple):
    arch: int
    sms: int
    shared_bytes: int

    def overlaps(self, pdl: str) -> bool:
        return pdl != "off" and self.arch >= 90


@functools.cache
def target_of(device: torch.device) -> Target | None:
    """What the kernels need to know of a GPU, or None for the plain-torch back end."""
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip:
        raise ValueError(f"device is {device}; samebits runs on the CPU and on NVIDIA GPUs")
    card = torch.cuda.get_device_properties(device)
    if card.major < 8:
        raise ValueError(f"{card.name} is sm_{card.major}{card.minor}; the kernels need sm_80 or later")
    return Target(card.major * 10 + card.minor, card.multi_processor_count, card.shared_memory_per_block_optin)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


@functools.cache
def _closed(fields: tuple[str, ...]) -> Any:
    """A named tuple that ends in None. Without one, Triton 3.6 loses the constants in nested tuples."""
    return collections.namedtuple("Strides", (*fields, "end"), defaults=[None])


class Launch:
    """A kernel with everything but its tensors. The first call compiles; later ones skip Triton's JIT.

    Kernels take (pointers, strides, scalars..., config). `constants` is all of that after the pointers.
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
    ) -> None:
        self.kernel = kernel
        self.grid = (*grid, 1, 1)[:3]
        self.constants = (_closed(constants[0]._fields)(*constants[0]), *constants[1:])
        # Left to itself the compiler contracts a * b + c in some tilings and not in others.
        self.options = {
            "num_warps": warps,
            "num_stages": stages,
            "enable_fp_fusion": False,
            "launch_pdl": constants[-1].pdl,
        }
        self._device = device.index
        self._has_fp8 = target.arch >= 89
        self._compiled: Any = None

    def __call__(self, pointers: Any) -> None:
        if not self._has_fp8:
            pointers = pointers._make(
                p.view(torch.uint8) if getattr(p, "dtype", None) == FP8 else p for p in pointers
            )
        self.start(pointers)

    def start(self, pointers: Any) -> None:
        if self._device != torch.cuda.current_device():
            with torch.cuda.device(self._device):
                self.start(pointers)
        elif self._compiled is not None:
            self._compiled(pointers, *self.constants)
        else:
            self._compiled = self.kernel[self.grid](pointers, *self.constants, **self.options)[self.grid]
