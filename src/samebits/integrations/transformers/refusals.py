"""The models and the calls that cannot have the same bits, each refused by name."""

from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import nn
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from samebits.integrations.transformers.marks import ATTRIBUTE, NAME
from samebits.operands import HALVES
from samebits.ops.launch import target_of

# transformers leaves hooks of its own on attention modules, for `output_attentions`, which is refused.
_RECORDERS = "transformers.utils.output_capturing"
_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


def need_no_gradient(named: Iterable[tuple[str, torch.Tensor | None]]) -> None:
    for name, tensor in named:
        if tensor is not None and tensor.requires_grad:
            raise RuntimeError(
                f"{name} needs a gradient, and a patched model has no backward pass; "
                "call it under torch.no_grad() or torch.inference_mode()"
            )


def _need_half(name: str, weight: torch.Tensor) -> None:
    if weight.dtype not in HALVES:
        raise TypeError(f"{name} is {weight.dtype}; a patched model must be bfloat16 or float16")


def check_parameters(model: nn.Module) -> None:
    first = next(model.parameters())
    for name, parameter in model.named_parameters():
        if type(parameter) is not nn.Parameter:
            raise TypeError(
                f"{name} is a {type(parameter).__name__}; quantised and sharded weights are not implemented"
            )
        if parameter.device != first.device:
            raise ValueError(f"{name} is on {parameter.device}; all weights must be on {first.device}")
        # transformers may keep DeepSeek's router in float32.
        is_wide_router = name.endswith(".gate.weight") and parameter.dtype == torch.float32
        if parameter.dim() > 1 and not is_wide_router:
            _need_half(name, parameter)
            if parameter.dtype != first.dtype:
                raise TypeError(f"{name} is {parameter.dtype}; all matrices must be {first.dtype}")
    target_of(first.device)


def check_state(name: str, module: nn.Module, hook_fault: str | None) -> None:
    """What a module must not have been given, before `patch` or since. `name` may be a path."""
    own = vars(module)
    if own["training"]:
        raise RuntimeError(f"{name} is in training mode, which is not implemented; call model.eval()")
    mark = own.get(ATTRIBUTE)
    if own.get("forward") is not (mark and mark.forward):
        if "quantization_scheme" in own:
            raise TypeError(f"{name} is quantised by compressed-tensors, which only samebits.LLM implements")
        raise ValueError(
            f"{name} has had its forward replaced, as by a device map with offloading or by hub kernels "
            "(load with use_kernels=False); samebits cannot answer for its bits"
        )
    if hook_fault and (own["_forward_hooks"] or own["_forward_pre_hooks"]):
        hooks = (*own["_forward_hooks"].values(), *own["_forward_pre_hooks"].values())
        if any(getattr(hook, "__module__", None) != _RECORDERS for hook in hooks):
            raise ValueError(f"{name} has a hook, which {hook_fault}")


def refuse_attention(module: nn.Module, *args: Any, **options: Any) -> NoReturn:
    """Our entry in `AttentionInterface`, which only selects our masks. A patched layer never calls it."""
    raise ValueError(
        f"{type(module).__name__} is set to the {NAME!r} implementation and is not patched; "
        "call samebits.integrations.transformers.patch(model), or choose another implementation"
    )


def check_unchanged(model: Any) -> None:
    """This runs on every pass, so it walks the modules without building their paths."""
    pending = [(type(model).__name__, model)]
    for name, module in pending:
        if module is None:
            continue
        if ATTRIBUTE not in vars(module):
            raise ValueError(
                f"{name}, of type {type(module).__name__}, was added after patch; call patch again"
            )
        check_state(name, module, vars(module)[ATTRIBUTE].hook_fault)
        pending += module._modules.items()
    _need_half("the embedding", model.get_input_embeddings().weight)
    if (chosen := model.config._attn_implementation) != NAME:
        raise ValueError(f"the attention implementation was changed to {chosen!r}; call patch again")


def check_cache(cache: Any) -> None:
    if cache is None:
        return
    strangers = [layer for layer in getattr(cache, "layers", ()) if type(layer) not in _LAYERS]
    if type(cache) is not DynamicCache or strangers:
        holding = f" that holds a {type(strangers[0]).__name__}" if strangers else ""
        raise TypeError(f"the cache is a {type(cache).__name__}{holding}; it must be a plain DynamicCache")


def check_options(config: Any, arguments: dict[str, Any], cache: Any) -> None:
    """The decoder's keywords, other than its cache."""
    if arguments.get("output_attentions", config.output_attentions):
        raise ValueError("output_attentions is set; attention weights are never stored, so it must be False")
    if False in (arguments.get("is_causal"), getattr(config, "is_causal", True)):
        raise ValueError("is_causal is False; only causal attention is implemented")
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    if mask is not None and not (isinstance(mask, torch.Tensor) and mask.dim() == 2):
        got = (
            f"has {mask.dim()} dimensions"
            if isinstance(mask, torch.Tensor)
            else f"is a {type(mask).__name__}"
        )
        raise ValueError(f"attention_mask {got}; it must be a padding mask [batch, tokens], not a custom one")
    # With neither a mask nor a cache, transformers takes a jump in positions for the start of a sequence.
    jumps = mask is None and cache is None and positions is not None and (positions.diff() != 1).any()
    if jumps or arguments.get("cu_seq_lens_q") is not None:
        raise ValueError(
            f"{'position_ids' if jumps else 'cu_seq_lens_q'} packs several sequences in a row, which is not "
            "implemented; give each its own row"
        )
