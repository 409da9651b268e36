"""vLLM's CUDA build on a CPU: its engine, GPU model runner and layers, around our CPU back end.

Its own Triton kernels run in the interpreter. The few compiled ones that a step needs are stood in for.
"""

# ruff: noqa: E402
import torch
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability


class Platform(CpuPlatform):
    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        wanted = {"device_capability": DeviceCapability(9, 0), **attn_selector_config._asdict()}
        if reasons := selected_backend.get_class().validate_configuration(**wanted):
            raise ValueError(reasons)
        return selected_backend.get_path()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """vLLM would compile a model whole on the CPU. On a GPU it cuts the graph at each attention."""
        mode = vllm_config.compilation_config.mode
        super().check_and_update_config(vllm_config)
        vllm_config.compilation_config.mode = mode


vllm.platforms._current_platform = Platform()

from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.model_executor.determinism import batch_invariant
from vllm.model_executor.kernels import linear as linear_kernels
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as moe
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.v1.worker.cpu_worker import CPUWorker

import samebits as sb
from samebits.integrations.vllm import worker


def _route(router, hidden_states, router_logits, *args, **kwargs):
    return sb.route(router_logits, router.top_k, renormalize=router.renormalize)


class UnusedFp8Kernel:
    """vLLM picks a kernel as it builds an FP8 layer, and few CPUs have one. The plugin never calls it."""

    def __init__(self, *args, **kwargs):
        pass

    def input_quant_key(self):
        return None


linear_kernels.choose_scaled_mm_linear_kernel = lambda *args, **kwargs: UnusedFp8Kernel
# It would send torch's own ops to Triton kernels.
batch_invariant.enable_batch_invariant_mode = lambda: None
torch.ops._C.init_cpu_memory_env = lambda nodes: None
linear.UnquantizedLinearMethod.process_weights_after_loading = lambda method, layer: None
moe.select_unquantized_moe_backend = lambda moe_config: (moe.UnquantizedMoeBackend.TRITON, TritonExperts)
FusedTopKRouter._compute_routing = _route
# This pass looks up vLLM's CUDA kernels.
FixFunctionalizationPass.__call__ = lambda self, graph: None


class Worker(worker.Worker, CPUWorker):
    pass


OPTIONS = {"worker_cls": f"{__name__}.Worker", "compilation_config": {"mode": 0, "custom_ops": ["none"]}}
