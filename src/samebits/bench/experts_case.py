"""Random operands for timing one layer of experts."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F

from samebits import formats
from samebits.bench.weights import random_weights
from samebits.cpu.linear import epilogue
from samebits.ops.experts.launches import ExpertsArgs, Options
from samebits.ops.experts.op import run
from samebits.ops.experts.rule import Schedule
from samebits.ops.quantize import quantize


class Layer(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    middle: int
    format: str = "plain"  # of `random_weights`. FP8 inputs are quantised by token.
    activation: str = "swiglu"


@functools.lru_cache(1)
def _projections(layer: Layer) -> tuple[formats.Parts, formats.Parts]:
    return (
        formats.parts_of(random_weights(layer.format, layer.experts, 2 * layer.middle, layer.hidden)),
        formats.parts_of(random_weights(layer.format, layer.experts, layer.hidden, layer.middle)),
    )


class ExpertsCase:
    """Ids are spread evenly. Each call shifts them by k, so that one token's experts are never in L2."""

    def __init__(self, layer: Layer, tokens: int) -> None:
        count, k = layer.experts, layer.top_k
        self.gate_up, self.down = _projections(layer)
        self.copies = self.calls = count // k if tokens <= 64 else 2
        self.x = torch.randn(tokens, layer.hidden, device="cuda", dtype=torch.bfloat16)
        self.out = torch.empty_like(self.x)
        self.weights, ids = torch.rand(tokens, count, device="cuda").topk(k)
        ids[0] = torch.arange(k, device="cuda")
        places = torch.randperm(count, device="cuda", dtype=torch.int32)
        self.ids = [places[(ids + turn * k) % count] for turn in range(self.copies)]
        stored = [t for p in (self.gate_up, self.down) for t in (p.data, p.scale, p.side) if t is not None]
        self.bytes = len(ids.unique()) * sum(t[0].nbytes for t in stored)
        x_scale = "token" if layer.format == "fp8-row" else None
        self.options = Options(
            self.gate_up.format, self.down.format, activation=layer.activation, quantize=x_scale
        )

    def call(self, index: int, schedule: Schedule | None = None) -> torch.Tensor:
        operands = (*self.gate_up[1:], None, *self.down[1:], None, self.weights, self.ids[index])
        return run(ExpertsArgs(self.x, *operands, None, self.out), self.options._replace(schedule=schedule))

    def grouped_mm(self, index: int) -> torch.Tensor:
        """Sort the pairs, and run torch's grouped product twice. For 16-bit weights under SwiGLU."""
        ids = self.ids[index]
        named, order = ids.flatten().sort()
        experts = torch.arange(len(self.down.data), device=ids.device, dtype=ids.dtype)
        ends = torch.searchsorted(named, experts, right=True, out_int32=True)
        gate, up = F.grouped_mm(self.x[order // ids.shape[1]], self.gate_up.data.mT, offs=ends).chunk(2, 1)
        ordered = F.grouped_mm(F.silu(gate) * up, self.down.data.mT, offs=ends)
        parts = torch.empty_like(ordered).index_copy_(0, order, ordered).view(*ids.shape, -1)
        return (self.weights.bfloat16()[:, None] @ parts)[:, 0]

    def _product(self, p: formats.Parts, expert: int, x: torch.Tensor) -> torch.Tensor:
        weight = formats.dequantize(formats.join(p.expert(expert)))
        if self.options.quantize is None:
            return x.float() @ weight.T
        # On a GPU torch divides by a reciprocal, whose last bit can round a row's ties the other way.
        stored, scale = quantize(x, self.options.quantize)
        return stored.float() * scale @ weight.T

    def expected(self) -> torch.Tensor:
        total = torch.zeros_like(self.x, dtype=torch.float32)
        for expert in self.ids[0].unique().tolist():
            token, slot = (self.ids[0] == expert).nonzero(as_tuple=True)
            y = self._product(self.gate_up, expert, self.x[token])
            hidden = epilogue(y, activation=self.options.activation).bfloat16()
            total[token] += self._product(self.down, expert, hidden) * self.weights[token, slot, None]
        return total
