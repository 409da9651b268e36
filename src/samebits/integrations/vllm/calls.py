"""`linear` and `rms_norm` as vLLM's layers call them: directly, or while it compiles as opaque ops.

They take vLLM's parameters by `.data`, since each attribute of its subclasses costs a trip through Python.
"""

import torch

from samebits.operands import Norm
from samebits.ops.linear.op import linear
from samebits.ops.norm import rms_norm

# vLLM writes weights only between steps, and offloading is refused.
PDL = "early"


def _linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    residual: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    return linear(x, weight, bias, activation=activation, residual=residual, out_dtype=dtype, pdl=PDL)


def _rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return rms_norm(x, Norm(weight, eps), pdl=PDL)


_linear_op = torch.library.custom_op("samebits_vllm::linear", _linear, mutates_args=())
_rms_norm_op = torch.library.custom_op("samebits_vllm::rms_norm", _rms_norm, mutates_args=())
_linear_op.register_fake(
    lambda x, weight, bias, activation, residual, dtype: x.new_empty(
        (*x.shape[:-1], weight.shape[0] // (2 if activation else 1)), dtype=dtype
    )
)
_rms_norm_op.register_fake(lambda x, weight, eps: x.new_empty(x.shape))


def project(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    residual: torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    call = _linear_op if torch.compiler.is_compiling() else _linear
    return call(x, weight.data, None if bias is None else bias.data, activation, residual, dtype or x.dtype)


def normalize(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return (_rms_norm_op if torch.compiler.is_compiling() else _rms_norm)(x, weight.data, eps)
