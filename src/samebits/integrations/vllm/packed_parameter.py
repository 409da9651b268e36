"""What stands in a module for a parameter whose values are packed."""

from typing import Any, NoReturn, Self

import torch
import torch.nn.functional as F

from samebits.formats import PackedWeight
from samebits.formats.packing import repack
from samebits.integrations.vllm.refusals import OUR_FORMATS
from samebits.kernels.linear.fragments import RUN
from samebits.ops.launch import next_power_of_2

TURN_OFF = f"start vLLM without {OUR_FORMATS}"
# A table has room for at least one run in this many. Normal weights put about one in 70 there.
RUNS_PER_ENTRY = 16


def with_spare_table(packed: PackedWeight) -> PackedWeight:
    """vLLM captures its CUDA graphs once, so a table cannot move when new values need a longer one."""
    parts, runs = packed.parts(), packed.shape.numel() // RUN.value
    length = max(2 * len(parts.table), next_power_of_2(runs // RUNS_PER_ENTRY))
    table = F.pad(parts.table, (0, 0, 0, length - len(parts.table)))
    return PackedWeight(parts._replace(table=table))


class PackedParameter(torch.Tensor):
    """It has the matrix's shape and dtype, and no memory. `copy_` packs new values in place.

    That is how vLLM's `reload_weights` writes a parameter. Any other use raises, so none is silently lost.
    """

    packed: PackedWeight
    # With this attribute, torch takes a subclass of `Tensor` for a `Parameter`.
    _is_param = True
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, packed: PackedWeight) -> Self:
        self = cls._make_wrapper_subclass(cls, packed.shape, dtype=packed.dtype, device=packed.device)
        self.packed = packed
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, *unused: Any, **more: Any) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(f"{func} cannot take a weight that samebits has packed; {TURN_OFF}")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedParameter(shape={list(self.shape)})"

    @property
    def data(self) -> Self:
        return self

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        raise RuntimeError(f"the data of a weight that samebits has packed cannot be replaced; {TURN_OFF}")

    def copy_(self, other: Any, non_blocking: bool = False) -> Self:
        if other.shape != self.shape:
            raise ValueError(f"the new weight has shape {list(other.shape)}; it must be {list(self.shape)}")
        if not repack(self.packed, other.data.to(self.device, self.dtype), may_move=False):
            raise RuntimeError(
                f"the new values of a packed {list(self.shape)} weight have too many zeros or outliers for "
                f"its memory, so the update is incomplete and this engine must not be used; {TURN_OFF}"
            )
        return self
