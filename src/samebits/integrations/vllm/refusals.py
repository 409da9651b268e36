"""The settings of vLLM that the plugin cannot serve, or can serve only with weights in vLLM's layout."""

from typing import Any

from samebits.integrations.vllm import RELEASE, fits

# These find drafts in the text. A draft model has rows that must skip the cache, which stores every token.
LOOKUP_METHODS = ("ngram", "ngram_gpu", "suffix")
# The key of `additional_config` that asks for packed and quantised weights in our formats.
OUR_FORMATS = "samebits_formats"
# These loaders give the weights as a checkpoint has them, in memory that is the worker's own.
_LOAD_FORMATS = (
    "auto",
    "dummy",
    "fastsafetensors",
    "hf",
    "instanttensor",
    "mistral",
    "npcache",
    "pt",
    "runai_streamer",
    "safetensors",
)


def check_settings(config: Any, version: str, invariant: bool) -> None:
    """Raise unless this `VllmConfig`, in this version and mode of vLLM, gives the same bits in any batch."""
    if not fits(version):
        raise RuntimeError(f"vLLM is version {version}; the samebits plugin needs {RELEASE}")
    if not invariant:
        raise ValueError(
            "samebits needs VLLM_BATCH_INVARIANT=1 in the environment: without it, what vLLM still runs "
            "itself depends on the batch"
        )
    if (drafting := config.speculative_config) and drafting.method not in LOOKUP_METHODS:
        raise ValueError(
            f"speculative_config's method is {drafting.method!r}; with samebits it must be one of "
            f"{', '.join(LOOKUP_METHODS)}"
        )
    if config.offload_config.uva.cpu_offload_gb or config.offload_config.prefetch.offload_group_size:
        raise ValueError(
            "cpu_offload_gb or offload_group_size is set; samebits needs weights that stay on the GPU"
        )
    model = config.model_config
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "dynamic":
        trained = model.hf_text_config.max_position_embeddings
        if model.max_model_len > trained:
            raise ValueError(
                f"max_model_len is {model.max_model_len}; with samebits it must be at most {trained}, past "
                "which dynamic RoPE follows the batch's longest sequence"
            )


def wants_our_formats(config: Any, reload_mode: str) -> bool:
    extra = config.additional_config
    wanted = extra.get(OUR_FORMATS, False) if isinstance(extra, dict) else False
    if not isinstance(wanted, bool):
        raise ValueError(f"additional_config's {OUR_FORMATS} is {wanted!r}; it must be true or false")
    if wanted and (setting := _needs_vllms_layout(config, reload_mode)):
        raise ValueError(f"{OUR_FORMATS} is set, but {setting} needs the weights where vLLM put them")
    return wanted


def _needs_vllms_layout(config: Any, reload_mode: str) -> str | None:
    """The setting, if any, under which other code reads or writes the weights where vLLM put them."""
    parallel, load_format = config.parallel_config, config.load_config.load_format
    settings = {
        "enable_lora": config.lora_config is not None,
        "enable_sleep_mode": config.model_config.enable_sleep_mode,
        "enable_cumem_allocator": config.model_config.enable_cumem_allocator,
        "weight_transfer_config": config.weight_transfer_config is not None,
        "model_share_config": config.model_share_config is not None,
        # With either of these two, a trainer usually calls the model's `load_weights` itself.
        "worker_extension_cls": bool(parallel.worker_extension_cls),
        "the external_launcher executor": parallel.distributed_executor_backend == "external_launcher",
        "expert or data parallelism": parallel.enable_expert_parallel or parallel.data_parallel_size > 1,
        "VLLM_RELOAD_MODE=direct": reload_mode == "direct",
        f"load_format {load_format!r}": load_format not in _LOAD_FORMATS,
    }
    return next((name for name, present in settings.items() if present), None)
