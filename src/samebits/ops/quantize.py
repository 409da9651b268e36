"""`quantize`."""

import torch

from samebits.operands import Norm, Scale
from samebits.ops.checks import as_scale, need_choice, norm_parts
from samebits.ops.dispatch import Op
from samebits.ops.norm_quantize import BRIDGE, DYNAMIC_SCALES, OPTION_NAMES, run_traceable

_QUANTIZE = Op("quantize", run_traceable, BRIDGE, OPTION_NAMES, outs=[-1])


def quantize(
    x: torch.Tensor,
    scale: Scale | str = "token",
    *,
    norm: Norm | None = None,
    out: torch.Tensor | None = None,
    pdl: str = "safe",
) -> tuple[torch.Tensor, Scale]:
    """x [..., K] as e4m3, after `norm` if given. Returns (stored, scale), with real = stored * scale.

    `scale` is one static number, "token" for float32 scales [..., 1], or "group" for
    [..., ceil(K / 128)]. Values past the range saturate.
    """
    weight, eps = norm_parts(norm)
    if isinstance(scale, str):
        need_choice("scale", scale, DYNAMIC_SCALES)
    mode, static = (scale, None) if isinstance(scale, str) else ("static", as_scale(scale))
    args, options = (x, weight, static, out), (eps, mode, pdl)
    stored, found = _QUANTIZE.call(args, options)
    return stored, found if static is None else static
