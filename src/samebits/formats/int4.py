"""int4 weights, with a scale and a zero point for each group of 32, 64 or 128 columns.

A weight is `(code - zero) * scale`, rounded once to the scales' type, as the libraries that write such
checkpoints dequantise it. A run has a side word for each of its groups: the scale, and then the zero point.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from samebits.formats import tiled
from samebits.formats.base import Loader, Parts
from samebits.formats.tiled import RUN, Tiled, TiledLoader, TiledWeight
from samebits.kernels import pairs
from samebits.operands import HALVES, need_field
from samebits.ops.checks import Meta, need_choice

GROUP_SIZES = (32, 64, 128)
SYMMETRIC_ZERO = 8
# From here up a type's values are 1 apart, so a code can be put straight into the mantissa.
OFFSETS = {torch.bfloat16: 128, torch.float16: 1024}
# The shares of a group's range that `quantize` tries to span. A smaller one has finer steps, but clips.
SPANS = (1.0, 0.98, 0.96, 0.94, 0.92, 0.9)


def _need_codes(name: str, codes: torch.Tensor, most: int) -> None:
    if (found := int(codes.max())) > most:
        raise ValueError(f"{name} holds {found}; it must be from 0 to {most}")


def _nearest_codes(steps: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
    return steps.round().add_(zeros).nan_to_num_().clamp_(0, 15)


def _choose_levels(groups: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The scale and zero point of each group [R, G, size] that give the least sum of cubed errors.

    Squared errors would favour clipping the largest weights, which costs a model more than it gains.
    """
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    spans = torch.tensor(SPANS, dtype=torch.float32, device=groups.device)
    # A group that is not finite keeps such a scale, and so still makes its results so.
    scales = ((high - low) * (1 / 15) * spans).to(dtype).clamp(min=torch.finfo(dtype).tiny)
    zeros = (-low * spans / scales).round_().nan_to_num_().clamp_(0, 15)
    steps = groups[:, :, None] / scales.float()[..., None]
    errors = _nearest_codes(steps, zeros[..., None]).sub_(zeros[..., None]).sub_(steps).abs_()
    errors.mul_(errors * errors)
    # `sum` has an order that depends on the processor, so it could settle a near tie either way.
    while errors.shape[3] > 1:
        errors = torch.add(*errors.chunk(2, 3))
    step = scales.float() / scales[..., :1]
    best = (errors[..., 0] * step * step * step).argmin(2, keepdim=True)
    return scales.gather(2, best), zeros.gather(2, best)


class Int4Weight(TiledWeight):
    """An int4 matrix [N, K] whose values are `(codes - zeros) * scales`, rounded to the scales' type.

    `codes` is uint8 [N, K], from 0 to 15. `scales` is [N, ceil(K / group_size)], in the type of the inputs.
    `zeros` is uint8 in that shape, from 0 to 16, and without it every zero point is 8.
    For `experts`, all have a leading dimension E.
    """

    def __init__(
        self,
        codes: torch.Tensor,
        scales: torch.Tensor,
        zeros: torch.Tensor | None = None,
        group_size: int = 128,
    ) -> None:
        need_field("Int4Weight.codes", codes, (torch.uint8,), 2, 3)
        need_field("Int4Weight.scales", scales, HALVES)
        need_choice("Int4Weight.group_size", group_size, GROUP_SIZES)
        zeros = torch.full_like(scales, SYMMETRIC_ZERO, dtype=torch.uint8) if zeros is None else zeros
        need_field("Int4Weight.zeros", zeros, (torch.uint8,))
        if not codes.numel():
            raise ValueError(f"Int4Weight.codes has shape {list(codes.shape)}; no size may be 0")
        grid = [*codes.shape[:-1], -(-codes.shape[-1] // group_size)]
        for name, tensor in (("scales", scales), ("zeros", zeros)):
            if list(tensor.shape) != grid or tensor.device != codes.device:
                raise ValueError(
                    f"Int4Weight.{name} has shape {list(tensor.shape)} on {tensor.device}; with "
                    f"group_size={group_size} it must be {grid} on {codes.device}"
                )
        _need_codes("Int4Weight.codes", codes, 15)
        _need_codes("Int4Weight.zeros", zeros, 16)

        stored_as = Int4(codes.shape[-2], codes.shape[-1], int(group_size), scales.dtype)
        rows = tiled.chunks(codes, stored_as.runs * RUN.value)
        data = [tiled.by_unit(tiled.pack_nibbles(chunk)) for chunk in rows]
        negated = -(zeros.to(scales.dtype) + OFFSETS[scales.dtype])
        words = torch.stack([scales.detach(), negated], -1).view(torch.int32)[..., 0]
        groups = RUN.value // stored_as.group_size
        side = tiled.by_unit(tiled.padded(words, stored_as.runs * groups).reshape(-1, stored_as.runs, groups))
        stacks = tiled.stacked_like(data, codes), tiled.stacked_like([side], codes)
        super().__init__(Parts(stored_as.key, stacks[0], None, stacks[1]))

    @classmethod
    def quantize(cls, weight: torch.Tensor, group_size: int = 128) -> "Int4Weight":
        """A 16-bit matrix, or a stack of them, rounded to 16 levels that span nearly all of each group."""
        need_field("weight", weight, HALVES, 2, 3)
        need_choice("group_size", group_size, GROUP_SIZES)
        k, pieces = weight.shape[-1], []
        # The search has a copy of the chunk for each span. On the CPU, they should all fit in the cache.
        chunk = 1 << 16 if weight.is_cpu else tiled.CHUNK // len(SPANS)
        for rows in weight.detach().flatten(0, -2).split(max(chunk // max(k, 1), 1)):
            groups = torch.nn.functional.pad(rows.float(), (0, -k % group_size)).unflatten(
                1, (-1, group_size)
            )
            scales, zeros = _choose_levels(groups, weight.dtype)
            codes = _nearest_codes(groups / scales, zeros).flatten(1)[:, :k]
            pieces.append((codes.to(torch.uint8), scales[..., 0], zeros[..., 0].to(torch.uint8)))
        codes, scales, zeros = (
            torch.cat(x).unflatten(0, weight.shape[:-1]) for x in zip(*pieces, strict=True)
        )
        return cls(codes, scales, zeros, group_size)


@triton.jit
def _decode(
    planes: tl.tuple, side: tl.tuple, word: tl.tensor, dtype: tl.constexpr, c: tl.constexpr
) -> tl.tuple:
    terms = side[0]
    for group in tl.static_range(1, len(side)):
        terms = tl.where(word % 4 >= group * 4 // len(side), side[group], terms)
    scale, negated_zero = pairs.low_twice(terms), pairs.high_twice(terms)
    offset = pairs.constant(terms, 0x4300 if dtype == tl.bfloat16 else 0x6400)
    one = pairs.constant(terms, 0x3F80 if dtype == tl.bfloat16 else 0x3C00)
    values: tl.tuple = ()
    for j in tl.static_range(4):
        raised = pairs.select(planes[0] >> 4 * j, offset, 0x000F)
        values += (pairs.multiply(pairs.fma(raised, one, negated_zero, dtype), scale, dtype),)
    return values


@dataclass(frozen=True, kw_only=True)
class Int4Loader(TiledLoader):
    decode = _decode
    bits = 4

    def tuning_key(self, x_bits: int) -> str:
        return "int4"


@dataclass(frozen=True)
class Int4(Tiled):
    name, weight_type, exact_in_halves = "int4", Int4Weight, True

    group_size: int
    dtype: torch.dtype

    def input_dtypes(self) -> tuple[torch.dtype, ...]:
        return (self.dtype,)

    def values(self, planes: torch.Tensor, side: torch.Tensor, parts: Parts) -> torch.Tensor:
        scales, negated = side.flatten(1)[..., None].contiguous().view(self.dtype).split(1, 2)
        codes = tiled.unpack_nibbles(planes).unflatten(1, (-1, self.group_size))
        return (((codes + OFFSETS[self.dtype]).to(self.dtype) + negated) * scales).flatten(1)

    def loader(self, data: Meta, columns: int, scales_sums: bool) -> Loader:
        return Int4Loader(entries=self.runs, side_words=RUN.value // self.group_size)
