"""The suites of `attention` and `merge_states`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from samebits.bench import flashinfer_attention as theirs
from samebits.bench.attention_case import DRAFTS, AttentionCase, MergeCase, Shape
from samebits.bench.measure import TOLERANCE, Call, measure, time_checked
from samebits.bench.report import Measurement

DECODES = ((1, 1024), (1, 8192), (1, 65536), (8, 4096), (64, 4096))
PREFILLS = ((8, 1024), (1, 2048), (1, 8192), (1, 32768))
# The heads of Qwen2.5-7B, Qwen3-0.6B and SmolLM2-135M, and their size.
OTHER_HEADS = (((28, 4), 128), ((16, 8), 128), ((9, 3), 64))
SIZES = ((1, 8192), (17, 2048))
UNSEEN = (
    Shape(17, 8192, shortest=16),
    Shape(100, 8192, shortest=16),
    Shape(3, 32768),
    Shape(1, 131072),
    *(Shape(*size, half=torch.float16) for size in SIZES),
    *(Shape(*size, heads=heads, head_size=d) for heads, d in OTHER_HEADS for size in SIZES),
)


def _flashinfer(case: Any, planners: Mapping[str, Callable[[Any], Call]]) -> dict[str, Call | None]:
    return {name: plan(case) if find_spec("flashinfer") else None for name, plan in planners.items()}


def decode_peers(case: AttentionCase) -> dict[str, Call | None]:
    """FlashInfer compiles for tens of seconds for each dtype, head size and XQA group, so it runs on few."""
    shape, planners = case.shape, {}
    if (shape.half, shape.head_size) == (torch.bfloat16, 128):
        if shape.heads == (32, 8):
            planners["XQA"] = theirs.xqa
        if not shape.fp8:
            planners["FA2"] = theirs.decode
    peers = _flashinfer(case, planners)
    if not shape.fp8 and shape.shortest is None:
        peers["cuDNN"] = partial(case.sdpa, SDPBackend.CUDNN_ATTENTION)
    return peers


def decode_suite(suite: str) -> Iterator[Measurement]:
    for fp8 in (False, True):
        for batch, length in DECODES:
            case = AttentionCase(Shape(batch, length, fp8=fp8))
            label = f"decode {batch} x {length}{', FP8 cache' * fp8}"
            # With an FP8 cache XQA errs by 3 to 4%, because it does its dots in FP8 too.
            usual = measure(suite, label, case, decode_peers(case), True, 0.1 if fp8 else TOLERANCE)
            yield usual
            early = time_checked(usual.case, case, partial(case.call, pdl="early"), case.expected())
            yield replace(usual, case=f"{usual.case}, early", time=early)


def unseen_suite(suite: str) -> Iterator[Measurement]:
    """Decoding on shapes that the rule was not fitted to."""
    for shape in UNSEEN:
        case = AttentionCase(shape)
        lengths = f"{shape.shortest} to {shape.length}" if shape.shortest else shape.length
        heads = f"{shape.heads[0]} / {shape.heads[1]} heads of {shape.head_size}"
        label = f"decode {shape.batch} x {lengths}, {heads}{', FP16' * (shape.half == torch.float16)}"
        yield measure(suite, label, case, decode_peers(case), True)


def prefill_suite(suite: str) -> Iterator[Measurement]:
    """cuDNN always has a 16-bit cache."""
    long = Shape(1, 8192, 8192)
    cases = {f"{batch} x {length}": Shape(batch, length, length) for batch, length in PREFILLS} | {
        "1 x 8192, FP8 cache": long._replace(fp8=True),
        "1 x 8192, heads of 64": long._replace(head_size=64),
        "1 x 8192, 16 / 4 heads of 256": long._replace(heads=(16, 4), head_size=256),
        "3 x 3008, 28 / 4 heads": Shape(3, 3008, 3008, heads=(28, 4)),
    }
    for label, shape in cases.items():
        case = AttentionCase(shape)
        peers = {"cuDNN": partial(case.sdpa, SDPBackend.CUDNN_ATTENTION)}
        yield measure(suite, f"prefill {label}", case, peers, False)


def sharing_suite(suite: str) -> Iterator[Measurement]:
    """Cases where many queries share one read of the keys."""
    cascades = {"cascade": theirs.cascade, "FA2": theirs.decode}
    cases = [
        *((f"MLA {n} x 4096", Shape(n, 4096, latent=True), {"FA3": theirs.mla}) for n in (1, 8, 32)),
        *((f"{kind} of 8 on 8192", Shape(1, 8192, 8, drafts=kind), {"XQA": theirs.xqa}) for kind in DRAFTS),
        ("128 beams, 3 steps on 1024", Shape(128, 1027, prefix=1024), cascades),
        ("64 sequences, 128 keys on 8192", Shape(64, 8320, prefix=8192), cascades),
    ]
    for label, shape, planners in cases:
        case = AttentionCase(shape)
        yield measure(suite, label, case, _flashinfer(case, planners), True)


def merge_suite(suite: str) -> Iterator[Measurement]:
    for tokens in (8, 512, 4096):
        case = MergeCase(tokens)
        yield measure(
            suite, f"merge {tokens} tokens", case, _flashinfer(case, {"FlashInfer": theirs.merge_state}), True
        )
