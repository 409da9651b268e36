"""The way into a patched decoder: its checks, and positions that padding does not shift."""

import inspect
from typing import Any

import torch

from samebits.integrations.transformers import refusals
from samebits.integrations.transformers.attention import cache_in


# Compiled, the arithmetic that is left to torch would round at other places for some shapes.
@torch.compiler.disable
def decoder_forward(decoder: Any, model: Any, /, *args: Any, **arguments: Any) -> Any:
    """transformers' own forward pass of `decoder`, which is `model` or the body of it."""
    forward = type(decoder).forward
    if args:
        _, *named = inspect.signature(forward).bind_partial(decoder, *args).arguments.items()
        arguments = dict(**dict(named), **arguments)
    cache, embeds = cache_in(arguments), arguments.get("inputs_embeds")
    refusals.check_unchanged(model)
    refusals.check_cache(cache)
    refusals.check_options(decoder.config, arguments, cache)
    if torch.is_grad_enabled():
        refusals.need_no_gradient([("inputs_embeds", embeds), *model.named_parameters()])

    mask, tokens = arguments.get("attention_mask"), arguments.get("input_ids") if embeds is None else embeds
    if arguments.get("position_ids") is None and mask is not None and tokens is not None:
        counts = mask.to(tokens.device, torch.bool).cumsum(1)
        arguments["position_ids"] = (counts[:, -tokens.shape[1] :] - 1).clamp(min=0)
    return forward(decoder, **arguments)
