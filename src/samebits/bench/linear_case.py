"""Random operands for timing one `linear` problem."""

import functools

import torch

import samebits as sb
from samebits.bench.timing import copies_for, graph_time
from samebits.kernels.linear import LinearArgs
from samebits.operands import FP8
from samebits.ops.linear import Options, run
from samebits.ops.linear_rule import Problem, Schedule


@functools.lru_cache(1)
def _weights(n: int, k: int, bits: int, k_major: bool, copies: int) -> tuple[torch.Tensor, ...]:
    data = torch.randn((copies, n, k) if k_major else (copies, k, n), device="cuda", dtype=torch.bfloat16)
    data = data.to(FP8) if bits == 8 else data
    return (data if k_major else data.mT).unbind()


class LinearCase:
    """A problem with plain or per-tensor FP8 weights. Its prologue is a norm, and per-token quantising."""

    def __init__(self, problem: Problem, cold: bool = True) -> None:
        self.problem = problem
        self.bytes = problem.n * problem.k * problem.weight_bits // 8
        copies = copies_for(self.bytes) if cold else 1
        self.weights = _weights(problem.n, problem.k, problem.weight_bits, problem.k_major, copies)
        x = torch.randn(problem.rows, problem.k, device="cuda", dtype=torch.bfloat16)
        self.x = x.to(FP8) if problem.x_bits == 8 and not problem.prologue else x
        self.scale = torch.full((), 0.125, device="cuda")
        self.norm = sb.Norm(torch.rand(problem.k, device="cuda", dtype=torch.bfloat16), 1e-5)
        self.out = x.new_empty(problem.rows, problem.n // (1 + problem.gated))

    def call(self, index: int, schedule: Schedule | None = None) -> torch.Tensor:
        problem = self.problem
        fp8 = problem.weight_bits == 8
        args = LinearArgs(
            self.x,
            self.scale if self.x.dtype == FP8 else None,
            self.norm.weight if problem.prologue else None,
            self.weights[index],
            self.scale if fp8 else None,
            *[None] * 4,
            self.out,
            None,
        )
        options = Options(
            "fp8" if fp8 else "plain",
            eps=self.norm.eps if problem.prologue else None,
            dynamic="token" if problem.prologue and problem.x_bits == 8 else None,
            activation="swiglu" if problem.gated else None,
            schedule=schedule,
        )
        return run(args, options)

    def cublas(self, index: int) -> torch.Tensor:
        """The bare product."""
        weight = self.weights[index]
        if self.x.dtype == FP8:
            return torch._scaled_mm(self.x, weight.T, self.scale, self.scale, out_dtype=torch.bfloat16)
        return torch.nn.functional.linear(self.x, weight)

    def time(self, call: object, replays: int = 9) -> float:
        """Microseconds a call, from graphs that last about a millisecond."""
        work = self.bytes * max(self.problem.rows // 128, 1)
        return graph_time(call, len(self.weights), min(max((4 << 30) // work, 4), 128), replays)
