"""The quantised projections of a fused model, in our formats.

vLLM loads, stacks and shards a projection's tensors in the checkpoint's layout, and then has the layer's
method rearrange them for its kernels. Ours takes that method's place, and hands them to the engine's reader.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import base_loader

from samebits.checkpoint.config import read_names
from samebits.checkpoint.names import ProjectionSource
from samebits.checkpoint.projections import Reader
from samebits.checkpoint.schemes import Scheme, read_schemes
from samebits.checkpoint.tensors import GivenTensors, RandomTensors
from samebits.formats import parts_of
from samebits.integrations.vllm.context import linears_of
from samebits.integrations.vllm.families import NotFusedError, find_layers
from samebits.integrations.vllm.layers import LinearMethod
from samebits.integrations.vllm.operands import encoded

logger = init_logger("vllm.samebits")

# These methods of vLLM keep the checkpoint's names and layout until they process the weights.
_METHODS = (
    "AutoAWQLinearMethod",
    "AutoAWQMarlinLinearMethod",
    "AutoGPTQLinearMethod",
    "CompressedTensorsLinearMethod",
    "Fp8LinearMethod",
)


class QuantisedMethod(LinearMethod):
    def __init__(self, scheme: Scheme) -> None:
        super().__init__()
        self.scheme = scheme

    def process_weights_after_loading(self, layer: Any) -> None:
        """Our tensors become the parameters. In a reload, vLLM then copies them over the first ones."""
        loaded = {name: p.data for name, p in layer.named_parameters(recurse=False) if name != "bias"}
        scheme, widths = self.scheme, layer.output_partition_sizes
        scales = loaded[scheme.weight_scale]
        # vLLM has one scale for each of the modules that it stacks, where the reader sees a single module.
        if scheme.weights == "tensor":
            loaded[scheme.weight_scale] = scales.repeat_interleave(torch.tensor(widths, device=scales.device))
            scheme = scheme._replace(weights="row")
        if scheme.inputs == "static":
            loaded[scheme.input_scale] = loaded[scheme.input_scale].max()
        tensors = GivenTensors({f"{layer.prefix}.{name}": tensor for name, tensor in loaded.items()}, {})
        columns = getattr(layer, "input_size_per_partition", layer.input_size)
        source = ProjectionSource({layer.prefix: sum(widths)}, columns)
        projection = Reader(tensors, scales.device, layer.params_dtype, None).projection(source, scheme)
        for name in loaded:
            delattr(layer, name)
        for name, part in (parts_of(projection.weight)._asdict() | {"x_scale": projection.x_scale}).items():
            if isinstance(part, torch.Tensor):
                layer.register_parameter(f"samebits_{name}", torch.nn.Parameter(part, requires_grad=False))
        if not encoded(layer):
            layer.samebits_encoded = {"weight": projection}


def _can_read(module: Any, scheme: Scheme) -> bool:
    return (
        type(module.quant_method).__name__ in _METHODS
        and scheme.number_format in ("FP8", "int4")
        and getattr(module, scheme.weight_scale, None) is not None
    )


def _take_linear(module: Any, scheme: Scheme, random: bool) -> None:
    module.quant_method = QuantisedMethod(scheme)
    # With this key, vLLM's activations would quantise the input for the kernel that it had chosen.
    module._input_quant_key = None
    for name, parameter in module.named_parameters():
        # vLLM's random scales may be negative, which the reader refuses.
        if random and "scale" in name:
            parameter.data.fill_(RandomTensors.SCALE)


def _take(model: Any, vllm_config: Any) -> str:
    """Give our method to each projection that it can read. Returns why any others are left to vLLM."""
    config = vllm_config.model_config.hf_text_config.to_dict()
    if vllm_config.quant_config.online_quantization_config is not None:
        return "vLLM quantises weights as it loads them"
    try:
        _, layers, _ = find_layers(model, vllm_config)
        names = read_names(config)
        schemes = read_schemes(names, config, {})
    except (NotFusedError, ValueError) as reason:
        return str(reason)
    for index, layer in layers.items():
        sources: dict[Any, Any] = dict(names.layer(index).leaves())
        for path, module in linears_of(layer).items():
            scheme = schemes.get(next(iter(sources[path].parts)))
            if scheme and _can_read(module, scheme):
                _take_linear(module, scheme, vllm_config.load_config.load_format == "dummy")
    return "the plugin reads only dense projections: fp8 in blocks, compressed-tensors FP8, and int4"


def _left_to_vllm(model: Any) -> set[str]:
    kinds = LinearBase, ParallelLMHead, RoutedExperts
    methods = {type(m.quant_method) for m in model.modules() if isinstance(m, kinds)}
    return {m.__name__ for m in methods - {QuantisedMethod} if not m.__name__.startswith("Unquantized")}


@contextmanager
def taking_quantised(vllm_config: Any) -> Iterator[None]:
    """vLLM has no hook between loading a model's weights and processing them, so this wraps the latter."""
    process = base_loader.process_weights_after_loading

    def take_and_process(model: Any, *args: Any) -> None:
        if vllm_config.quant_config is not None:
            reason = _take(model, vllm_config)
            if methods := _left_to_vllm(model):
                logger.warning(
                    "The %s weights under %s stay on vLLM's kernels and lack the bits of samebits.LLM, "
                    "because %s.",
                    vllm_config.model_config.quantization,
                    " and ".join(sorted(methods)),
                    reason,
                )
        process(model, *args)

    base_loader.process_weights_after_loading = take_and_process
    try:
        yield
    finally:
        base_loader.process_weights_after_loading = process
