"""The small records that ops take beside plain tensors. Each checks itself when it is made."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from samebits.delta_args import Heads
from samebits.settings import as_python, check_size

FP8 = torch.float8_e4m3fn
HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
BYTES = (FP8, torch.int8)
ROPE_STYLES = ("neox", "gptj")
DELTA_HEAD_SIZES, DELTA_TAPS = (16, 32, 64, 128), range(2, 9)

Scale = float | torch.Tensor


def need_field(name: str, value: object, dtypes: tuple[torch.dtype, ...], *ranks: int) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a tensor")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; it must be {' or '.join(map(str, dtypes))}")
    if ranks and value.dim() not in ranks:
        needed = " or ".join(map(str, ranks))
        raise ValueError(f"{name} has shape {list(value.shape)}; it must have {needed} dimensions")


def store_as_python(record: object, *fields: str) -> None:
    for field in fields:
        object.__setattr__(record, field, as_python(getattr(record, field)))


@dataclass(frozen=True, eq=False)
class Norm:
    """RMSNorm: `x / sqrt(mean(x^2) + eps) * weight`, rounded once."""

    weight: torch.Tensor
    eps: float

    def __post_init__(self) -> None:
        need_field("Norm.weight", self.weight, FLOATS, 1)
        if not 0 <= self.eps < math.inf:
            raise ValueError(f"Norm.eps is {self.eps}; it must be finite and at least 0")
        object.__setattr__(self, "eps", float(self.eps))


@dataclass(frozen=True, eq=False)
class Temperature:
    """Llama4's attention temperature.

    Output columns below `columns` are multiplied by
    `1 + attn_scale * ln(1 + floor((position + 1) / floor_scale))`.
    """

    positions: torch.Tensor
    columns: int
    floor_scale: int = 8192
    attn_scale: float = 0.1

    def __post_init__(self) -> None:
        need_field("Temperature.positions", self.positions, (torch.int32, torch.int64))
        store_as_python(self, "columns", "attn_scale")
        if self.floor_scale < 1 or self.floor_scale % 1:
            raise ValueError(f"Temperature.floor_scale is {self.floor_scale}; it must be a positive integer")
        object.__setattr__(self, "floor_scale", int(self.floor_scale))


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotary embedding of R columns of each head from `start` on, after an optional RMSNorm of the head.

    `table` is float32 [positions, R]: R / 2 cosines, then their sines. "neox" pairs columns
    (i, i + R / 2) and "gptj" pairs (2i, 2i + 1).
    """

    table: torch.Tensor
    style: str = "neox"
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    start: int = 0

    def __post_init__(self) -> None:
        need_field("Rope.table", self.table, (torch.float32,), 2)
        if self.table.shape[1] % 2 or not self.table.numel():
            raise ValueError(
                f"Rope.table has shape {list(self.table.shape)}; it must be [positions, R] with R even"
            )
        if self.style not in ROPE_STYLES:
            raise ValueError(f"Rope.style is {self.style!r}; it must be one of {ROPE_STYLES}")
        store_as_python(self, "start")
        if not isinstance(self.start, int) or self.start < 0:
            raise ValueError(f"Rope.start is {self.start!r}; it must be an integer of at least 0")

    @staticmethod
    def make_table(inv_freq: torch.Tensor, positions: int, factor: float = 1.0) -> torch.Tensor:
        """The table for frequencies [R / 2], times `factor`.

        Angles round to float32, as in transformers. Cosines are taken in float64, so that the host's
        maths library does not show in the result.
        """
        steps = torch.arange(positions, dtype=torch.float32, device=inv_freq.device)
        angles = (steps[:, None] * inv_freq.float()).double()
        return (torch.cat([angles.cos(), angles.sin()], 1) * factor).float()


class DeltaState(NamedTuple):
    """Slots that each hold what the gated delta rule keeps of one sequence. `DeltaRule.new_state` makes them.

    `matrices` is float32 [slots, Hv, Dv, Dk]. `history` is [slots, Hv, taps - 1, 2 Dk + Dv], and has each
    value head's last queries, keys and values from before the convolution.
    """

    matrices: torch.Tensor
    history: torch.Tensor


@dataclass(frozen=True, eq=False)
class DeltaRule:
    """The weights of `delta_rule`, for Hv value heads of Dv columns and `key_heads` of Dk.

    `conv` is [2 key_heads Dk + Hv Dv, taps], with the latest token's tap last. `a_log` and `dt_bias` are
    [Hv], and `norm` has Dv weights.
    """

    conv: torch.Tensor
    a_log: torch.Tensor
    dt_bias: torch.Tensor
    norm: Norm
    key_heads: int

    def __post_init__(self) -> None:
        for field, rank in (("conv", 2), ("a_log", 1), ("dt_bias", 1)):
            need_field(f"DeltaRule.{field}", getattr(self, field), FLOATS, rank)
        if not isinstance(self.norm, Norm):
            raise TypeError(f"DeltaRule.norm is a {type(self.norm).__name__}; it must be a samebits.Norm")
        object.__setattr__(self, "key_heads", check_size("DeltaRule.key_heads", self.key_heads))

    def new_state(self, slots: int, dtype: torch.dtype = torch.bfloat16) -> DeltaState:
        """That many empty states, on the weights' device, for inputs of `dtype`."""
        heads = delta_heads(self.conv.shape, len(self.a_log), len(self.norm.weight), self.key_heads)
        slots = check_size("slots", slots)
        return DeltaState(
            self.conv.new_zeros(slots, *heads.matrices_shape, dtype=torch.float32),
            self.conv.new_zeros(slots, *heads.history_shape, dtype=dtype),
        )


def delta_heads(conv: torch.Size, value_heads: int, value_dim: int, key_heads: int) -> Heads:
    """The sizes that a `DeltaRule`'s shapes imply, if the kernels take them."""
    channels, taps = conv
    heads = Heads(
        key_heads, value_heads, (channels - value_heads * value_dim) // (2 * key_heads), value_dim, taps
    )
    if not value_heads or value_heads % key_heads:
        raise ValueError(f"DeltaRule.key_heads is {key_heads}; it must divide the {value_heads} value heads")
    if value_dim not in DELTA_HEAD_SIZES:
        raise ValueError(f"DeltaRule.norm has {value_dim} weights; it must have one of {DELTA_HEAD_SIZES}")
    if heads.channels != channels or heads.key_dim not in DELTA_HEAD_SIZES or taps not in DELTA_TAPS:
        raise ValueError(
            f"DeltaRule.conv has shape {list(conv)}; it must be [{2 * key_heads} Dk + "
            f"{value_heads * value_dim}, taps], with Dk one of {DELTA_HEAD_SIZES} and taps from "
            f"{DELTA_TAPS[0]} to {DELTA_TAPS[-1]}"
        )
    return heads
