"""The ops beside their peers. Every timed call is first checked against a float32 result."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec

import torch
from torch.nn.attention import SDPBackend

from samebits.bench.attention_case import AttentionCase
from samebits.bench.experts_case import ExpertsCase, Layer
from samebits.bench.linear_case import LinearCase
from samebits.bench.report import ABSENT, Measurement
from samebits.bench.routing_case import RoutingCase
from samebits.bench.timing import graph_time
from samebits.ops.linear_rule import Problem
from samebits.ops.routing import Recipe

FP8_SHAPES = ((896, 5120), (7168, 5120), (4096, 14336))
BF16_SHAPES = ((2048, 2048), (4096, 4096), (6144, 4096), (4096, 14336), (28672, 4096))
# From Qwen2.5-7B, Qwen3-0.6B, Qwen3-32B and SmolLM2. The tuner sees none of them.
UNSEEN_SHAPES = ((4608, 3584), (3584, 18944), (37888, 3584), (1024, 3072), (10240, 5120), (576, 1536))
DECODES = ((1, 1024), (1, 8192), (1, 65536), (8, 4096), (64, 4096))
PREFILLS = ((8, 1024), (1, 8192))
ROUTERS = {
    "top 8 of 256, BF16": (256, 8, torch.bfloat16, Recipe()),
    "top 8 of 256, float32": (256, 8, torch.float32, Recipe()),
    "DeepSeek-V3": (256, 8, torch.float32, Recipe("sigmoid", groups=8, keep_groups=4, scale=2.5)),
    "top 16 of 1024, BF16": (1024, 16, torch.bfloat16, Recipe()),
    "top 16 of 1024, float32": (1024, 16, torch.float32, Recipe()),
}
LAYERS = {
    "Qwen3-30B-A3B BF16": Layer(128, 8, 2048, 768),
    "Qwen3-30B-A3B FP8": Layer(128, 8, 2048, 768, "fp8"),
    "gpt-oss-20b MXFP4": Layer(32, 4, 2880, 2880, "mxfp4", "swiglu_oss"),
}


def _check(name: str, got: torch.Tensor, want: torch.Tensor) -> None:
    error = (got.float().view_as(want) - want).norm() / want.norm()
    if not error < 0.01:
        raise RuntimeError(f"{name} is wrong: its relative error is {error:.3g}")


def _measure(
    suite: str,
    label: str,
    case: LinearCase | AttentionCase | RoutingCase | ExpertsCase,
    peers: Mapping[str, Callable[[int], torch.Tensor] | None],
    bound_by_reads: bool,
) -> Measurement:
    want = case.expected()

    def time(name: str, call: Callable[[int], torch.Tensor]) -> float:
        case.out.fill_(torch.nan)
        _check(f"{name} on {label}", call(0), want)
        return graph_time(call, case.copies, case.calls)

    ours = time("samebits", case.call)
    times = {name: ABSENT if call is None else time(name, call) for name, call in peers.items()}
    return Measurement(suite, label, ours, case.bytes if bound_by_reads else None, times)


def _linear(suite: str, problem: Problem) -> Measurement:
    case = LinearCase(problem)
    peers: dict[str, Callable[[int], torch.Tensor] | None] = {}
    if problem.weight_bits == problem.x_bits and not problem.scale_span:
        if problem.k_major or problem.weight_bits == 16:
            peers["cuBLAS"] = case.cublas
        if problem.weight_bits == 16 and problem.k_major and problem.rows <= 8:
            peers["FlashInfer"] = case.tinygemm if find_spec("flashinfer") else None
    form = {16: "BF16", 8: "FP8", 4: "MXFP4"}[problem.weight_bits]
    form += " blocks" if problem.scale_span else " weights" if problem.weight_bits < problem.x_bits else ""
    label = f"{problem.n} x {problem.k} {form}{'' if problem.k_major else ' [K, N]'}, M = {problem.rows}"
    return _measure(suite, label, case, peers, problem.rows <= 64)


def _linear_suite(suite: str, problems: list[Problem], counts: tuple[int, ...]) -> Iterator[Measurement]:
    return (_linear(suite, problem._replace(rows=rows)) for problem in problems for rows in counts)


def _attention_suite(suite: str) -> Iterator[Measurement]:
    for batch, length in DECODES:
        case = AttentionCase(batch, length)
        peers = {
            "cuDNN": partial(case.sdpa, SDPBackend.CUDNN_ATTENTION),
            "XQA": case.xqa if find_spec("flashinfer") else None,
        }
        yield _measure(suite, f"decode {batch} x {length}", case, peers, True)
    for batch, length in PREFILLS:
        case = AttentionCase(batch, length, length)
        peers = {"flash SDPA": partial(case.sdpa, SDPBackend.FLASH_ATTENTION)}
        yield _measure(suite, f"prefill {batch} x {length}", case, peers, False)


def _routing_suite(suite: str) -> Iterator[Measurement]:
    for name, router in ROUTERS.items():
        for tokens in (1, 64):
            case = RoutingCase(tokens, *router)
            peers: dict[str, Callable[[int], torch.Tensor] | None] = {"torch": case.eager}
            if case.bias is not None:
                peers["FlashInfer"] = case.flashinfer if find_spec("flashinfer") else None
            yield _measure(suite, f"{name}, T = {tokens}", case, peers, False)


def _experts_suite(suite: str) -> Iterator[Measurement]:
    # On other GPUs torch's grouped product is a loop on the host, which a graph cannot capture.
    has_peer = torch.cuda.get_device_capability()[0] in (9, 10)
    for name, layer in LAYERS.items():
        for tokens in (1, 8, 32, 256, 8192):
            case = ExpertsCase(layer, tokens)
            peers = {"torch": case.grouped_mm if has_peer else None} if layer.format == "plain" else {}
            yield _measure(suite, f"{name}, T = {tokens}", case, peers, tokens <= 256)


_MAIN = [Problem(0, n, k, 8, 8) for n, k in FP8_SHAPES] + [Problem(0, n, k) for n, k in BF16_SHAPES]
_UNSEEN = [Problem(0, n, k, bits, bits) for bits in (16, 8) for n, k in UNSEEN_SHAPES]
_FORMATS = [
    *(problem._replace(k_major=False) for problem in _MAIN),
    *(Problem(0, 4096, 14336, *form) for form in ((8, 16), (4, 16))),
    Problem(0, 4096, 14336, 8, 8, scale_span=128),
]
SUITES: dict[str, Callable[[str], Iterator[Measurement]]] = {
    "linear": partial(_linear_suite, problems=_MAIN, counts=(1, 2, 4, 8)),
    "linear-batch": partial(_linear_suite, problems=_MAIN, counts=(16, 32, 64, 256, 4096)),
    "linear-formats": partial(_linear_suite, problems=_FORMATS, counts=(1, 8)),
    "linear-unseen": partial(_linear_suite, problems=_UNSEEN, counts=(3, 17, 100)),
    "attention": _attention_suite,
    "routing": _routing_suite,
    "experts": _experts_suite,
}
