"""From the checked arguments of `experts` to its kernel launches."""

from typing import Any, NamedTuple

import torch


class ExpertsArgs(NamedTuple):
    x: Any
    gate_up: Any
    gate_up_scale: Any
    gate_up_bias: Any
    down: Any
    down_scale: Any
    down_bias: Any
    weights: Any
    ids: Any
    residual: Any
    out: Any


class Options(NamedTuple):
    """The arguments of `experts` that are not tensors or scales. Pairs are for `gate_up` and `down`."""

    formats: tuple[str, str] = ("plain", "plain")
    blocks: tuple[tuple[int, int] | None, tuple[int, int] | None] = (None, None)
    activation: str = "swiglu"
    shared: int = 0
    weigh: str = "output"
    quantize: str | None = None
    out_dtype: torch.dtype | None = None
    pdl: str = "safe"
