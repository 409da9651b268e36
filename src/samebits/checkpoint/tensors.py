"""Sources of named tensors: safetensors files, a caller's own, or a seeded generator."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open

from samebits.operands import FLOATS, FP8


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool:
        """Whether a tensor that a checkpoint may leave out is there."""

    def take(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """A tensor that is fit to be copied into one of this shape and dtype. It may be on any device."""


def _fitted(name: str, tensor: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    if tensor.dtype == torch.float8_e8m0fnu and dtype == torch.float32:
        tensor = tensor.float()  # `ue8m0` scales are powers of two, which float32 holds exactly.
    allowed = FLOATS if dtype in FLOATS else (dtype,)
    if tensor.dtype not in allowed:
        needed = " or ".join(map(str, allowed))
        raise ValueError(f"tensor {name} has dtype {tensor.dtype}; the config calls for {needed}")
    # Writers differ on whether a scale keeps its dimensions of size 1.
    if list(tensor.squeeze().shape) != [size for size in shape if size != 1]:
        raise ValueError(f"tensor {name} has shape {list(tensor.shape)}; the config calls for {list(shape)}")
    if dtype == torch.float16 != tensor.dtype and torch.stack(tensor.aminmax()).half().isinf().any():
        raise ValueError(f"tensor {name} has values too large for float16; load it as bfloat16")
    return tensor.view(tuple(shape))


class StoredTensors:
    """The tensors of safetensors files, under the names that `rename` gives them.

    `on_take` hears the share of them that has been taken.
    """

    def __init__(
        self, shards: Iterable[Path], on_take: Callable[[float], None], rename: Callable[[str], str] = str
    ) -> None:
        # Each tensor's file, and its name there.
        self._shards: dict[str, tuple[Path, str]] = {}
        self._on_take = on_take
        for shard in shards:
            try:
                names = safe_open(shard, "pt").keys()
            except SafetensorError as error:
                raise ValueError(f"{shard} is truncated or is not a safetensors file: {error}") from error
            for name in names:
                first_shard, first_name = self._shards.setdefault(rename(name), (shard, name))
                if first_name != name:
                    raise ValueError(f"tensor {name} is also stored as {first_name}")
                if first_shard != shard:
                    raise ValueError(f"tensor {name} is in both {first_shard.name} and {shard.name}")
        self.untaken = set(self._shards)

    def __contains__(self, name: str) -> bool:
        return name in self._shards

    def peek(self, name: str) -> torch.Tensor:
        if name not in self:
            raise ValueError(f"the checkpoint has no tensor {name}, which its config calls for")
        path, stored_name = self._shards[name]
        # Each tensor has its own mapping of the file, so that its pages leave the process along with it.
        with safe_open(path, "pt") as shard:
            return shard.get_tensor(stored_name)

    def take(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        tensor = _fitted(name, self.peek(name), shape, dtype)
        self.untaken.discard(name)
        self._on_take(1 - len(self.untaken) / len(self._shards))
        return tensor


class GivenTensors:
    """Tensors in memory. Any that is not `given` comes from those `kept`."""

    def __init__(self, given: Mapping[str, torch.Tensor], kept: Mapping[str, torch.Tensor]) -> None:
        self._given, self._kept = given, kept
        self.untaken = set(given)

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def take(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        tensor = self._given.get(name, self._kept.get(name))
        if tensor is None:
            raise ValueError(f"tensor {name} is missing; it is stored as one with others that are given")
        self.untaken.discard(name)
        return _fitted(name, tensor, shape, dtype)


class RandomTensors:
    """Seeded values, sized so that no projection makes its input much larger."""

    # A stored FP8 weight has unit variance, so its scale stands in for 1 / sqrt(K).
    SCALE = 2.0**-6
    E2M1_RMS = 2.93  # of MXFP4 values with random bits
    INT4_RMS = 4.64  # of random int4 codes, less 8

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(0)

    def __contains__(self, name: str) -> bool:
        return False

    def take(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(
            shape, dtype=torch.bfloat16 if dtype == FP8 else dtype, device=self._generator.device
        )
        if dtype == torch.float32:
            return tensor.fill_(1 / self.SCALE if name.endswith("_global_scale") else self.SCALE)
        if name.endswith((".layer_scalar", ".router.scale", ".per_expert_scale")):
            return tensor.fill_(1)
        if name.endswith("_scales"):
            return tensor.fill_(127 - round(math.log2(self.E2M1_RMS * (32 * shape[-1]) ** 0.5)))
        if name.endswith((".scales", ".weight_scale")):
            return tensor.fill_(1 / self.E2M1_RMS if dtype == FP8 else self.SCALE / self.INT4_RMS)
        if not dtype.is_floating_point:
            tensor.view(torch.uint8).random_(generator=self._generator)
            return tensor
        mean = 1.0 if name.endswith("norm.weight") else 0.0
        return tensor.normal_(mean, 1.0 if dtype == FP8 else shape[-1] ** -0.5, generator=self._generator)
