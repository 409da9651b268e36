"""The forward passes of a patched model's decoder, its layers, its final norm and its heads.

transformers' own code still makes the cache and the masks, loops over the layers and records outputs.
"""

import copy
import inspect
from typing import Any, NamedTuple

import torch

from samebits.checkpoint.names import RecordSource
from samebits.integrations.transformers import refusals
from samebits.integrations.transformers.context import ForwardPass
from samebits.integrations.transformers.masks import Layout
from samebits.integrations.transformers.weights import LayerReader
from samebits.models.layers.block import block, head, head_norm, scale_embeddings
from samebits.models.layers.context import Ops
from samebits.models.spec import Layer, LayerSpec, Projection, Spec
from samebits.operands import Norm


class LayerPlan(NamedTuple):
    number: int
    spec: LayerSpec
    source: RecordSource
    norm_eps: float

    def weights(self, layer: Any, dtype: torch.dtype) -> Layer:
        return LayerReader(layer, dtype, self.norm_eps).read(self.source)


def is_rescaled(spec: Spec) -> bool:
    """Whether the residual stream or the head's input is at another scale than in transformers."""
    return spec.residual_scale != 1 or spec.logit_scale != 1


def _cache_in(arguments: dict[str, Any]) -> Any:
    """The cache among a module's keywords, under either of the names that transformers has for it."""
    cache = arguments.get("cache")
    return arguments.get("past_key_values") if cache is None else cache


# Compiled, the arithmetic that is left to torch would round at other places for some shapes.
@torch.compiler.disable
def decoder_forward(
    decoder: Any, model: Any, spec: Spec, /, *args: Any, samebits_for_head: bool = False, **arguments: Any
) -> Any:
    """The forward pass of `decoder`, which is `model` or the body of it.

    With `samebits_for_head`, the last hidden state has the model's logit scale folded in.
    """
    forward = type(decoder).forward
    if args:
        _, *named = inspect.signature(forward).bind_partial(decoder, *args).arguments.items()
        arguments = dict(**dict(named), **arguments)
    cache, tokens, embeds = (
        _cache_in(arguments),
        arguments.pop("input_ids", None),
        arguments.get("inputs_embeds"),
    )
    refusals.check_unchanged(model)
    refusals.check_cache(cache)
    refusals.check_options(decoder.config, arguments, cache)
    if (tokens is None) == (embeds is None):
        raise ValueError("exactly one of input_ids and inputs_embeds must be given")
    if torch.is_grad_enabled():
        refusals.need_no_gradient([("inputs_embeds", embeds), *model.named_parameters()])

    if embeds is None:
        embeds = decoder.embed_tokens(tokens.to(decoder.embed_tokens.weight.device))
    arguments["inputs_embeds"] = scale_embeddings(spec, embeds)
    # Padding must not shift a row's positions.
    if arguments.get("position_ids") is None and (mask := arguments.get("attention_mask")) is not None:
        counts = mask.to(embeds.device, torch.bool).cumsum(1)
        arguments["position_ids"] = (counts[:, -embeds.shape[1] :] - 1).clamp(min=0)
    context = arguments["samebits_context"] = ForwardPass()
    if not is_rescaled(spec):
        return forward(decoder, **arguments)

    as_dict = arguments.pop("return_dict", decoder.config.return_dict)
    out = forward(decoder, **arguments, return_dict=True)
    if out.hidden_states:
        out.hidden_states = tuple(
            state if state is None or state is out.last_hidden_state else state * spec.residual_scale
            for state in out.hidden_states
        )
    if samebits_for_head:
        norm = head_norm(spec, _final_norm(decoder.norm, spec, embeds.dtype))
        out.last_hidden_state = context.normalize(context.hidden, norm)
    return out.to_tuple() if as_dict is False else out


def rescaled_lm_forward(model: Any, /, *args: Any, **arguments: Any) -> Any:
    """A causal LM that would divide its logits by `logits_scaling`, which `LLM` folds into the final norm."""
    # The model's own config keeps its value, to be saved.
    view, config = copy.copy(model), copy.copy(model.config)
    config.logits_scaling = 1.0
    vars(view)["config"] = config
    return type(model).forward(view, *args, **arguments, samebits_for_head=True)


def rotary_forward(module: Any, x: torch.Tensor, position_ids: torch.Tensor) -> torch.Tensor:
    """The layers' `position_embeddings` are the positions themselves, since RoPE belongs to each layer."""
    return position_ids.expand(x.shape[:2])


def layer_forward(
    layer: Any,
    plan: LayerPlan,
    hidden_states: torch.Tensor,
    *,
    attention_mask: Layout,
    position_embeddings: torch.Tensor,
    samebits_context: ForwardPass,
    **arguments: Any,
) -> torch.Tensor:
    context, weights = samebits_context, plan.weights(layer, hidden_states.dtype)
    context.mixer, context.mixer_weights = plan.spec.mixer, weights.mixer
    context.layout, context.cache, context.position_ids = (
        attention_mask,
        _cache_in(arguments),
        position_embeddings,
    )
    if plan.spec.mixer.needs_positions and context.positions is None:
        context.positions = attention_mask.positions(hidden_states.shape[1])
    hidden = block(plan.spec, weights, hidden_states.flatten(0, 1), context, plan.number)
    context.hidden = hidden.view(hidden_states.shape)
    return context.hidden


def _final_norm(module: Any, spec: Spec, dtype: torch.dtype) -> Norm:
    return Norm(module.weight.to(dtype), spec.norm_eps)


def final_norm_forward(module: Any, spec: Spec, hidden_states: torch.Tensor) -> torch.Tensor:
    return Ops().normalize(hidden_states, _final_norm(module, spec, hidden_states.dtype))


def _head_projection(module: Any, x: torch.Tensor) -> Projection:
    # A head runs outside the decoder, and so outside its checks.
    if torch.is_grad_enabled():
        refusals.need_no_gradient([("the input of a linear layer", x), *module.named_parameters()])
    return Projection(module.weight, module.bias)


def lm_head_forward(module: Any, x: torch.Tensor) -> torch.Tensor:
    """The decoder has applied the final norm, which gives the same bits as one that `linear` fuses."""
    return head(x, None, _head_projection(module, x), Ops())


def classifier_forward(module: Any, x: torch.Tensor) -> torch.Tensor:
    return Ops().project(x, _head_projection(module, x))
