"""The suites of `linear`."""

from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec

import torch

from samebits.bench import vllm_int4
from samebits.bench.linear_case import OPERANDS, LinearCase, problem_of
from samebits.bench.measure import Call, measure
from samebits.bench.ops import Suite
from samebits.bench.report import Measurement
from samebits.ops.linear.rule import Problem

PACKED, FP4 = "w12x16", ("mxfp4", "nvfp4")
TILED_SHAPES = ((4096, 4096), (4096, 14336), (28672, 4096))
FP8_SHAPES = ((896, 5120), (7168, 5120), (4096, 14336))
BF16_SHAPES = ((2048, 2048), (4096, 4096), (6144, 4096), (4096, 14336), (28672, 4096))
# From Qwen2.5-7B, Qwen3-0.6B, Qwen3-32B and SmolLM2. The tuner sees none of them.
UNSEEN_SHAPES = ((4608, 3584), (3584, 18944), (37888, 3584), (1024, 3072), (10240, 5120), (576, 1536))


def _linear(suite: str, problem: Problem, half: torch.dtype) -> Measurement:
    case, bf16 = LinearCase(problem, half=half), half == torch.bfloat16
    peers: dict[str, Call | None] = {}
    if problem.tuning_key in ("w16x16", "kn16", "w8x8", PACKED):
        peers["cuBLAS"] = case.cublas
    if problem.tuning_key == PACKED:
        peers["samebits unpacked"] = case.unpacked
    if bf16 and problem.tuning_key == "w16x16" and problem.rows <= 8:
        peers["FlashInfer"] = case.tinygemm if find_spec("flashinfer") else None
    kind = OPERANDS[problem.tuning_key].label if bf16 else "FP16"
    label = f"{problem.n} x {problem.k} {kind}, M = {problem.rows}"
    measured = measure(suite, label, case, peers, problem.rows <= 64)
    if problem.tuning_key == "int4":
        measured.peers.update(vllm_int4.time_kernels(label, case))
    return measured


def linear_suite(
    suite: str, problems: list[Problem], counts: tuple[int, ...], half: torch.dtype = torch.bfloat16
) -> Iterator[Measurement]:
    return (_linear(suite, problem._replace(rows=rows), half) for problem in problems for rows in counts)


MAIN = [problem_of("w8x8", *s) for s in FP8_SHAPES] + [problem_of("w16x16", *s) for s in BF16_SHAPES]
UNSEEN = [problem_of(key, *shape) for key in ("w16x16", "w8x8") for shape in UNSEEN_SHAPES]
FORMATS = [
    *(problem_of("kn8", *shape) for shape in FP8_SHAPES),
    *(problem_of("kn16", *shape) for shape in BF16_SHAPES),
    *(problem_of(key, 4096, 14336) for key in ("w8x16", "mxfp4", "blocks")),
]

decode_suite = partial(linear_suite, problems=MAIN, counts=(1, 2, 4, 8))
batch_suite = partial(linear_suite, problems=MAIN, counts=(16, 32, 64, 256, 4096))
formats_suite = partial(linear_suite, problems=FORMATS, counts=(1, 8))


def _suite(keys: Sequence[str], shapes: Sequence[tuple[int, int]], *counts: int) -> Suite:
    problems = [problem_of(key, *shape) for key in keys for shape in shapes]
    return partial(linear_suite, problems=problems, counts=counts)


packed_suite = _suite([PACKED], TILED_SHAPES, 1, 8, 16, 32)
packed_batch_suite = _suite([PACKED], TILED_SHAPES, 48, 128, 256, 1024, 8192)
packed_unseen_suite = _suite([PACKED], UNSEEN_SHAPES, 3, 17, 100, 2000)
int4_suite = _suite(["int4"], TILED_SHAPES, 1, 8, 32, 256, 8192)
fp4_suite = _suite(FP4, TILED_SHAPES, 1, 8, 256)
four_bit_unseen_suite = _suite(["int4", *FP4], UNSEEN_SHAPES, 3, 100)


def unseen_suite(suite: str) -> Iterator[Measurement]:
    yield from linear_suite(suite, UNSEEN, (3, 17, 100, 256))
    yield from linear_suite(suite, UNSEEN[:2], (3, 100), torch.float16)
