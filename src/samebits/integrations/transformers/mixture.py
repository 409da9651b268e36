"""A mixture of experts as transformers holds it: a router that is a module, and experts in its own layout."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from samebits.checkpoint.wrappers import unwrap
from samebits.models.layers.context import Ops
from samebits.models.layers.mixture import MixtureSpec, MixtureWeights, Routes
from samebits.models.spec import Projection


class Llama4Routes(NamedTuple):
    weights: torch.Tensor
    logits: torch.Tensor  # `output_router_logits` looks for them here in this family, and first in the others
    ids: torch.Tensor


@dataclass(frozen=True, eq=False)
class ModuleWeights(MixtureWeights):
    router_module: Callable[[torch.Tensor], Routes] = field(kw_only=True)
    interleaved: bool = False  # gate and up rows alternate


@dataclass(frozen=True)
class ModuleMixture(MixtureSpec):
    """The same arithmetic on `ModuleWeights`."""

    def choose_experts(self, weights: Any, x: torch.Tensor, ops: Ops) -> Routes:
        # transformers records router logits by a hook, so the router is called as a module.
        return weights.router_module(x)

    def add_experts(
        self, weights: Any, hidden: torch.Tensor | None, x: torch.Tensor, routes: Routes, ops: Ops
    ) -> torch.Tensor:
        if weights.interleaved:
            weights, routes = _gates_first(weights, routes)
        return super().add_experts(weights, hidden, x, routes, ops)


def router_forward(
    module: Any,
    spec: MixtureSpec,
    record: type,
    hidden_states: torch.Tensor,
    router: Projection | None = None,
) -> Any:
    """A float32 router is rounded to the model's type, as it is when `LLM` loads it.

    The layer gives the `router` if adapters or a shared expert's gate lie outside the module.
    """
    dtype = hidden_states.dtype
    if router is None and spec.shared_gate:
        spec = replace(spec, shared_gate=False)
    router = router or Projection(module.weight.to(dtype), module.bias.to(dtype) if spec.bias else None)
    choice_bias = module.e_score_correction_bias if spec.choice_bias else None
    logits, weights, ids = spec.route(router, choice_bias, hidden_states, Ops())
    return record(logits=logits[..., :-1] if spec.shared_gate else logits, weights=weights, ids=ids)


def call_router(module: Any, hidden_states: torch.Tensor, **options: Any) -> Any:
    """The forward pass of Llama4's mixture module, from which transformers 5.17 records router logits."""
    return unwrap(module.router).module(hidden_states, **options)


def _gates_first(weights: Any, routes: Routes) -> tuple[MixtureWeights, Routes]:
    """gpt-oss's experts with gate rows ahead of up rows, and the routes to them.

    No strides put alternating rows in two halves, so this copies: only the chosen experts if they are few.
    """
    # The matrices are stored as [E, K, N], and are fastest to copy in that order.
    gate_up = [x.unflatten(-1, (-1, 2)).mT for x in (weights.gate_up.weight.mT, weights.gate_up.bias)]
    down, ids = [weights.down.weight.mT, weights.down.bias], routes.ids
    if ids.numel() < len(down[0]):
        gate_up, down = ([x.index_select(0, ids.flatten()) for x in pair] for pair in (gate_up, down))
        routes = routes._replace(
            ids=torch.arange(ids.numel(), dtype=ids.dtype, device=ids.device).view_as(ids)
        )
    first = Projection(gate_up[0].flatten(-2).mT, gate_up[1].flatten(-2))
    return MixtureWeights(weights.router, first, Projection(down[0].mT, down[1])), routes
