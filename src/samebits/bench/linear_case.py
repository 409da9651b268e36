"""Random operands for timing one `linear` problem."""

import functools

import torch

from samebits.bench.timing import copies_for
from samebits.cpu.linear import dequantize
from samebits.cpu.rows import spread_scale
from samebits.kernels.linear.kernel import LinearArgs
from samebits.operands import FP8
from samebits.ops.launch import cdiv
from samebits.ops.linear.launches import Options
from samebits.ops.linear.op import run
from samebits.ops.linear.rule import Problem, Schedule


def _random(*shape: int, dtype: torch.dtype, filled: bool = True) -> torch.Tensor:
    data = torch.empty(shape, device="cuda", dtype=dtype)
    if not filled:
        return data
    return (
        data.random_() if dtype == torch.uint8 else data.copy_(torch.randn_like(data, dtype=torch.bfloat16))
    )


@functools.lru_cache(1)
def _weights(n: int, k: int, dtype: torch.dtype, k_major: bool, filled: bool) -> tuple[torch.Tensor, ...]:
    stored = k // 2 if dtype == torch.uint8 else k
    copies = copies_for(n * stored * dtype.itemsize) if filled else 1
    data = _random(copies, *((n, stored) if k_major else (stored, n)), dtype=dtype, filled=filled)
    return (data if k_major else data.mT).unbind()


class LinearCase:
    """A bare product, over enough copies of the weight that L2 is cold. Unfilled, it can only be compiled."""

    def __init__(self, problem: Problem, filled: bool = True, half: torch.dtype = torch.bfloat16) -> None:
        rows, n, k = problem[:3]
        storage = {16: half, 8: FP8, 4: torch.uint8}
        self.problem, self.bytes = problem, n * k * problem.weight_bits // 8
        self.weights = _weights(n, k, storage[problem.weight_bits], problem.k_major, filled)
        # A graph of this many calls lasts about a millisecond.
        self.copies, self.calls = len(self.weights), min((4 << 30) // (self.bytes * cdiv(rows, 128)) + 1, 128)
        self.x = _random(rows, k, dtype=storage[problem.x_bits], filled=filled)
        self.out = torch.empty(rows, n, device="cuda", dtype=half)

        def scales(*shape: int, value: float = 0.125, dtype: torch.dtype = torch.float32) -> torch.Tensor:
            return torch.full(shape, value, device="cuda", dtype=dtype)

        span = problem.scale_span
        self.x_scale = None if problem.x_bits == 16 else scales(rows, cdiv(k, span)) if span else scales()
        self.scale = (
            scales(cdiv(n, span), cdiv(k, span)) if span else scales() if problem.weight_bits == 8 else None
        )
        if problem.weight_bits == 4:
            self.scale = scales(n, k // 32, value=124, dtype=torch.uint8)
        self.options = Options(
            {16: "plain", 8: "fp8", 4: "mxfp4"}[problem.weight_bits],
            (span, span) if span else None,
        )

    def call(self, index: int, schedule: Schedule | None = None) -> torch.Tensor:
        args = LinearArgs(
            self.x, self.x_scale, None, self.weights[index], self.scale, None, None, None, None, self.out
        )
        return run(args, self.options._replace(schedule=schedule))

    def cublas(self, index: int) -> torch.Tensor:
        """The same product, for 16-bit or per-tensor FP8 operands."""
        weight = self.weights[index]
        if self.x_scale is None or self.scale is None:
            return torch.nn.functional.linear(self.x, weight)
        return torch._scaled_mm(self.x, weight.T, self.x_scale, self.scale, out_dtype=self.out.dtype)

    def tinygemm(self, index: int) -> torch.Tensor:
        from flashinfer.gemm import tinygemm_bf16

        tinygemm_bf16(self.x, self.weights[index], self.out, use_pdl=True)
        return self.out

    def expected(self) -> torch.Tensor:
        weight = torch.empty(self.problem.n, self.problem.k, device="cuda")
        dequantize(weight, 0, self.weights[0], self.scale, self.options.block)
        x = self.x.float()
        return (x if self.x_scale is None else x * spread_scale(self.x_scale, x)) @ weight.T
