"""The worker that selects all of the plugin: vLLM's own, with our kernels put in the model that it loads."""

from collections import Counter
from contextlib import nullcontext
from itertools import product
from typing import Any

import torch
import vllm
from vllm import envs
from vllm.logger import init_logger
from vllm.v1.worker import gpu_worker

from samebits.integrations.vllm import backend_member
from samebits.integrations.vllm.backend import Impl
from samebits.integrations.vllm.families import NotFusedError, fuse
from samebits.integrations.vllm.layers import take_over
from samebits.integrations.vllm.logprobs import replace_log_softmax
from samebits.integrations.vllm.operands import encoded
from samebits.integrations.vllm.packing import pack_model
from samebits.integrations.vllm.paged import Step
from samebits.integrations.vllm.quantised import taking_quantised
from samebits.integrations.vllm.refusals import check_settings, wants_our_formats
from samebits.integrations.vllm.updates import guard_updates
from samebits.ops.launch import cdiv, compile_ahead
from samebits.ops.linear.rule import warm_up_rows
from samebits.ops.sample import sample

# vLLM prints only what is logged under its own name.
logger = init_logger("vllm.samebits")


def _doublings(most: int) -> list[int]:
    """Attention's schedules change at powers of two."""
    return sorted({min(1 << power, most) for power in range(most.bit_length() + 1)})


class Worker(gpu_worker.Worker):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        check_settings(vllm_config, vllm.__version__, envs.VLLM_BATCH_INVARIANT)
        if vllm_config.attention_config.backend is None and not vllm_config.model_config.use_mla:
            vllm_config.attention_config.backend = backend_member()
        # The key of vLLM's compile cache leaves out the worker, so it could load a graph without our layers.
        if isinstance(vllm_config.additional_config, dict):
            vllm_config.additional_config = vllm_config.additional_config | {"samebits": "worker"}
        replace_log_softmax()
        self._our_formats = wants_our_formats(vllm_config, envs.VLLM_RELOAD_MODE)
        super().__init__(vllm_config, *args, **kwargs)

    def load_model(self, **options: Any) -> None:
        with taking_quantised(self.vllm_config) if self._our_formats else nullcontext():
            super().load_model(**options)
        model = self.get_model()
        ours, theirs = take_over(model)
        ours["attention"] = len(self._attention_layers())
        try:
            layers = fuse(model, self.vllm_config)
        except NotFusedError as reason:
            logger.info("The model's decoder layers are not fused, because %s.", reason)
        else:
            ours["fused decoder"] = len(layers)
            if self._our_formats:
                pack_model(model, layers)
        logger.info("Layers on samebits: %s. Left to vLLM: %s.", dict(ours), dict(theirs))
        formats = Counter(type(p.weight).__name__ for m in model.modules() for p in encoded(m).values())
        if formats:
            logger.info("Matrices in samebits' formats: %s.", dict(formats))
            guard_updates(model)
            # The compiled code reads other tensors, so it needs another key in the compile cache.
            self.vllm_config.additional_config["samebits"] = f"worker with {dict(formats)}"

    def compile_or_warm_up_model(self) -> Any:
        """Our kernels compile side by side first, where vLLM's warm-up would meet a few of them in turn."""
        with compile_ahead(self.device), torch.inference_mode():
            most = self.scheduler_config.max_num_batched_tokens
            for tokens in sorted({*_doublings(most), *warm_up_rows(most)}):
                _, last = self.model_runner._dummy_run(tokens, skip_eplb=True)
                if last is not None and not self.model_runner.is_pooling_model:
                    logits = self.get_model().compute_logits(last)
                    if logits is not None:
                        # These are the kernels of `token_logprobs`, which would index by undefined results.
                        sample(logits)
            kinds = {
                (a.num_heads, a.head_size, a.impl.window, a.kv_cache_dtype, a.impl.stores): a
                for a in self._attention_layers()
            }
            for layer in kinds.values():
                self._ask_for_attention(layer)
        return super().compile_or_warm_up_model()

    def _attention_layers(self) -> list[Any]:
        return [m for m in self.get_model().modules() if isinstance(getattr(m, "impl", None), Impl)]

    def _ask_for_attention(self, layer: Any) -> None:
        """vLLM's dummy steps have as many sequences as they can. These have any number, all of length 0."""
        limits, context = self.scheduler_config, self.model_config.max_model_len
        most = limits.max_num_batched_tokens
        heads = [layer.num_heads, layer.num_kv_heads, layer.num_kv_heads]
        qkv = torch.zeros(most, sum(heads), layer.head_size, dtype=layer.dtype, device=self.device)
        out = qkv.new_empty(most, layer.num_heads, layer.head_size)
        pages = cdiv(context, layer.kv_cache.shape[2])
        table = qkv.new_zeros(limits.max_num_seqs, pages, dtype=torch.int32)
        zeros = table.new_zeros(limits.max_num_seqs + 1)
        for count, longest in product(_doublings(limits.max_num_seqs), _doublings(min(most, context))):
            # All of that length, and one of it among decoding ones.
            for tokens in {min(count * longest, most), min(count - 1 + longest, most)}:
                step = Step(tokens, zeros[:count], table[:count], zeros[: count + 1], longest, context)
                layer.impl.forward(layer, *qkv.split(heads, 1), layer.kv_cache, step, out)
