"""What PEFT, FSDP and activation checkpointing put round a model's modules.

They are known by their classes' names, so that none of those libraries is imported here.
"""

from typing import Any, NamedTuple

from torch import nn

from samebits.checkpoint.lora import Adapter

_LORA, _LORA_ON_PARAMETER = "peft.tuners.lora.layer.Linear", "peft.tuners.lora.layer.ParamWrapper"
_TRAINED_COPY = "peft.utils.other.ModulesToSaveWrapper"
_CHECKPOINTING = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"


class Unwrapped(NamedTuple):
    module: Any  # the module that holds the parameters
    adapters: dict[str, tuple[Adapter, ...]]  # those that are active, by the name of the parameter
    wrappers: tuple[Any, ...] = ()  # from the outermost inwards


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP was applied to it, or to a module that holds it. transformers reads the same mark."""
    return "_is_fsdp_managed_module" in vars(module)


def class_of(module: nn.Module) -> type:
    """`fully_shard` gives a module a class of its own, which derives from this one."""
    return next(kind for kind in type(module).__mro__ if not kind.__name__.startswith("FSDP"))


def is_lora(module: nn.Module) -> bool:
    return _class_path(module) in (_LORA, _LORA_ON_PARAMETER)


def is_checkpointing(module: nn.Module) -> bool:
    return _class_path(module).startswith(_CHECKPOINTING)


def copies_in(wrapper: Any) -> list[nn.Module]:
    """The modules among which a wrapper switches, if it is that of PEFT's `modules_to_save`."""
    if _class_path(wrapper) != _TRAINED_COPY:
        return []
    return [wrapper.original_module, *wrapper.modules_to_save.values()]


def _class_path(module: nn.Module) -> str:
    kind = class_of(module)
    return f"{kind.__module__}.{kind.__name__}"


def unwrap(module: Any) -> Unwrapped:
    adapters: dict[str, tuple[Adapter, ...]] = {}
    wrappers: tuple[Any, ...] = ()
    while True:
        path = _class_path(module)
        if is_checkpointing(module):
            inner = module._checkpoint_wrapped_module
        elif path == _TRAINED_COPY:
            active = [name for name in module.active_adapters if name in module.modules_to_save]
            in_use = active and not module.disable_adapters
            inner = module.modules_to_save[active[0]] if in_use else module.original_module
        elif is_lora(module):
            inner, parameter = module.base_layer, getattr(module, "parameter_name", "weight")
            adapters[parameter] = (*_active_adapters(module), *adapters.get(parameter, ()))
        elif path.startswith("peft."):
            raise TypeError(
                f"the model has a {path}, which is not implemented; of PEFT's methods, only LoRA on linear "
                "layers and experts is, with modules_to_save"
            )
        else:
            return Unwrapped(module, adapters, wrappers)
        module, wrappers = inner, (*wrappers, module)


def _active_adapters(layer: Any) -> list[Adapter]:
    """Those that PEFT's own forward pass would add to the base layer's weight."""
    if layer.disable_adapters and layer.merged:
        layer.unmerge()
    if layer.disable_adapters or layer.merged:
        return []
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    for name in names:
        if name in layer.lora_variant or layer.lora_bias[name]:
            feature = type(layer.lora_variant[name]).__name__ if name in layer.lora_variant else "lora_bias"
            raise ValueError(f"the adapter {name!r} uses {feature}; only plain LoRA is implemented")
    transposed = _class_path(layer) == _LORA_ON_PARAMETER and not layer._did_swap_in_out_features
    return [
        Adapter(layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name], transposed)
        for name in names
    ]
