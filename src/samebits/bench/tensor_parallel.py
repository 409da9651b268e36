"""The suite of one GPU's share of a layer under tensor parallelism. No collective is timed."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch

from samebits.bench.attention import decode_peers
from samebits.bench.attention_case import AttentionCase, Shape
from samebits.bench.linear_case import LinearCase
from samebits.bench.measure import measure
from samebits.bench.report import Measurement
from samebits.ops.launch import compile_ahead
from samebits.ops.linear.rule import Problem

WAYS, BATCHES, LENGTH, HEAD_SIZE = (2, 4, 8), (1, 8), 4096, 128


class Layer(NamedTuple):
    hidden: int
    mlp: int
    heads: int
    kv_heads: int

    def share(self, ways: int) -> "Layer":
        """Past one KV head a GPU, they are repeated."""
        return Layer(self.hidden, self.mlp // ways, self.heads // ways, max(self.kv_heads // ways, 1))

    def weights(self) -> dict[str, tuple[int, int]]:
        return {
            "QKV": ((self.heads + 2 * self.kv_heads) * HEAD_SIZE, self.hidden),
            "output": (self.hidden, self.heads * HEAD_SIZE),
            "gate and up": (2 * self.mlp, self.hidden),
            "down": (self.hidden, self.mlp),
        }


LLAMAS = {"8B": Layer(4096, 14336, 32, 8), "70B": Layer(8192, 28672, 64, 8)}
SHARES = {f"{name} / {ways}": layer.share(ways) for (name, layer), ways in product(LLAMAS.items(), WAYS)}


def _attention(layer: Layer, batch: int) -> AttentionCase:
    return AttentionCase(Shape(batch, LENGTH, heads=(layer.heads, layer.kv_heads)))


def tensor_parallel_suite(suite: str) -> Iterator[Measurement]:
    with compile_ahead(torch.device("cuda", torch.cuda.current_device())):
        for layer, batch in product(SHARES.values(), BATCHES):
            for shape in layer.weights().values():
                LinearCase(Problem(batch, *shape), filled=False).call(0)
            _attention(layer, batch).call(0)
    for name, layer in SHARES.items():
        for (part, (n, k)), batch in product(layer.weights().items(), BATCHES):
            linear = LinearCase(Problem(batch, n, k))
            yield measure(
                suite, f"{name}, {part} {n} x {k}, M = {batch}", linear, {"cuBLAS": linear.cublas}, True
            )
        for batch in BATCHES:
            case = _attention(layer, batch)
            label = f"{name}, attention of {layer.heads} heads on {layer.kv_heads}, {batch} x {LENGTH}"
            yield measure(suite, label, case, decode_peers(case), True)
