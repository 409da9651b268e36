"""The forward passes of routers, of experts, and of the blocks that hold both."""

from typing import Any, NamedTuple

import torch

from samebits.integrations.transformers.marks import mark_of
from samebits.models.layers.mixture import MixtureSpec
from samebits.models.spec import Spec
from samebits.ops.experts.op import experts
from samebits.ops.experts.routing import route
from samebits.ops.linear.op import linear


class Routes(NamedTuple):
    logits: torch.Tensor  # first, where `output_router_logits` looks for them
    weights: torch.Tensor
    ids: torch.Tensor


class Llama4Routes(NamedTuple):
    weights: torch.Tensor
    logits: torch.Tensor  # where it looks in this family
    ids: torch.Tensor


class Block(NamedTuple):
    """How transformers holds a family's mixture."""

    router: str = "gate"
    shared: str | None = None  # the MLP that every token goes through
    also_returns: str | None = None  # a field of `Routes`
    transposed: bool = False  # matrices are [E, K, N]
    interleaved: bool = False  # gate and up columns alternate, and both projections have a bias
    routes: type = Routes


BLOCKS = {
    "granitemoe": Block("router"),
    "mixtral": Block(),
    "qwen3_moe": Block(),
    "gpt_oss": Block("router", also_returns="weights", transposed=True, interleaved=True),
    "llama4_text": Block(
        "router", "shared_expert", also_returns="logits", transposed=True, routes=Llama4Routes
    ),
    "deepseek_v3": Block(shared="shared_experts"),
}


def _mixture(spec: Spec) -> MixtureSpec:
    return next(layer.mlp for layer in spec.layers if isinstance(layer.mlp, MixtureSpec))


def _router_logits(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if weight.dtype != torch.float32:
        return linear(x, weight, bias, out_dtype=torch.float32)
    # `linear` has no float32 weights, and rounding a router's would change which experts are chosen.
    high = weight.to(x.dtype)
    rest = _router_logits(x, (weight - high).to(x.dtype), None)
    return linear(x, high, bias, residual=rest, out=rest)


def router_forward(module: Any, hidden_states: torch.Tensor) -> tuple[torch.Tensor, ...]:
    family, spec, _ = mark_of(module)
    m = _mixture(spec)
    logits = _router_logits(hidden_states, module.weight, module.bias if m.bias else None)
    weights, ids = route(
        logits,
        m.active,
        score=m.score,
        renormalize=m.renormalize,
        bias=module.e_score_correction_bias if m.choice_bias else None,
        groups=m.groups,
        keep_groups=m.keep_groups,
        scale=m.scale,
    )
    return BLOCKS[family].routes(logits=logits, weights=weights, ids=ids)


def _gates_first(module: Any, ids: torch.Tensor) -> tuple[list[torch.Tensor], torch.Tensor]:
    """gpt-oss's matrices and biases as `experts` takes them, and the ids that go with those.

    No strides put alternating columns in two halves, so this copies: the chosen experts if they are few.
    """
    gate_up = [x.unflatten(-1, (-1, 2)).mT for x in (module.gate_up_proj, module.gate_up_proj_bias)]
    down = [module.down_proj, module.down_proj_bias]
    if ids.numel() < len(module.down_proj):
        gate_up, down = ([x.index_select(0, ids.flatten()) for x in pair] for pair in (gate_up, down))
        ids = torch.arange(ids.numel(), dtype=ids.dtype, device=ids.device).view_as(ids)
    return [gate_up[0].flatten(-2), down[0], gate_up[1].flatten(-2), down[1]], ids


def experts_forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """`ExpertsInterface`'s function."""
    family, spec, _ = mark_of(module)
    block = BLOCKS[family]
    gate_up, down, gate_up_bias, down_bias = module.gate_up_proj, module.down_proj, None, None
    if block.interleaved:
        (gate_up, down, gate_up_bias, down_bias), top_k_index = _gates_first(module, top_k_index)
    if block.transposed:
        gate_up, down = gate_up.mT, down.mT
    return experts(
        hidden_states,
        gate_up,
        down,
        top_k_weights,
        top_k_index,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        activation=_mixture(spec).activation,
        weigh=_mixture(spec).weigh,
    )


def block_forward(module: Any, hidden_states: torch.Tensor) -> Any:
    block, x = BLOCKS[mark_of(module).family], hidden_states.flatten(0, -2)
    routes = getattr(module, block.router)(x)
    out = module.experts(x, routes.ids, routes.weights)
    if block.shared:
        out = out + getattr(module, block.shared)(x)
    out = out.view_as(hidden_states)
    return (out, getattr(routes, block.also_returns)) if block.also_returns else out
