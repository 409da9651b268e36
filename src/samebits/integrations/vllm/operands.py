"""The parameters of vLLM's modules as our ops' operands, and how the plugin launches those ops.

Operands are made at each call, since reloading the weights may replace a parameter. They hold its `.data`,
since each attribute of vLLM's subclasses of `Parameter` costs a trip through Python.
"""

from typing import Any

from samebits.models.layers.context import Ops
from samebits.models.spec import Projection
from samebits.operands import Norm

# vLLM writes weights only between steps, and offloading is refused.
PDL = "early"
OPS = Ops(PDL)


def encoded(module: Any) -> dict[str, Projection]:
    """A module's packed or quantised matrices, by the names that their plain parameters would have."""
    return getattr(module, "samebits_encoded", {})


def as_projection(module: Any, bias: Any = None, name: str = "weight") -> Projection:
    bias = None if bias is None else bias.data
    if (stored := encoded(module).get(name)) is not None:
        return Projection(stored.weight, bias, stored.x_scale)
    return Projection(getattr(module, name).data, bias)


def as_norm(module: Any) -> Norm:
    return Norm(module.weight.data, module.variance_epsilon)
