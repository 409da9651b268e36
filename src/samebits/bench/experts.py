"""The suites of `route` and `experts`."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import torch

from samebits.bench.experts_case import ExpertsCase, Layer
from samebits.bench.measure import Call, measure
from samebits.bench.report import Measurement
from samebits.bench.routing_case import RoutingCase
from samebits.ops.experts.routing import Recipe

ROUTERS = {
    "top 8 of 256, BF16": (256, 8, torch.bfloat16, Recipe()),
    "top 8 of 256, float32": (256, 8, torch.float32, Recipe()),
    "DeepSeek-V3": (256, 8, torch.float32, Recipe("sigmoid", groups=8, keep_groups=4, scale=2.5)),
    "top 16 of 1024, BF16": (1024, 16, torch.bfloat16, Recipe()),
    "top 16 of 1024, float32": (1024, 16, torch.float32, Recipe()),
}
LAYERS = {
    "Qwen3-30B-A3B BF16": Layer(128, 8, 2048, 768),
    "Qwen3-30B-A3B FP8": Layer(128, 8, 2048, 768, "fp8-row"),
}
PACKED_LAYERS = {"Qwen3-30B-A3B packed BF16": Layer(128, 8, 2048, 768, "packed")}
FOUR_BIT_LAYERS = {
    "gpt-oss-20b MXFP4": Layer(32, 4, 2880, 2880, "mxfp4", "swiglu_oss"),
    "Qwen3-30B-A3B int4": Layer(128, 8, 2048, 768, "int4"),
    "Qwen3-30B-A3B NVFP4": Layer(128, 8, 2048, 768, "nvfp4"),
}


def routing_suite(suite: str) -> Iterator[Measurement]:
    for name, router in ROUTERS.items():
        for tokens in (1, 64):
            case = RoutingCase(tokens, *router)
            peers: dict[str, Call | None] = {"torch": case.eager}
            if case.bias is not None:
                peers["FlashInfer"] = case.flashinfer if find_spec("flashinfer") else None
            yield measure(suite, f"{name}, T = {tokens}", case, peers, False)


def _layers_suite(suite: str, layers: dict[str, Layer]) -> Iterator[Measurement]:
    # On other GPUs torch's grouped product is a loop on the host, which a graph cannot capture.
    has_peer = torch.cuda.get_device_capability()[0] in (9, 10)
    for name, layer in layers.items():
        for tokens in (1, 8, 32, 256, 8192):
            case = ExpertsCase(layer, tokens)
            peers = {"torch": case.grouped_mm if has_peer else None} if layer.format == "plain" else {}
            yield measure(suite, f"{name}, T = {tokens}", case, peers, tokens <= 256)


experts_suite = partial(_layers_suite, layers=LAYERS)
packed_suite = partial(_layers_suite, layers=PACKED_LAYERS)
four_bit_suite = partial(_layers_suite, layers=FOUR_BIT_LAYERS)
