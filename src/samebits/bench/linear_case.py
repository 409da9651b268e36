"""Random operands for timing one `linear` problem."""

import functools
from typing import Any, NamedTuple

import torch

from samebits import formats
from samebits.bench.timing import copies_for
from samebits.bench.weights import random_values, random_weights
from samebits.cpu.quantize import spread_scale
from samebits.formats.fp8 import Fp8Loader, PairedFp8Loader
from samebits.formats.int4 import Int4Loader
from samebits.formats.mxfp4 import Mxfp4Loader
from samebits.formats.nvfp4 import Nvfp4Loader
from samebits.formats.packed import PackedLoader
from samebits.formats.plain import PlainLoader
from samebits.kernels.linear.config import LinearArgs
from samebits.operands import FP8
from samebits.ops.launch import cdiv
from samebits.ops.linear.launches import Options
from samebits.ops.linear.op import linear, run
from samebits.ops.linear.rule import Problem
from samebits.ops.unpack import unpack


class Operands(NamedTuple):
    """A kind of product."""

    label: str
    form: str  # of `random_weights`
    problem: Problem  # with no sizes


def _operands(label: str, form: str, *fields: Any) -> tuple[str, Operands]:
    problem = Problem(0, 0, 0, *fields)
    return problem.tuning_key, Operands(label, form, problem)


OPERANDS = dict(
    [
        _operands("BF16", "plain"),
        _operands("FP8", "fp8-tensor", Fp8Loader(row_scales=True), "row"),
        _operands("FP8 weights", "fp8-tensor", Fp8Loader(row_scales=True)),
        _operands("FP8 blocks", "fp8-block", Fp8Loader(scale_block=(128, 128)), "group"),
        _operands("BF16 [K, N]", "plain", PlainLoader(k_major=False)),
        _operands("FP8 [K, N]", "fp8-tensor", PairedFp8Loader(k_major=False, row_scales=True), "row"),
        _operands("packed BF16", "packed", PackedLoader()),
        _operands("int4 weights", "int4", Int4Loader()),
        _operands("MXFP4 weights", "mxfp4", Mxfp4Loader()),
        _operands("NVFP4 weights", "nvfp4", Nvfp4Loader()),
    ]
)
# The tiled formats get their schedules from a rule, and not from the tuner's table.
TUNED = [key for key, operands in OPERANDS.items() if not operands.problem.loader.tiled]


def problem_of(key: str, n: int, k: int, rows: int = 0) -> Problem:
    return OPERANDS[key].problem._replace(rows=rows, n=n, k=k)


@functools.lru_cache(1)
def _weights(p: Problem, half: torch.dtype, filled: bool) -> list[formats.Parts]:
    copies = copies_for(p.n * p.k * p.loader.bits // 8) if filled else 1
    stack = random_weights(OPERANDS[p.tuning_key].form, copies, p.n, p.k, half, p.loader.k_major, filled)
    return [formats.parts_of(stack).expert(index) for index in range(copies)]


class LinearCase:
    """A bare product, over enough copies of the weight that L2 is cold. Unfilled, it can only be compiled."""

    def __init__(self, problem: Problem, filled: bool = True, half: torch.dtype = torch.bfloat16) -> None:
        rows, n, k = problem.rows, problem.n, problem.k
        self.problem, self.bytes = problem, n * k * problem.loader.bits // 8
        self.weights = _weights(problem._replace(rows=0), half, filled)
        if (side := self.weights[0].side) is not None:
            self.bytes += side.nbytes
        # A graph of this many calls lasts about a millisecond.
        self.copies, self.calls = len(self.weights), min((4 << 30) // (self.bytes * cdiv(rows, 128)) + 1, 128)
        self.x = random_values(rows, k, dtype=FP8 if problem.x_scaling else half, filled=filled)
        self.out = torch.empty(rows, n, device="cuda", dtype=half)
        groups = (rows, cdiv(k, 128)) if problem.x_scaling == "group" else ()
        self.x_scale = torch.full(groups, 0.125, device="cuda") if problem.x_scaling else None

    def call(self, index: int, schedule: Any = None) -> torch.Tensor:
        key, data, scale, side, table = self.weights[index]
        args = LinearArgs(
            self.x, self.x_scale, None, data, scale, side, table, None, None, None, None, self.out
        )
        return run(args, Options(key, schedule=schedule))

    @functools.cached_property
    def matrices(self) -> list[torch.Tensor]:
        """Each copy's data, unpacked if it is packed."""
        weights = map(formats.join, self.weights)
        return [
            unpack(w) if isinstance(w, formats.PackedWeight) else formats.parts_of(w).data for w in weights
        ]

    def unpacked(self, index: int) -> torch.Tensor:
        return linear(self.x, self.matrices[index], out=self.out)

    def cublas(self, index: int) -> torch.Tensor:
        """The same product, for packed, 16-bit or per-tensor FP8 operands."""
        # Every copy has the same scale, and cuBLAS needs it aligned as only the first is.
        weight, scale = self.matrices[index], self.weights[0].scale
        if self.x_scale is None:
            return torch.nn.functional.linear(self.x, weight)
        return torch._scaled_mm(self.x, weight.T, self.x_scale, scale.view(()), out_dtype=self.out.dtype)

    def tinygemm(self, index: int) -> torch.Tensor:
        from flashinfer.gemm import tinygemm_bf16

        tinygemm_bf16(self.x, self.weights[index].data, self.out, use_pdl=True)
        return self.out

    def expected(self) -> torch.Tensor:
        weight = formats.dequantize(formats.join(self.weights[0]))
        x = self.x.float()
        return (x if self.x_scale is None else x * spread_scale(self.x_scale, x)) @ weight.T
