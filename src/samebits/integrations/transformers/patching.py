"""`patch`: decide what each module will do, and only then change the model."""

import copy
import inspect
import warnings
from functools import partial
from typing import Any, TypeVar

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from samebits.checkpoint.config import read_names
from samebits.checkpoint.families import FAMILIES
from samebits.checkpoint.names import Names
from samebits.checkpoint.options import need_option
from samebits.integrations.transformers import decoder, refusals
from samebits.integrations.transformers.marks import ATTRIBUTE, NAME, Mark
from samebits.integrations.transformers.masks import make_layout
from samebits.integrations.transformers.mixture import (
    Llama4Routes,
    ModuleMixture,
    call_router,
    router_forward,
)
from samebits.integrations.transformers.weights import as_held
from samebits.models.layers.mixture import MixtureSpec, Routes

Model = TypeVar("Model", bound=nn.Module)

# How the names of a family's classes end. The block that holds its experts is known by that attribute.
_ENDINGS = (
    *("ForCausalLM", "ForSequenceClassification", "Model", "DecoderLayer", "RotaryEmbedding"),
    *("Attention", "L2Norm", "RMSNorm", "MLP", "Router", "Experts"),
)
_PLAIN = (nn.Linear, nn.Embedding, nn.ModuleList, nn.SiLU)
_FUSED = "would never run, since a patched layer runs as one block; hook the layer or its router instead"
_RESCALED = "would see rescaled hidden states; use output_hidden_states, which has the model's own scale"


def _check_class(name: str, module: nn.Module, family: str) -> None:
    kind, package = type(module), family.removesuffix("_text")
    if kind in _PLAIN or kind.__module__ == "transformers.activations":
        return
    in_family = kind.__module__ == f"transformers.models.{package}.modeling_{package}"
    if not (in_family and (kind.__name__.endswith(_ENDINGS) or hasattr(module, "experts"))):
        raise TypeError(
            f"{name} is a {kind.__module__}.{kind.__name__}, which is not implemented; a patched model has "
            "only transformers' plain modules, with none quantised, adapted or subclassed"
        )


def _plan_layer(layer: nn.Module, number: int, names: Names) -> decoder.LayerPlan:
    spec = names.spec.layers[number]
    if isinstance(spec.mlp, MixtureSpec):
        spec = spec._replace(mlp=ModuleMixture(**vars(spec.mlp)))
    return decoder.LayerPlan(number, spec, as_held(layer, names.layer(number)), names.spec.norm_eps)


def _mark_layer(layer: nn.Module, plan: decoder.LayerPlan, family: str) -> dict[nn.Module, Mark]:
    """The marks of the modules inside a layer."""
    marks = {}
    for module in layer.modules():
        if type(module).__name__.endswith("Router"):
            assert isinstance(plan.spec.mlp, MixtureSpec)
            record = Llama4Routes if family == "llama4_text" else Routes
            marks[module] = Mark(partial(router_forward, module, plan.spec.mlp, record), None)
        elif family == "llama4_text" and hasattr(module, "experts"):
            marks[module] = Mark(partial(call_router, module), _FUSED)
        else:
            marks[module] = Mark(None, _FUSED)
    return marks


def _mark(model: Any, body: Any, names: Names, plans: list[decoder.LayerPlan]) -> dict[nn.Module, Mark]:
    """What each module of `model`, whose decoder is `body`, does once it is patched."""
    spec = names.spec
    marks = dict.fromkeys(model.modules(), Mark(None, None))
    stream_fault = _RESCALED if decoder.is_rescaled(spec) else None
    marks[body] = Mark(partial(decoder.decoder_forward, body, model, spec), None)
    marks[body.rotary_emb] = Mark(partial(decoder.rotary_forward, body.rotary_emb), _FUSED)
    marks[body.norm] = Mark(partial(decoder.final_norm_forward, body.norm, spec), stream_fault)
    for layer, plan in zip(body.layers, plans, strict=True):
        marks |= _mark_layer(layer, plan, model.config.model_type)
        marks[layer] = Mark(partial(decoder.layer_forward, layer, plan), stream_fault)
    for name, child in model.named_children():
        if isinstance(child, nn.Linear):
            forward = decoder.lm_head_forward if name == "lm_head" else decoder.classifier_forward
            marks[child] = Mark(partial(forward, child), None)
    if spec.logit_scale != 1 and hasattr(model, "lm_head"):
        rescaled: Any = partial(decoder.rescaled_lm_forward, model)
        # `generate` chooses the arguments that it passes by this signature.
        rescaled.__signature__ = inspect.signature(type(model).forward.__get__(model))
        marks[model] = Mark(rescaled, None)
        for module in (body, model.lm_head):
            marks[module] = marks[module]._replace(hook_fault=_RESCALED)
    return marks


def patch(model: Model) -> Model:
    """Run `model` on the layers that `samebits.LLM` runs, so that its logits have the same bits as `LLM`'s.

    The model is changed in place and returned, or is refused and left as it was. Its parameters keep their
    names and values, but those that run as one matrix, such as a layer's Q, K and V, move into one storage.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model is a {type(model).__name__}; it must be a transformers.PreTrainedModel")
    shared, family = model.config, model.config.model_type
    need_option("model_type", family, FAMILIES)
    names = read_names(shared.to_dict() | {"architectures": None})
    modules = [(path or type(model).__name__, module) for path, module in model.named_modules()]
    for name, module in modules:
        _check_class(name, module, family)
    body: Any = next(module for _, module in modules if type(module).__name__.endswith("Model"))
    if len(body.layers) != len(names.spec.layers):
        raise ValueError(
            f"the model has {len(body.layers)} layers; it must have num_hidden_layers, "
            f"{len(names.spec.layers)}"
        )
    plans = [_plan_layer(layer, number, names) for number, layer in enumerate(body.layers)]
    marks = _mark(model, body, names, plans)
    for name, module in modules:
        refusals.check_state(name, module, marks[module].hook_fault)
    refusals.check_parameters(model)
    if any(layout.interleaved for layout in names.layouts):
        warnings.warn(
            f"{family} interleaves its gate and up columns, so each pass copies the experts that it runs; "
            "samebits.LLM does not",
            stacklevel=2,
        )

    # With the kernels package, transformers turns hub kernels on at loading. Each switch between `train` and
    # `eval` would then choose forward passes again, and drop ours.
    for module in marks:
        if isinstance(module, PreTrainedModel) and module.use_kernels:
            module.use_kernels = False

    AttentionInterface.register(NAME, refusals.refuse_attention)
    AttentionMaskInterface.register(NAME, make_layout)
    # Models that were built from one config object share it.
    config = copy.deepcopy(shared)
    config._attn_implementation = NAME
    for module, mark in marks.items():
        if vars(module).get("config") is shared:
            vars(module)["config"] = config
        if mark.forward is not None:
            module.forward = mark.forward
        vars(module)[ATTRIBUTE] = mark
    # The embeddings are scaled before transformers' code sees them.
    if hasattr(body, "embedding_multiplier"):
        body.embedding_multiplier = 1
    # Reading a layer's weights moves them into their storages.
    for layer, plan in zip(body.layers, plans, strict=True):
        plan.weights(layer, body.embed_tokens.weight.dtype)
    return model
