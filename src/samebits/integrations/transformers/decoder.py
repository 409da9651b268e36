"""The forward passes of a patched model's decoder, its layers, its final norm and its heads.

transformers' own code still makes the cache and the masks, loops over the layers and records outputs.
"""

import copy
import inspect
import sys
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from samebits.checkpoint.names import NormSource, RecordSource
from samebits.checkpoint.wrappers import class_of, is_sharded, unwrap
from samebits.integrations.transformers import refusals
from samebits.integrations.transformers.context import ForwardPass
from samebits.integrations.transformers.logprobs import SCORING
from samebits.integrations.transformers.masks import Layout
from samebits.integrations.transformers.packing import Packing, packed_starts, padded_starts
from samebits.integrations.transformers.training_weights import TrainingReader
from samebits.integrations.transformers.weights import LayerReader, WiderWeightError
from samebits.models.layers.block import block, head, head_norm, scale_embeddings, scale_lookup
from samebits.models.layers.context import Ops
from samebits.models.layers.gemma import per_layer_inputs
from samebits.models.spec import Layer, LayerSpec, Projection, Spec
from samebits.operands import Norm
from samebits.ops.logit_cap import cap_logits

# Some versions of transformers checkpoint a layer's call, and others its `forward`, which `patch` replaces.
_CALL_CHECKPOINTS = "__call__" in vars(GradientCheckpointingLayer)
# While it is set, the final norm gives the head's input, and leaves its usual result in this list.
_FOR_HEAD: ContextVar[list[torch.Tensor] | None] = ContextVar("for_head", default=None)
# Arguments of multimodal models that only describe images, videos or sounds.
_ABOUT_MEDIA = (
    *("image_sizes", "vision_feature_layer", "image_grid_thw", "video_grid_thw", "input_features_mask"),
    *("image_position_ids", "video_position_ids", "num_frames_per_video"),
)


class LayerPlan(NamedTuple):
    number: int
    spec: LayerSpec
    source: RecordSource
    norm_eps: float

    def weights(self, layer: Any, dtype: torch.dtype, copies: bool) -> Layer:
        """Unless `copies` is set, parameters move to where they can run as they are, if their types allow."""
        if not (copies or is_sharded(layer)):
            try:
                return LayerReader(layer, dtype, self.norm_eps).read(self.source)
            except WiderWeightError:
                pass
        return TrainingReader(layer, dtype, self.norm_eps).read(self.source)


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
    wrapped = refusals.check_unchanged(model)
    refusals.check_cache(cache)
    refusals.check_options(decoder.config, arguments)
    if (tokens is None) == (embeds is None):
        raise ValueError("exactly one of input_ids and inputs_embeds must be given")

    table = decoder.embed_tokens.weight
    if embeds is None:
        embeds = decoder.embed_tokens(tokens if is_sharded(decoder) else tokens.to(table.device))
    embeds = embeds.to(refusals.half_type(embeds, table))
    arguments["inputs_embeds"] = scale_embeddings(spec, embeds)
    differentiable = torch.is_grad_enabled() and any(
        x.requires_grad for x in chain([embeds], model.parameters())
    )
    packing = _arrange(arguments, cache, embeds, differentiable)
    copies = differentiable or wrapped or decoder.training or table.dtype != embeds.dtype
    context = ForwardPass(packing, differentiable, copies, arguments.get("attention_mask"))
    arguments["samebits_context"] = context
    if spec.per_layer_width:
        context.per_layer_inputs = _per_layer_inputs(decoder, spec, tokens, embeds, arguments)

    # What is left to torch between the kernels must keep its types.
    device_type = embeds.device.type
    with (
        torch.autocast(device_type, enabled=False)
        if torch.is_autocast_enabled(device_type)
        else nullcontext()
    ):
        if is_rescaled(spec):
            return _rescaled_forward(decoder, spec, arguments, samebits_for_head)
        return forward(decoder, **arguments)


def _per_layer_inputs(
    decoder: Any, spec: Spec, tokens: torch.Tensor | None, embeds: torch.Tensor, arguments: dict[str, Any]
) -> torch.Tensor:
    if (own := arguments.get("per_layer_inputs")) is None:
        if tokens is None:
            raise ValueError("the model has per-layer embeddings, so inputs_embeds needs per_layer_inputs")
        own = arguments["per_layer_inputs"] = decoder.embed_tokens_per_layer(tokens.to(embeds.device))
    projection, norm = (
        unwrap(module).module.weight.to(embeds.dtype)
        for module in (decoder.per_layer_model_projection, decoder.per_layer_projection_norm)
    )
    rounded = Projection(projection), Norm(norm, spec.per_layer_eps)
    return per_layer_inputs(own.to(embeds.dtype), embeds.flatten(0, 1), *rounded, Ops())


def no_per_layer_inputs(*inputs: Any) -> None:
    """Stands in for Gemma 4's `project_per_layer_inputs`. The layers get ours through the pass's context."""


def keep_every_token(*inputs: Any, **options: Any) -> tuple[Any, ...]:
    """Stands in for the method by which Gemma 4 would drop tokens ahead of the layers with no cache."""
    return inputs[:4]


def _text_positions(position_ids: torch.Tensor) -> torch.Tensor:
    """Qwen3.5 has a position along each axis of an image or a video. For text they are all the same."""
    return position_ids[0] if position_ids.dim() == 3 else position_ids


def _arrange(
    arguments: dict[str, Any], cache: Any, embeds: torch.Tensor, differentiable: bool
) -> Packing | None:
    """Fill in the decoder's positions, and return the batch's packing if attention is to use one."""
    (rows, columns, _), mask = embeds.shape, arguments.get("attention_mask")
    if (given := arguments.get("position_ids")) is not None:
        arguments["position_ids"] = _text_positions(given)
    starts = packed_starts(arguments, cache, rows, columns)
    if starts is not None:
        packing = Packing(starts, embeds.device)
        # A cache could not tell the sequences of a row apart.
        arguments["use_cache"] = False
        if arguments.get("position_ids") is None:
            arguments["position_ids"] = packing.positions.view(rows, columns)
        return packing
    # Padding must not shift a row's positions.
    if arguments.get("position_ids") is None and mask is not None:
        counts = mask.to(embeds.device, torch.bool).cumsum(1)
        arguments["position_ids"] = (counts[:, -columns:] - 1).clamp(min=0)
    if differentiable and not (cache is not None and cache.get_seq_length()):
        return Packing(padded_starts(mask, rows, columns), embeds.device)
    return None


def _rescaled_forward(decoder: Any, spec: Spec, arguments: dict[str, Any], for_head: bool) -> Any:
    """The forward pass of a decoder whose residual stream is not at the model's own scale."""
    as_dict = arguments.pop("return_dict", decoder.config.return_dict)
    usual: list[torch.Tensor] = []
    previous = _FOR_HEAD.set(usual if for_head else None)
    try:
        out = type(decoder).forward(decoder, **arguments, return_dict=True)
    finally:
        _FOR_HEAD.reset(previous)
    if out.hidden_states:
        last = usual[0] if usual else out.last_hidden_state
        out.hidden_states = tuple(
            last if state is out.last_hidden_state else None if state is None else state * spec.residual_scale
            for state in out.hidden_states
        )
    return out.to_tuple() if as_dict is False else out


def rescaled_lm_forward(model: Any, /, *args: Any, **arguments: Any) -> Any:
    """A causal LM that would scale or cap its logits, which our final norm and our head do instead."""
    # The model's own config keeps its value, to be saved.
    view: Any = object.__new__(class_of(model))
    config = copy.copy(model.config)
    text = config
    if model.config.get_text_config() is not model.config:
        text = config.text_config = copy.copy(config.text_config)
    text.logits_scaling, text.final_logit_softcapping = 1.0, None
    vars(view).update(vars(model), config=config)
    return type(view).forward(view, *args, **arguments, samebits_for_head=True)


def _output_class(kind: Any) -> Any:
    """Its name differs from one family, and one version of transformers, to the next."""
    module, family = vars(sys.modules[kind.__module__]), kind.__name__.removesuffix("Model")
    names = (f"{start}ModelOutputWithPast" for start in (family, f"{family}Base", "MultimodalBase"))
    return next(module[name] for name in names if name in module)


def multimodal_forward(
    body: Any, /, input_ids: torch.Tensor | None = None, *, labels: Any = None, **arguments: Any
) -> Any:
    """The body of a multimodal model runs only its text model, which makes its own masks."""
    for name in ("pixel_values", "pixel_values_videos", "input_features", "mm_encoder_outputs"):
        if (value := arguments.pop(name, None)) is not None and not (isinstance(value, dict) and not value):
            raise ValueError(f"{name} is given; a patched model takes only text")
    for name in ("token_type_ids", "mm_token_type_ids"):
        if (types := arguments.pop(name, None)) is not None and types.any():
            raise ValueError(f"{name} marks an image; a patched model takes only text")
    for name in _ABOUT_MEDIA:
        arguments.pop(name, None)
    as_dict = arguments.pop("return_dict", body.config.return_dict)
    output = _output_class(type(body))
    out = output(**body.language_model(input_ids=input_ids, **arguments, return_dict=True))
    return out.to_tuple() if as_dict is False else out


def scaled_embedding_forward(module: Any, scale: float, input_ids: torch.Tensor) -> torch.Tensor:
    """The module's own scale is a buffer, which keeps the rounding of every type that it was cast to."""
    rows = nn.Embedding.forward(module, input_ids)
    return scale_lookup(scale, rows.to(refusals.half_type(rows)))


def rotary_forward(
    module: Any, x: torch.Tensor, position_ids: torch.Tensor, layer_type: str | None = None
) -> torch.Tensor:
    """The layers' `position_embeddings` are the positions themselves, since RoPE belongs to each layer."""
    return _text_positions(position_ids).expand(x.shape[:2])


def layer_forward(
    layer: Any, plan: LayerPlan, hidden_states: torch.Tensor, *_: Any, **arguments: Any
) -> torch.Tensor:
    if layer.training and layer.gradient_checkpointing and torch.is_grad_enabled() and not _CALL_CHECKPOINTS:
        # The pass that is repeated must not write to a cache.
        return layer._gradient_checkpointing_func(
            partial(_run_layer, layer, plan, None, **arguments), hidden_states
        )
    return _run_layer(layer, plan, _cache_in(arguments), hidden_states, **arguments)


def _run_layer(
    layer: Any,
    plan: LayerPlan,
    cache: Any,
    hidden_states: torch.Tensor,
    /,
    *,
    attention_mask: Layout,
    position_embeddings: torch.Tensor,
    samebits_context: ForwardPass,
    **_: Any,
) -> torch.Tensor:
    context = samebits_context
    weights = plan.weights(layer, hidden_states.dtype, context.copies_weights)
    context.mixer, context.mixer_weights = plan.spec.mixer, weights.mixer
    context.layout, context.cache, context.position_ids = attention_mask, cache, position_embeddings
    if plan.spec.mixer.needs_positions and context.positions is None:
        packing, queries = context.packing, hidden_states.shape[1]
        context.positions = packing.positions if packing else attention_mask.positions(queries)
    hidden = block(plan.spec, weights, hidden_states.flatten(0, 1), context, plan.number)
    return hidden.view(hidden_states.shape)


def final_norm_forward(
    module: Any, spec: Spec, source: NormSource, hidden_states: torch.Tensor
) -> torch.Tensor:
    norm = source.as_norm(module.weight.to(hidden_states.dtype), spec.norm_eps)
    normed = Ops().normalize(hidden_states, norm)
    if (usual := _FOR_HEAD.get()) is None:
        return normed
    usual.append(normed)
    return Ops().normalize(hidden_states, head_norm(spec, norm))


def _head_projection(module: Any, dtype: torch.dtype) -> Projection:
    return Projection(module.weight.to(dtype), None if module.bias is None else module.bias.to(dtype))


@torch.compiler.disable
def lm_head_forward(module: Any, cap: float | None, x: torch.Tensor) -> torch.Tensor:
    """The decoder has applied the final norm, which gives the same bits as one that `linear` fuses."""
    if (scoring := SCORING.get()) is not None:
        return scoring.run(x, module.weight.to(x.dtype), cap)
    return cap_logits(head(x, None, _head_projection(module, x.dtype), Ops()), cap)


@torch.compiler.disable
def classifier_forward(module: Any, x: torch.Tensor) -> torch.Tensor:
    return Ops().project(x, _head_projection(module, x.dtype))
