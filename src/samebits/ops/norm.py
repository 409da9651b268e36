"""`rms_norm`."""

import torch

from samebits.operands import Norm
from samebits.ops.checks import need_record
from samebits.ops.dispatch import Op
from samebits.ops.gradients.norm import record_norm
from samebits.ops.norm_quantize import BRIDGE, OPTION_NAMES, run

_RMS_NORM = Op("rms_norm", run, BRIDGE, OPTION_NAMES, outs=[-1], differentiate=record_norm)


def rms_norm(
    x: torch.Tensor, norm: Norm, *, out: torch.Tensor | None = None, pdl: str = "safe"
) -> torch.Tensor:
    """RMSNorm over the last dimension of x [..., K], in float32 and rounded once. `out` may be x."""
    need_record("norm", norm, Norm)
    args, options = (x, norm.weight, None, out), (norm.eps, None, pdl)
    result, _ = _RMS_NORM.call(args, options)
    return result
