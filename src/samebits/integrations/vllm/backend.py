"""The attention backend. vLLM calls it from inside an op that is opaque to torch.compile."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
import vllm
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import KVCacheLayout

from samebits.integrations.vllm import BACKEND
from samebits.integrations.vllm.paged import Step, attend
from samebits.integrations.vllm.refusals import check_settings
from samebits.models.cache import PAGE_SIZE
from samebits.operands import Rope
from samebits.ops.attention.cache import MAX_HEAD_SIZE


class Builder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        batch = common_attn_metadata
        if batch.causal is not True:
            raise ValueError("the batch has non-causal attention; the samebits backend is causal only")
        return Step(
            batch.num_actual_tokens,
            batch.seq_lens,
            batch.block_table_tensor[: batch.num_reqs],
            batch.query_start_loc,
            batch.max_query_len,
            # The batch's own bound would make a new plan at every step.
            self.vllm_config.model_config.max_model_len,
        )


class Impl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: torch.Tensor | None = None,
        **others: Any,
    ) -> None:
        check_settings(get_current_vllm_config(), vllm.__version__, envs.VLLM_BATCH_INVARIANT)
        for name, value in {"alibi_slopes": alibi_slopes, **others}.items():
            if value is not None:
                raise ValueError(f"the model's attention has {name}, which the samebits backend lacks")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.sinks = float(scale), kv_cache_dtype, sinks
        self.window, self.softcap = sliding_window, logits_soft_cap or None
        self.stores = kv_sharing_target_layer_name is None
        # A fused decoder layer sets this, and then hands over its queries and keys without RoPE.
        self.rope: Callable[[], Rope] | None = None

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        kv_cache: torch.Tensor,
        attn_metadata: Step | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise ValueError("fuse_attn_quant is on; the samebits backend does not quantise its output")
        # vLLM measures its memory before there is a cache.
        if attn_metadata is None:
            return output.zero_()
        attend(
            attn_metadata,
            query,
            (key, value) if self.stores and key is not None and value is not None else None,
            kv_cache,
            (layer._k_scale, layer._v_scale),
            self.rope() if self.rope else None,
            output,
            scale=self.scale,
            window=self.window,
            softcap=self.softcap,
            sinks=self.sinks,
        )
        return output


class Backend(AttentionBackend):
    """vLLM refuses by name whatever is not declared here."""

    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]
    forward_includes_kv_cache_update = True

    @staticmethod
    def get_name() -> str:
        return BACKEND

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return PAGE_SIZE

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        """Any will do. The kernels are tuned on the one that keeps a head's tokens together."""
        return tuple(sorted(KVCacheLayout, key=lambda layout: layout is not KVCacheLayout.LBHNC))

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(range(16, MAX_HEAD_SIZE + 1, 16))

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.major >= 8

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True
