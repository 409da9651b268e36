"""`patch`: decide what each module will do, and only then change the model."""

import copy
import inspect
import warnings
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from samebits.checkpoint.config import read_names
from samebits.checkpoint.families import FAMILIES
from samebits.checkpoint.live_tensors import pretrained_in
from samebits.checkpoint.names import Names
from samebits.checkpoint.options import need_option
from samebits.checkpoint.wrappers import Unwrapped, class_of, copies_in, is_sharded, unwrap
from samebits.integrations.transformers import decoder, refusals
from samebits.integrations.transformers.marks import ATTRIBUTE, FUSED, NAME, RESCALED, Mark
from samebits.integrations.transformers.masks import make_layout
from samebits.integrations.transformers.mixture import (
    Llama4Routes,
    ModuleMixture,
    call_router,
    router_forward,
)
from samebits.integrations.transformers.weights import as_held
from samebits.models.layers.mixture import MixtureSpec, Routes
from samebits.operands import HALVES

Model = TypeVar("Model", bound=nn.Module)

# How the names of a family's classes end. The block that holds its experts is known by that attribute.
_ENDINGS = (
    *("ForCausalLM", "ForConditionalGeneration", "ForSequenceClassification", "Model", "DecoderLayer"),
    *("ScaledWordEmbedding", "RotaryEmbedding", "Attention", "L2Norm", "RMSNorm", "MLP", "Router", "Experts"),
    *("GatedDeltaNet", "RMSNormGated"),
)
_PLAIN = (nn.Linear, nn.Conv1d, nn.Embedding, nn.ModuleList, nn.SiLU, nn.Dropout)


def _check_class(name: str, module: nn.Module, families: set[str]) -> None:
    kind, packages = class_of(module), [family.removesuffix("_text") for family in families]
    if kind in _PLAIN or kind.__module__ == "transformers.activations":
        return
    in_family = kind.__module__ in [f"transformers.models.{p}.modeling_{p}" for p in packages]
    if not (in_family and (kind.__name__.endswith(_ENDINGS) or hasattr(module, "experts"))):
        raise TypeError(
            f"{name} is a {kind.__module__}.{kind.__name__}, which is not implemented; a patched model has "
            "only transformers' plain modules, with none quantised, subclassed or adapted except by LoRA"
        )


def _plan_layer(layer: nn.Module, number: int, names: Names) -> decoder.LayerPlan:
    spec = names.spec.layers[number]
    if isinstance(spec.mlp, MixtureSpec):
        spec = spec._replace(mlp=ModuleMixture(**vars(spec.mlp)))
    return decoder.LayerPlan(number, spec, as_held(layer, names.layer(number)), names.spec.norm_eps)


def _mark_layer(layer: nn.Module, plan: decoder.LayerPlan, family: str) -> dict[nn.Module, Mark]:
    """The marks of the modules inside a layer."""
    marks = {}
    for _, (module, _, _) in refusals.members(layer):
        if class_of(module).__name__.endswith("Router") and isinstance(plan.spec.mlp, MixtureSpec):
            record = Llama4Routes if family == "llama4_text" else Routes
            marks[module] = Mark(partial(router_forward, module, plan.spec.mlp, record), None, True)
        elif family == "llama4_text" and hasattr(module, "experts"):
            marks[module] = Mark(partial(call_router, module), FUSED, True)
        else:
            marks[module] = Mark(None, FUSED, True)
    return marks


def _mark(model: Any, body: Any, names: Names, plans: dict[Any, decoder.LayerPlan]) -> dict[nn.Module, Mark]:
    """What each module of `model`, whose decoder is `body`, does once it is patched."""
    spec = names.spec
    marks = {found.module: Mark(None, None) for _, found in refusals.members(model)}

    def mark(wrapped: nn.Module, forward: Any, *args: Any, hook_fault: str | None = None) -> None:
        module = unwrap(wrapped).module
        marks[module] = Mark(partial(forward, module, *args), hook_fault)

    stream_fault = RESCALED if decoder.is_rescaled(spec) else None
    has_head = hasattr(model, "lm_head")
    head_fault = RESCALED if has_head and spec.logit_scale != 1 else None
    mark(body, decoder.decoder_forward, model, spec, hook_fault=head_fault)
    mark(body.rotary_emb, decoder.rotary_forward, hook_fault=FUSED)
    mark(body.norm, decoder.final_norm_forward, spec, names.final_norm(), hook_fault=stream_fault)
    if spec.lookup_scale != 1:
        mark(body.embed_tokens, decoder.scaled_embedding_forward, spec.lookup_scale)
    if spec.per_layer_width:
        mark(body.embed_tokens_per_layer, decoder.scaled_embedding_forward, spec.per_layer_width**0.5)
    if names.prefix:
        mark(model.base_model, decoder.multimodal_forward)
    for layer, plan in plans.items():
        marks |= _mark_layer(layer, plan, model.config.model_type)
        mark(layer, decoder.layer_forward, plan, hook_fault=stream_fault)
    for name, child in model.named_children():
        if name == "lm_head":
            mark(child, decoder.lm_head_forward, spec.logit_cap, hook_fault=head_fault)
        elif isinstance(unwrap(child).module, nn.Linear):
            mark(child, decoder.classifier_forward)
    if has_head and (spec.logit_scale != 1 or spec.logit_cap):
        mark(model, decoder.rescaled_lm_forward)
        rescaled: Any = marks[model].forward
        # `generate` chooses the arguments that it passes by this signature.
        rescaled.__signature__ = inspect.signature(type(model).forward.__get__(model))
    return marks


def _mark_copies(members: list[tuple[str, Unwrapped]], marks: dict[nn.Module, Mark]) -> None:
    """PEFT may switch between a module and its trained copies, so each does what the one in use does."""
    for _, (active, _, wrappers) in members:
        for other in (other for wrapper in wrappers for other in copies_in(wrapper)):
            for module, twin in zip(active.modules(), other.modules(), strict=True):
                forward: Any = marks[module].forward
                rebound = forward and partial(forward.func, twin, *forward.args[1:])
                marks[twin] = marks[module]._replace(forward=rebound)


def patch(model: Model) -> Model:
    """Run `model` on the layers that `samebits.LLM` runs, so that its logits have the same bits as `LLM`'s.

    The model is changed in place and returned, or is refused and left as it was. Its parameters keep their
    names and values, but those that run as one matrix, such as a layer's Q, K and V, move into one storage.
    It can be trained, and PEFT, DDP and FSDP2 may wrap it before this call or after.
    """
    _patch(pretrained_in(model))
    return model


def _patch(model: Any) -> None:
    shared, family = model.config, model.config.model_type
    need_option("model_type", family, [*FAMILIES, "gemma3", "gemma4", "mistral3", "qwen3_5", "qwen3_5_moe"])
    names = read_names(shared.to_dict() | {"architectures": None})
    members = list(refusals.members(model))
    for name, found in members:
        _check_class(name, found.module, {family, shared.get_text_config().model_type})
    body = next(found.module for _, found in members if hasattr(found.module, "layers"))
    if len(body.layers) != len(names.spec.layers):
        raise ValueError(
            f"the model has {len(body.layers)} layers; it must have num_hidden_layers, "
            f"{len(names.spec.layers)}"
        )
    layers = [unwrap(layer).module for layer in body.layers]
    plans = {layer: _plan_layer(layer, number, names) for number, layer in enumerate(layers)}
    marks = _mark(model, body, names, plans)
    _mark_copies(members, marks)
    for name, (module, _, wrappers) in members:
        refusals.check_state(
            name, module, marks[module].hook_fault, module is model and "forward" not in vars(model)
        )
        refusals.check_wrappers(name, wrappers, marks[module])
    refusals.check_parameters(model)
    if any(layout.interleaved for layout in names.layouts):
        warnings.warn(
            f"{family} interleaves its gate and up columns, so each pass copies the experts that it runs; "
            "samebits.LLM does not",
            stacklevel=3,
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
        elif vars(module).get("config") is shared.get_text_config():
            vars(module)["config"] = config.get_text_config()
        if mark.forward is not None:
            module.forward = mark.forward
        vars(module)[ATTRIBUTE] = mark
    # The embeddings are scaled before transformers' code sees them.
    if hasattr(body, "embedding_multiplier"):
        body.embedding_multiplier = 1
    if hasattr(body, "project_per_layer_inputs"):
        body.project_per_layer_inputs = decoder.no_per_layer_inputs
        body._maybe_slice_kv_shared_inputs = decoder.keep_every_token
    # Reading a layer's weights moves them into their storages.
    dtype = body.embed_tokens.weight.dtype
    if dtype in HALVES and not any(found.wrappers or is_sharded(found.module) for _, found in members):
        with torch.no_grad():
            for layer, plan in plans.items():
                plan.weights(layer, dtype, copies=False)
