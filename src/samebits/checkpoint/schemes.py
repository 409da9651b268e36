"""How each module of a quantised checkpoint is stored, from the config of any of the formats."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from transformers.quantizers.quantizers_utils import should_convert_module

from samebits.checkpoint.names import Names
from samebits.checkpoint.options import need_option
from samebits.cpu.quantize import GROUP

BLOCK_COLUMNS = (32, 64, 128)
FINE_GRAINED_SCALE = "weight_scale_inv"


class Scheme(NamedTuple):
    weights: str | tuple[int, int]  # what shares a scale: the "tensor", a "row", or a block of this shape
    inputs: str | None  # "static", "token" or "group"; None leaves them 16-bit
    weight_scale: str = "weight_scale"  # the names of the scales within a module
    input_scale: str = "input_scale"


MXFP4 = Scheme("mxfp4", None)  # the one scheme that is not FP8

# A module's scheme, or None if it is not quantised.
Lookup = Callable[[str], Scheme | None]


def _block(name: str, shape: list[int]) -> tuple[int, int]:
    if len(shape) != 2 or not isinstance(shape[0], int) or shape[0] < 1:
        raise ValueError(f"the config's {name} is {shape}; it must be [rows, columns]")
    need_option(f"{name} width", shape[1], BLOCK_COLUMNS)
    return shape[0], shape[1]


def _fine_grained(config: dict[str, Any]) -> Lookup:
    need_option("fmt", config.get("fmt"), ("e4m3", None))
    need_option("scale_fmt", config.get("scale_fmt"), ("float", None))
    need_option("modules_to_convert", config.get("modules_to_convert") or None, [None])
    inputs, size = config.get("activation_scheme", "dynamic"), config.get("weight_block_size", [128, 128])
    need_option("activation_scheme", inputs, ("dynamic", "static"))
    weights = "tensor" if size is None else _block("weight_block_size", size)
    if inputs == "dynamic":
        # In this format an input has one scale for each block's width, or for the whole row.
        need_option("weight_block_size width, with dynamic inputs,", size and size[1], (GROUP, None))
        inputs = "group" if size else "token"
    scheme = Scheme(weights, inputs, FINE_GRAINED_SCALE, "activation_scale")
    skipped = config.get("modules_to_not_convert") or config.get("ignored_layers")
    return lambda module: scheme if should_convert_module(module, skipped) else None


def _strategy(name: str, arguments: dict[str, Any]) -> str:
    """The strategy of a compressed-tensors `weights` or `input_activations` entry, which must be FP8."""
    need_option(f"{name}.type", arguments.get("type", "int"), ["float"])
    need_option(f"{name}.num_bits", arguments.get("num_bits", 8), [8])
    need_option(f"{name}.symmetric", arguments.get("symmetric", True), [True])
    for option in ("actorder", "sub_block_structure"):
        need_option(f"{name}.{option}", arguments.get(option) or None, [None])
    size = arguments.get("group_size")
    return arguments.get("strategy") or {None: "tensor", -1: "channel"}.get(size, "group")


def _group_weights(arguments: dict[str, Any]) -> str | tuple[int, int]:
    strategy = _strategy("weights", arguments)
    need_option("weights.strategy", strategy, ("tensor", "channel", "group", "block"))
    need_option("weights.dynamic", arguments.get("dynamic", False), [False])
    if strategy == "block":
        return _block("weights.block_structure", arguments["block_structure"])
    if strategy == "group":
        return _block("weights.group_size", [1, arguments["group_size"]])
    return "row" if strategy == "channel" else "tensor"


def _group_inputs(arguments: dict[str, Any] | None) -> str | None:
    if arguments is None:
        return None
    strategy = _strategy("input_activations", arguments)
    if not arguments.get("dynamic"):
        need_option("static input_activations.strategy", strategy, ["tensor"])
        return "static"
    # A dynamic scale for the whole tensor would depend on a token's batch mates.
    need_option("dynamic input_activations.strategy", strategy, ("token", "group"))
    if strategy == "group":
        need_option("input_activations.group_size", arguments.get("group_size"), [GROUP])
    return strategy


def _matches(module: str, target: str) -> bool:
    if target.startswith("re:"):
        return re.match(target.removeprefix("re:"), module) is not None
    return target in (module, "Linear")


def _compressed_tensors(config: dict[str, Any]) -> Lookup:
    need_option("sparsity_config", (config.get("sparsity_config") or {}).get("format"), ("dense", None))
    for option in ("transform_config", "moe_sparsity_config"):
        need_option(option, config.get(option) or None, [None])
    schemes: dict[str, Scheme] = {}
    for group in (config.get("config_groups") or {}).values():
        stored_as = group.get("format") or config.get("format")
        need_option("quantisation format", stored_as, ("float-quantized", "naive-quantized"))
        need_option("output_activations", group.get("output_activations"), [None])
        scheme = Scheme(_group_weights(group["weights"]), _group_inputs(group.get("input_activations")))
        schemes |= dict.fromkeys(group["targets"], scheme)
    # A module's own name outranks a regular expression, and that outranks its class.
    targets = sorted(schemes, key=lambda target: (target == "Linear", target.startswith("re:"), target))

    def lookup(module: str) -> Scheme | None:
        if any(_matches(module, target) for target in config.get("ignore") or ()):
            return None
        return next((schemes[target] for target in targets if _matches(module, target)), None)

    return lookup


_MODELOPT = {
    "FP8": Scheme("tensor", "static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("row", "token"),
    "FP8_PB_WO": Scheme((128, 128), None),
    None: None,  # only the cache was calibrated
}


def _modelopt(config: dict[str, Any]) -> Lookup:
    config = config.get("quantization", config)
    need_option("quant_algo", config["quant_algo"], _MODELOPT)
    scheme = _MODELOPT[config["quant_algo"]]
    if config["quant_algo"] == "FP8_PB_WO":
        need_option("group_size", config.get("group_size"), (128, None))
    skipped = config.get("exclude_modules") or config.get("ignore") or ()
    return lambda module: None if any(fnmatchcase(module, pattern) for pattern in skipped) else scheme


def _mxfp4(config: dict[str, Any]) -> Lookup:
    """The format holds gpt-oss's experts and nothing else."""
    skipped = config.get("modules_to_not_convert")
    return lambda module: (
        MXFP4 if module.endswith(".experts") and should_convert_module(module, skipped) else None
    )


_FORMATS = {"fp8": _fine_grained, "compressed-tensors": _compressed_tensors, "modelopt": _modelopt}


def _lookup(config: dict[str, Any], modelopt_config: dict[str, Any]) -> Lookup:
    if modelopt_config:
        return _modelopt(modelopt_config)
    quantization = config.get("quantization_config") or config.get("compression_config")
    if not quantization:
        return lambda module: None
    formats = _FORMATS | {"mxfp4": _mxfp4} if config["model_type"] == "gpt_oss" else _FORMATS
    need_option("quant_method", quantization.get("quant_method"), formats)
    return formats[quantization["quant_method"]](quantization)


def read_schemes(names: Names, config: dict[str, Any], modelopt_config: dict[str, Any]) -> dict[str, Scheme]:
    """The scheme of each quantised module, from a config.json and an hf_quant_config.json."""
    schemes: dict[str, Scheme] = {}
    try:
        lookup = _lookup(config, modelopt_config)
        for modules in names.quantised_alike():
            found = {module: lookup(module) for module in modules}
            if len(set(found.values())) > 1:
                raise ValueError(f"{', '.join(found)} run as one, so they must be quantised alike")
            schemes |= {module: scheme for module, scheme in found.items() if scheme}
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"the quantisation config is malformed: {error!r}") from error
    return schemes
