"""From a trained drafter's config.json to its layers and options, once they are known to fit the model."""

from dataclasses import replace
from typing import Any, NamedTuple

from samebits.checkpoint.config import read_names
from samebits.checkpoint.names import Names
from samebits.checkpoint.options import need_option
from samebits.models.spec import Spec
from samebits.settings import check_flag, check_size

EAGLE3, DFLASH = "eagle3", "dflash"
_EAGLE3_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
# The keys that describe a drafter's layers. Its authors' configs have them beside the drafter's own.
_LAYER_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "hidden_act",
    "rms_norm_eps",
    "attention_bias",
    "mlp_bias",
    "max_position_embeddings",
    "partial_rotary_factor",
    "rope_theta",
    "rope_scaling",
    "rope_parameters",
)


class DrafterConfig(NamedTuple):
    kind: str
    names: Names
    taps: tuple[int, ...]
    head_size: int
    options: dict[str, Any]  # those of its kind


def drafter_kind(config: dict[str, Any]) -> str | None:
    """None for the config of an ordinary model."""
    if "speculators_model_type" in config:
        need_option("speculators_model_type", config["speculators_model_type"], (EAGLE3, DFLASH))
        return config["speculators_model_type"]
    architectures = str(config.get("architectures")).lower()
    if DFLASH in architectures or "dflash_config" in config:
        return DFLASH
    return EAGLE3 if EAGLE3 in architectures or "draft_vocab_size" in config else None


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    section = config.get(key) or {}
    if not isinstance(section, dict):
        raise ValueError(f"the config's {key} is {section!r}; it must be an object")
    return section


def _need_equal(what: str, ours: Any, models: int) -> None:
    if ours != models:
        raise ValueError(f"it was made for a model with {what} of {ours}, but this model has {models}")


def _taps(kind: str, c: dict[str, Any], layers: int) -> tuple[int, ...]:
    """DFlash's authors number the layers whose outputs are read, and all others those whose inputs are."""
    key = "eagle_aux_hidden_state_layer_ids" if kind == EAGLE3 else "aux_hidden_state_layer_ids"
    key, shift = ("target_layer_ids", 1) if kind == DFLASH and key not in c else (key, 0)
    ids = c.get(key) or ([2, layers // 2, layers - 3] if kind == EAGLE3 else None)
    if not (isinstance(ids, list) and all(type(index) is int for index in ids)):
        raise ValueError(f"the config's {key} is {ids!r}; it must list the model's layers that are read")
    if not all(0 <= index + shift <= layers for index in ids):
        raise ValueError(f"it reads the model's layers {ids}, but this model has {layers} layers")
    return tuple(index + shift for index in ids)


def _windows(c: dict[str, Any], layer_config: dict[str, Any], count: int) -> list[int | None]:
    types = layer_config.get("layer_types") or ["full_attention"] * count
    if not isinstance(types, list) or len(types) != count:
        raise ValueError(f"the config's layer_types is {types!r}; it must name {count} layers")
    for kind in types:
        need_option("layer_types", kind, ("full_attention", "sliding_attention"))
    window = c.get("swa_window_size") or layer_config.get("sliding_window")
    return [
        check_size("the config's sliding_window", window) if "sliding" in kind else None for kind in types
    ]


def _flag(c: dict[str, Any], name: str) -> bool:
    return check_flag(f"the config's {name}", c.get(name) or False)


def _dflash_options(c: dict[str, Any], windows: list[int | None], vocabulary: int) -> dict[str, Any]:
    mask = c.get("mask_token_id")
    if type(mask) is not int or not 0 <= mask < vocabulary:
        raise ValueError(f"the config's mask_token_id is {mask!r}; it must be from 0 to {vocabulary - 1}")
    if check_size("the config's block_size", c.get("block_size")) < 2:
        raise ValueError("the config's block_size is 1; it must be at least 2")
    causal = [window is not None and not _flag(c, "sliding_window_non_causal") for window in windows]
    if c.get("causal") is not None:
        causal = [_flag(c, "causal")] * len(windows)
    return {
        "block_size": c["block_size"],
        "mask_token": mask,
        "causal": tuple(causal),
        "from_anchor": _flag(c, "sample_from_anchor"),
    }


def read_drafter_config(config: dict[str, Any], model: Spec) -> DrafterConfig:
    kind, layer_config = drafter_kind(config), _section(config, "transformer_layer_config") or config
    assert kind is not None
    need_option("quantization_config", config.get("quantization_config"), [None])
    c = config | _section(config, "eagle_config") | _section(config, "dflash_config")
    need_option("use_aux_hidden_state", c.get("use_aux_hidden_state"), (None, True))
    family = layer_config.get("model_type", "qwen3")
    need_option("model_type", family, ("llama", "qwen3"))
    names = read_names(
        {"model_type": family} | {k: layer_config[k] for k in _LAYER_KEYS if k in layer_config}
    )
    spec = names.spec
    _need_equal("a hidden size", c.get("target_hidden_size") or spec.hidden, model.hidden)
    _need_equal("a vocabulary", spec.vocabulary, model.vocabulary)
    _need_equal("a depth", c.get("num_target_layers") or len(model.layers), len(model.layers))

    windows, mixers = _windows(c, layer_config, len(spec.layers)), list[Any](k.mixer for k in spec.layers)
    options: dict[str, Any] = {name: _flag(c, name) for name in _EAGLE3_FLAGS}
    if kind == DFLASH:
        _need_equal("a hidden size", spec.hidden, model.hidden)
        options = _dflash_options(c, windows, model.vocabulary)
        # Its window is counted back from a block's start, and `attention` has one only if it is causal.
        windows = [
            w + 1 if w and causal else None for w, causal in zip(windows, options["causal"], strict=True)
        ]
        mixers = [replace(mixer, head_norms="learned") for mixer in mixers]
    layers = zip(spec.layers, mixers, windows, strict=True)
    spec = replace(spec, layers=tuple(k._replace(mixer=replace(mixer, window=w)) for k, mixer, w in layers))
    head_size = check_size("the config's draft_vocab_size", c.get("draft_vocab_size") or spec.vocabulary)
    return DrafterConfig(
        kind, replace(names, spec=spec), _taps(kind, c, len(model.layers)), head_size, options
    )
