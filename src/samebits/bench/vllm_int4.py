"""vLLM's two int4 kernels, on the values of a `LinearCase`."""

import sys
from collections.abc import Callable
from importlib.util import find_spec

import torch

from samebits import formats
from samebits.bench.linear_case import LinearCase
from samebits.bench.measure import Call, time_checked
from samebits.bench.report import ABSENT, FAILED
from samebits.bench.weights import INT4_GROUP, int4_scale
from samebits.formats.int4 import SYMMETRIC_ZERO


def gptq_tensors(weight: formats.Weight, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """A matrix from `random_weights` as int32 codes [K / 8, N], stored by column, and scales [K / 128, N]."""
    n, k = weight.shape
    codes = (formats.dequantize(weight) / int4_scale(k) + SYMMETRIC_ZERO).to(torch.uint8)
    scales = codes.new_full((k // INT4_GROUP, n), int4_scale(k), dtype=dtype)
    return (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32).T, scales


def _machete(case: LinearCase, codes: torch.Tensor, scales: torch.Tensor) -> Call:
    from vllm import _custom_ops as ops
    from vllm.scalar_type import scalar_types

    kind, x = scalar_types.uint4b8, case.x
    copies = [(ops.machete_prepack_B(codes, x.dtype, kind, x.dtype), scales.clone()) for _ in case.weights]
    return lambda i: ops.machete_mm(
        x, copies[i][0], kind, b_group_scales=copies[i][1], b_group_size=INT4_GROUP
    )


def _marlin(case: LinearCase, codes: torch.Tensor, scales: torch.Tensor) -> Call:
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils as marlin
    from vllm.scalar_type import scalar_types

    n, k, x = case.problem.n, case.problem.k, case.x
    codes, scales = codes.contiguous(), marlin.marlin_permute_scales(scales, k, n, INT4_GROUP)
    copies = [(ops.gptq_marlin_repack(codes, k, n, 4), scales.clone()) for _ in case.weights]
    no_zeros, locks = marlin.marlin_make_empty(x.device), marlin.get_marlin_workspace(x.device)
    return lambda i: marlin.apply_gptq_marlin_linear(
        x, *copies[i], no_zeros, locks, scalar_types.uint4b8, n, k
    )


KERNELS: dict[str, Callable[..., Call]] = {"Machete": _machete, "Marlin": _marlin}


def time_kernels(label: str, case: LinearCase) -> dict[str, float | str]:
    """One that does not run on this card or shape, or that is wrong, prints why and has no figure."""
    if not find_spec("vllm"):
        return dict.fromkeys(KERNELS, ABSENT)
    stored, want = gptq_tensors(formats.join(case.weights[0]), case.x.dtype), case.expected()
    times: dict[str, float | str] = {}
    for name, prepare in KERNELS.items():
        try:
            times[name] = time_checked(name, case, prepare(case, *stored), want)
        except Exception as error:
            print(f"{name} on {label}: {error!r}", file=sys.stderr)
            times[name] = FAILED
    return times
