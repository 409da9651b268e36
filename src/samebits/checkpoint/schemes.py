"""How each module of a quantised checkpoint is stored, from the config of any of the formats."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from transformers.quantizers.quantizers_utils import should_convert_module

from samebits.checkpoint.names import Names
from samebits.checkpoint.options import need_option
from samebits.checkpoint.tensors import Tensors
from samebits.cpu.quantize import GROUP
from samebits.formats import int4, nvfp4

BLOCK_COLUMNS = (32, 64, 128)
FINE_GRAINED_SCALE = "weight_scale_inv"


class Scheme(NamedTuple):
    weights: str | tuple[int, int]  # what shares a scale: the "tensor", a "row", or a block of this shape
    inputs: str | None  # "static", "token" or "group"; None leaves them 16-bit
    weight_scale: str = "weight_scale"  # the names of the scales within a module
    input_scale: str = "input_scale"
    number_format: str = "FP8"
    packing: str | None = None  # the layout of int4 or NVFP4 tensors, which `four_bit` reads
    symmetric: bool = False  # int4 with no stored zero points


MXFP4 = Scheme("mxfp4", None, number_format="MXFP4")
_NVFP4 = Scheme((1, nvfp4.BLOCK), None, number_format="NVFP4")

# A module's scheme, or None if it is not quantised.
Lookup = Callable[[str], Scheme | None]


def _block(name: str, shape: list[int]) -> tuple[int, int]:
    if len(shape) != 2 or not isinstance(shape[0], int) or shape[0] < 1:
        raise ValueError(f"the config's {name} is {shape}; it must be [rows, columns]")
    need_option(f"{name} width", shape[1], BLOCK_COLUMNS)
    return shape[0], shape[1]


def _fine_grained(config: dict[str, Any]) -> Lookup:
    need_option("fmt", config.get("fmt"), ("e4m3", None))
    need_option("scale_fmt", config.get("scale_fmt"), ("float", "ue8m0", None))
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


def _int4(packing: str, weight_scale: str, size: Any, symmetric: bool = False) -> Scheme:
    """In every format, a group size of -1 means a whole row."""
    least = min(int4.GROUP_SIZES)
    if not isinstance(size, int) or (size != -1 and (size < least or size % least)):
        raise ValueError(
            f"the config's group_size is {size!r}, which is not implemented; it must be a multiple of "
            f"{least}, or -1"
        )
    weights = "row" if size == -1 else (1, size)
    return Scheme(weights, None, weight_scale, number_format="int4", packing=packing, symmetric=symmetric)


def _strategy(name: str, arguments: dict[str, Any], kind: str = "float", bits: int = 8) -> str:
    """The strategy of a compressed-tensors `weights` or `input_activations` entry, by default of FP8."""
    need_option(f"{name}.type", arguments.get("type", "int"), [kind])
    need_option(f"{name}.num_bits", arguments.get("num_bits", 8), [bits])
    if kind == "float":
        need_option(f"{name}.symmetric", arguments.get("symmetric", True), [True])
    if name == "weights":
        need_option("weights.dynamic", arguments.get("dynamic", False), [False])
    # These two orders change only the calibration. The others scatter a group's columns.
    need_option(f"{name}.actorder", arguments.get("actorder") or None, ("weight", "static", None))
    need_option(f"{name}.sub_block_structure", arguments.get("sub_block_structure") or None, [None])
    size = arguments.get("group_size")
    return arguments.get("strategy") or {None: "tensor", -1: "channel"}.get(size, "group")


def _group_weights(arguments: dict[str, Any]) -> str | tuple[int, int]:
    strategy = _strategy("weights", arguments)
    need_option("weights.strategy", strategy, ("tensor", "channel", "group", "block"))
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


def _fp8_group(weights: dict[str, Any], inputs: dict[str, Any] | None) -> Scheme:
    return Scheme(_group_weights(weights), _group_inputs(inputs))


def _int4_group(weights: dict[str, Any], inputs: dict[str, Any] | None) -> Scheme:
    strategy = _strategy("weights", weights, "int", 4)
    need_option("weights.strategy", strategy, ("group", "channel"))
    need_option("input_activations, with int4 weights,", inputs, [None])
    size = weights["group_size"] if strategy == "group" else -1
    return _int4("pack-quantized", "weight_scale", size, weights.get("symmetric", True))


def _nvfp4_group(weights: dict[str, Any], inputs: dict[str, Any] | None) -> Scheme:
    """Inputs stay 16-bit, even if the checkpoint was calibrated for NVFP4 inputs."""
    need_option("weights.strategy", _strategy("weights", weights, "float", 4), ["tensor_group"])
    need_option("weights.group_size", weights.get("group_size"), [nvfp4.BLOCK])
    if inputs is not None:
        _strategy("input_activations", inputs, "float", 4)
    return _NVFP4._replace(packing="nvfp4-pack-quantized")


_GROUP_FORMATS: dict[Any, Callable[..., Scheme]] = {
    "float-quantized": _fp8_group,
    "naive-quantized": _fp8_group,
    "pack-quantized": _int4_group,
    "nvfp4-pack-quantized": _nvfp4_group,
}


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
        need_option("quantisation format", stored_as, _GROUP_FORMATS)
        need_option("output_activations", group.get("output_activations"), [None])
        if "Embedding" in group["targets"]:
            raise ValueError(
                "the config's targets hold 'Embedding'; a quantised embedding is not implemented"
            )
        scheme = _GROUP_FORMATS[stored_as](group["weights"], group.get("input_activations"))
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
    "NVFP4": _NVFP4._replace(packing="modelopt-nvfp4"),
    "W4A16_NVFP4": _NVFP4._replace(packing="modelopt-nvfp4"),
    None: None,  # only the cache was calibrated
}


def _modelopt(config: dict[str, Any]) -> Lookup:
    config = config.get("quantization", config)
    need_option("quant_algo", config["quant_algo"], _MODELOPT)
    scheme = _MODELOPT[config["quant_algo"]]
    if scheme and isinstance(scheme.weights, tuple):
        need_option("group_size", config.get("group_size"), (scheme.weights[1], None))
    need_option("pre_quant_scale", config.get("pre_quant_scale") or None, [None])
    skipped = config.get("exclude_modules") or config.get("ignore") or ()
    return lambda module: None if any(fnmatchcase(module, pattern) for pattern in skipped) else scheme


def _mxfp4(config: dict[str, Any]) -> Lookup:
    """The format holds gpt-oss's experts and nothing else."""
    skipped = config.get("modules_to_not_convert")
    return lambda module: (
        MXFP4 if module.endswith(".experts") and should_convert_module(module, skipped) else None
    )


def _need_plain_int4(config: dict[str, Any]) -> None:
    """What GPTQ and AWQ configs have in common."""
    need_option("bits", config["bits"], [4])
    need_option("pack_dtype", config.get("pack_dtype"), ("int32", None))
    for option in ("is_marlin_format", "adapter", "rotation", "activation"):
        need_option(option, config.get(option) or None, [None])


def _gptq_scheme(config: dict[str, Any]) -> Scheme:
    _need_plain_int4(config)
    field = "checkpoint_format" if config.get("checkpoint_format") else "format"
    packing, size = config.get(field) or "gptq", config.get("group_size", 128)
    need_option(field, packing, ("gptq", "gptq_v2"))
    # Reordering leaves a group's columns adjacent if the groups were fixed first, or if a row is one group.
    if size != -1 and not config.get("static_groups"):
        need_option("desc_act", config.get("desc_act") or False, [False])
    return _int4(packing, "scales", size)


def _gptq(config: dict[str, Any]) -> Lookup:
    """`dynamic` maps regular expressions to other options. One that starts with "-:" exempts its modules."""
    rules = config.get("dynamic") or {}
    skipped = [rule.removeprefix("-:") for rule in rules if rule.startswith("-:")]
    changes = {
        rule.removeprefix("+:"): options for rule, options in rules.items() if not rule.startswith("-:")
    }

    def lookup(module: str) -> Scheme | None:
        plain_head = module.endswith("lm_head") and not config.get("lm_head")
        if plain_head or any(re.match(rule, module) for rule in skipped):
            return None
        return _gptq_scheme(config | next((changes[rule] for rule in changes if re.match(rule, module)), {}))

    return lookup


def _awq(config: dict[str, Any]) -> Lookup:
    _need_plain_int4(config)
    need_option("version", (config.get("version") or config.get("format") or "gemm").lower(), ["gemm"])
    need_option("zero_point", config.get("zero_point", True), [True])
    if config.get("backend") == "llm-awq":
        raise ValueError("the config's backend is 'llm-awq', whose packing is not implemented")
    scheme = _int4("awq", "scales", config.get("group_size", 128))
    skipped = config.get("modules_to_not_convert")
    return lambda module: scheme if should_convert_module(module, skipped) else None


_FORMATS = {
    "fp8": _fine_grained,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
}


def _lookup(config: dict[str, Any], modelopt_config: dict[str, Any]) -> Lookup:
    if modelopt_config:
        return _modelopt(modelopt_config)
    quantization = config.get("quantization_config") or config.get("compression_config")
    if not quantization:
        return lambda module: None
    formats = _FORMATS | {"mxfp4": _mxfp4} if config["model_type"] == "gpt_oss" else _FORMATS
    need_option("quant_method", quantization.get("quant_method"), formats)
    return formats[quantization["quant_method"]](quantization)


def _by_module(names: Names, lookup: Lookup) -> dict[str, Scheme]:
    schemes: dict[str, Scheme] = {}
    for modules in names.quantised_alike():
        found = {module: lookup(module) for module in modules}
        if len(set(found.values())) > 1:
            raise ValueError(f"{', '.join(found)} run as one, so they must be quantised alike")
        schemes |= {module: scheme for module, scheme in found.items() if scheme}
    return schemes


def _by_either_name(names: Names, lookup: Lookup) -> dict[str, Scheme]:
    """A multimodal model's config may list modules as they are stored, or as transformers holds them."""
    stored = _by_module(names, lookup)
    if not names.prefix:
        return stored
    held = _by_module(names, lambda module: lookup(names.nesting.as_held(module)))
    # Under the names that it does not use, a config either targets no module or exempts none.
    return {module: stored[module] for module in stored if module in held} or stored or held


def read_schemes(names: Names, config: dict[str, Any], modelopt_config: dict[str, Any]) -> dict[str, Scheme]:
    """The scheme of each quantised module, from a config.json and an hf_quant_config.json."""
    try:
        return _by_either_name(names, _lookup(config, modelopt_config))
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"the quantisation config is malformed: {error!r}") from error


def stored_schemes(names: Names, schemes: dict[str, Scheme], tensors: Tensors) -> dict[str, Scheme]:
    """Writers of int4 and NVFP4 leave some modules in 16 bits that their config does not exempt."""

    def lookup(module: str) -> Scheme | None:
        scheme = schemes.get(module)
        if scheme and scheme.packing and f"{module}.weight" in tensors:
            return scheme if f"{module}.{scheme.weight_scale}" in tensors else None
        return scheme

    return _by_module(names, lookup)
