"""The settings of vLLM that the plugin cannot serve."""

from typing import Any

from samebits.integrations.vllm import RELEASE, fits

# These find drafts in the text. A draft model has rows that must skip the cache, which stores every token.
LOOKUP_METHODS = ("ngram", "ngram_gpu", "suffix")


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
