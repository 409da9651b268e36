"""The forward passes of linear layers, norms and gated MLPs."""

from typing import Any

import torch

from samebits.integrations.transformers.marks import mark_of
from samebits.integrations.transformers.refusals import need_no_gradient
from samebits.integrations.transformers.stacking import GATE_UP, stacked
from samebits.operands import Norm
from samebits.ops.linear.op import linear
from samebits.ops.norm import rms_norm


def norm_of(module: Any) -> Norm:
    own = vars(module)
    return Norm(module.weight, own["eps"] if "eps" in own else own["variance_epsilon"])


def linear_forward(module: Any, x: torch.Tensor) -> torch.Tensor:
    # A head runs outside the decoder, and so outside its checks.
    if torch.is_grad_enabled():
        need_no_gradient([("the input of a linear layer", x), *module.named_parameters()])
    return linear(x, module.weight, module.bias)


def norm_forward(module: Any, hidden_states: torch.Tensor) -> torch.Tensor:
    return rms_norm(hidden_states, norm_of(module))


def mlp_forward(module: Any, x: torch.Tensor) -> torch.Tensor:
    mlp: Any = mark_of(module).spec.layers[0].mlp
    return module.down_proj(linear(x, *stacked(module, GATE_UP), activation=mlp.activation))
