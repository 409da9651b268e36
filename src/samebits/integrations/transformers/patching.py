"""`patch`: find each module's forward pass, and only then change the model."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from samebits.checkpoint.config import read_spec
from samebits.checkpoint.families import FAMILIES
from samebits.checkpoint.options import need_option
from samebits.integrations.transformers import refusals
from samebits.integrations.transformers.attention import attend, attention_forward, rotary_forward
from samebits.integrations.transformers.decoder import decoder_forward
from samebits.integrations.transformers.dense import linear_forward, mlp_forward, norm_forward
from samebits.integrations.transformers.marks import ATTRIBUTE, NAME, Mark
from samebits.integrations.transformers.masks import make_layout
from samebits.integrations.transformers.mixture import BLOCKS, block_forward, experts_forward, router_forward
from samebits.integrations.transformers.stacking import GATE_UP, QKV, stacked
from samebits.models.spec import Spec
from samebits.ops.attention.cache import MAX_HEAD_SIZE

Model = TypeVar("Model", bound=nn.Module)
Forward = Callable[..., Any] | None

# A family's classes, by the first of these endings that fits. None keeps the class's own forward pass,
# which then only adds and scales, or is never called.
_BY_ENDING: dict[str, Forward] = {
    "ForCausalLM": None,
    "ForSequenceClassification": None,
    "Model": decoder_forward,
    "DecoderLayer": None,
    "RotaryEmbedding": rotary_forward,
    "Attention": attention_forward,
    "L2Norm": None,
    "WeightlessRMSNorm": None,
    "RMSNorm": norm_forward,
    "MLP": mlp_forward,
    "Router": router_forward,
    "Experts": experts_forward,
}
_BY_CLASS: dict[type, Forward] = {
    nn.Linear: linear_forward,
    nn.Embedding: None,
    nn.ModuleList: None,
    nn.SiLU: None,
}
_STACKS: dict[Forward, tuple[str, ...]] = {attention_forward: QKV, mlp_forward: GATE_UP}


def _read_spec(config: Any) -> Spec:
    need_option("model_type", config.model_type, FAMILIES)
    spec = read_spec(config.to_dict() | {"architectures": None})
    for size in ("qk_head_dim", "v_head_dim") if spec.layers[0].mixer.cache.values_in_keys else ():
        need_option(size, getattr(config, size), range(16, MAX_HEAD_SIZE + 1, 16))
    return spec


def _forward_of(name: str, module: nn.Module, family: str, spec: Spec) -> Forward:
    kind, package = type(module), family.removesuffix("_text")
    if kind in _BY_CLASS or kind.__module__ == "transformers.activations":
        return _BY_CLASS.get(kind)
    if kind.__module__ == f"transformers.models.{package}.modeling_{package}":
        if hasattr(module, "experts"):
            return block_forward
        for ending, forward in _BY_ENDING.items():
            if kind.__name__.endswith(ending):
                # These go through transformers' interfaces by themselves. Llama4's experts do not.
                latent = forward is attention_forward and spec.layers[0].mixer.cache.values_in_keys
                dispatched = forward is experts_forward and hasattr(module, "config")
                return None if latent or dispatched else forward
    raise TypeError(
        f"{name} is a {kind.__module__}.{kind.__name__}, which is not implemented; a patched model has only "
        "transformers' plain modules, with none quantised, adapted or subclassed"
    )


def patch(model: Model) -> Model:
    """Run `model` on samebits' ops from now on, so that a token's logits depend on its own sequence alone.

    The model is changed in place and returned, or is refused and left as it was. Its parameters keep their
    names and values, but each layer's Q, K and V move into one storage, as do an MLP's gate and up.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model is a {type(model).__name__}; it must be a transformers.PreTrainedModel")
    shared, family = model.config, model.config.model_type
    spec = _read_spec(shared)
    forwards: dict[Any, Forward] = {}
    for path, module in model.named_modules():
        name = path or type(model).__name__
        forwards[module] = _forward_of(name, module, family, spec)
        refusals.check_state(name, module)
    refusals.check_parameters(model)
    if family in BLOCKS and BLOCKS[family].interleaved:
        warnings.warn(
            f"{family} interleaves its gate and up columns, so each pass copies the experts that it runs; "
            "samebits.LLM does not",
            stacklevel=2,
        )

    # With the kernels package, transformers turns hub kernels on at loading. Each switch between `train` and
    # `eval` would then choose forward passes again, and drop ours.
    for module in forwards:
        if isinstance(module, PreTrainedModel) and module.use_kernels:
            module.use_kernels = False

    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, make_layout)
    ExpertsInterface.register(NAME, experts_forward)
    # Models that were built from one config object share it.
    config = copy.deepcopy(shared)
    config._attn_implementation = config._experts_implementation = NAME
    for module, forward in forwards.items():
        if vars(module).get("config") is shared:
            module.config = config
        if forward in _STACKS:
            stacked(module, _STACKS[forward])
        if forward is not None:
            owners = (module, model) if forward is decoder_forward else (module,)
            module.forward = forward = partial(forward, *owners)
        vars(module)[ATTRIBUTE] = Mark(family, spec, forward)
    return model
