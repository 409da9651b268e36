"""The models and the calls that cannot have the same bits, each refused by name."""

from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import cache_utils
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
)

from samebits.checkpoint.wrappers import Unwrapped, is_checkpointing, is_lora, is_sharded, unwrap
from samebits.integrations.transformers.marks import ATTRIBUTE, FUSED, NAME, Mark
from samebits.operands import HALVES
from samebits.ops.launch import target_of

# transformers leaves hooks of its own on attention modules, for `output_attentions`, which is refused.
_RECORDERS = "transformers.utils.output_capturing"
# The modules of a multimodal model that text never reaches.
UNUSED = ("vision_tower", "multi_modal_projector", "visual", "audio_tower", "embed_vision", "embed_audio")
# The attributes by which transformers' own modules drop or jitter their inputs in training.
NOISE_OPTIONS = ("attention_dropout", "jitter_noise")
# Later versions of transformers give a layer that reads another's cache a `DummyLayer`.
_LAYERS = (
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
    getattr(cache_utils, "DummyLayer", None),
)


def is_used(path: str) -> bool:
    return set(UNUSED).isdisjoint(path.split("."))


def members(model: nn.Module) -> Iterator[tuple[str, Unwrapped]]:
    """Each module that text goes through, by its path, with the wrappers that are round it."""
    pending = [("", unwrap(model))]
    for path, found in pending:
        yield path or type(model).__name__, found
        children = found.module.named_children()
        pending += [(f"{path}.{name}".lstrip("."), unwrap(x)) for name, x in children if name not in UNUSED]


def half_type(*tensors: torch.Tensor) -> torch.dtype:
    """The type that a model runs in: that of the first of these that is 16-bit, or else that of autocast."""
    for tensor in tensors:
        if tensor.dtype in HALVES:
            return tensor.dtype
    device_type = tensors[0].device.type
    if torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    raise TypeError(
        f"the embedding is {tensors[-1].dtype}; a patched model must be bfloat16 or float16, or have float32 "
        "master weights and run under torch.autocast"
    )


def check_parameters(model: nn.Module) -> None:
    used = [(name, parameter) for name, parameter in model.named_parameters() if is_used(name)]
    device, sharded = used[0][1].device, any(map(is_sharded, model.modules()))
    half = next((x.dtype for _, x in used if x.dim() > 1 and x.dtype in HALVES), torch.bfloat16)
    for name, parameter in used:
        if type(parameter) is not nn.Parameter and not (sharded and hasattr(parameter, "full_tensor")):
            raise TypeError(
                f"{name} is a {type(parameter).__name__}; quantised weights are not implemented, nor any "
                "sharding but FSDP2's"
            )
        if parameter.device != device:
            raise ValueError(f"{name} is on {parameter.device}; all weights must be on {device}")
        if parameter.dim() > 1 and parameter.dtype not in (half, torch.float32):
            raise TypeError(f"{name} is {parameter.dtype}; all matrices must be {half} or torch.float32")
    target_of(device)


def check_no_dropout(name: str, module: nn.Module) -> None:
    """Whether or not the module is in training mode."""
    own = vars(module)
    for option in ("p",) if isinstance(module, nn.Dropout) else NOISE_OPTIONS:
        if own.get(option):
            raise ValueError(
                f"{name} has dropout or noise in training ({option} is {own[option]}), which would change "
                "the log-probabilities; set that option to 0 in the model's or LoRA's config"
            )


def _check_hooks(name: str, module: nn.Module, fault: str) -> None:
    for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
        origin = getattr(hook, "__module__", None) or ""
        of_fsdp = origin.startswith("torch.distributed.fsdp")
        if of_fsdp and fault == FUSED:
            raise ValueError(f"{name} is sharded on its own, which {fault}; shard whole layers")
        if origin != _RECORDERS and not of_fsdp:
            advice = "; hook the layer or its router instead" if fault == FUSED else ""
            raise ValueError(f"{name} has a hook, which {fault}{advice}")


def check_state(name: str, module: nn.Module, hook_fault: str | None, any_forward: bool = False) -> None:
    """What a module must not have been given, before `patch` or since. `name` may be a path."""
    own = module.__dict__
    if own["training"]:
        check_no_dropout(name, module)
    mark = own.get(ATTRIBUTE)
    if own.get("forward") is not (mark and mark.forward) and not any_forward:
        if "quantization_scheme" in own:
            raise TypeError(f"{name} is quantised by compressed-tensors, which only samebits.LLM implements")
        raise ValueError(
            f"{name} has had its forward replaced, as by a device map with offloading or by hub kernels "
            "(load with use_kernels=False); samebits cannot answer for its bits"
        )
    if hook_fault and (own["_forward_hooks"] or own["_forward_pre_hooks"]):
        _check_hooks(name, module, hook_fault)


def check_wrappers(name: str, wrappers: Iterable[Any], mark: Mark) -> None:
    """`mark` is that of the module inside them."""
    for wrapper in wrappers:
        if is_checkpointing(wrapper) and mark.in_layer:
            raise ValueError(f"{name} is checkpointed on its own, which {FUSED}; checkpoint whole layers")
        if is_lora(wrapper):
            if not mark.in_layer:
                raise ValueError(f"{name} has a LoRA adapter, which only the decoder's layers may have")
            check_state(name, wrapper, FUSED)
            for adapter in filter(wrapper.lora_A.__contains__, wrapper.active_adapters):
                for part in ("lora_A", "lora_B", "lora_dropout"):
                    check_state(f"{name}.{part}", wrapper._modules[part][adapter], FUSED)


def refuse_attention(module: nn.Module, *args: Any, **options: Any) -> NoReturn:
    """Our entry in `AttentionInterface`, which only selects our masks. A patched layer never calls it."""
    raise ValueError(
        f"{type(module).__name__} is set to the {NAME!r} implementation and is not patched; "
        "call samebits.integrations.transformers.patch(model), or choose another implementation"
    )


def check_unchanged(model: Any) -> bool:
    """Returns whether any module is in a wrapper. This runs on every pass, so it builds no paths."""
    pending, wrapped = [(type(model).__name__, model)], False
    for name, module in pending:
        if module is None or name in UNUSED:
            continue
        own = module.__dict__
        if ATTRIBUTE not in own:
            module, _, wrappers = unwrap(module)
            if ATTRIBUTE not in (own := module.__dict__):
                raise ValueError(
                    f"{name}, of type {type(module).__name__}, was added after patch; call patch again"
                )
            check_wrappers(name, wrappers, own[ATTRIBUTE])
            wrapped = True
        # Trainers wrap the outermost forward, for autocast.
        check_state(name, module, own[ATTRIBUTE].hook_fault, module is model)
        if children := own["_modules"]:
            pending += children.items()
    if (chosen := model.config._attn_implementation) != NAME:
        raise ValueError(f"the attention implementation was changed to {chosen!r}; call patch again")
    return wrapped


def check_cache(cache: Any) -> None:
    if cache is None:
        return
    strangers = [layer for layer in getattr(cache, "layers", ()) if type(layer) not in _LAYERS]
    if type(cache) is not DynamicCache or strangers:
        holding = f" that holds a {type(strangers[0]).__name__}" if strangers else ""
        raise TypeError(f"the cache is a {type(cache).__name__}{holding}; it must be a plain DynamicCache")


def check_options(config: Any, arguments: dict[str, Any]) -> None:
    """The decoder's keywords, other than its cache."""
    if arguments.get("output_attentions", config.output_attentions):
        raise ValueError("output_attentions is set; attention weights are never stored, so it must be False")
    if getattr(config, "enable_moe_block", False) and arguments.get("output_router_logits"):
        raise ValueError("output_router_logits is set, which is not implemented for Gemma 4")
    if False in (arguments.get("is_causal"), getattr(config, "is_causal", True)):
        raise ValueError("is_causal is False; only causal attention is implemented")
    mask = arguments.get("attention_mask")
    if mask is not None and not (isinstance(mask, torch.Tensor) and mask.dim() == 2):
        got = (
            f"has {mask.dim()} dimensions"
            if isinstance(mask, torch.Tensor)
            else f"is a {type(mask).__name__}"
        )
        raise ValueError(f"attention_mask {got}; it must be a padding mask [batch, tokens], not a custom one")
