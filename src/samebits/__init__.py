"""Low-latency LLM decode kernels in Triton that give the same bits in any batch."""

from samebits.engine.beams import Beam
from samebits.engine.engine import Stats
from samebits.engine.job import Job
from samebits.engine.request import Completion, Update
from samebits.formats import Fp8Weight, Int4Weight, Mxfp4Weight, Nvfp4Weight, PackedWeight, pack
from samebits.llm import LLM
from samebits.numerics import NUMERICS_VERSION, fingerprint
from samebits.operands import DeltaRule, DeltaState, Norm, Rope, Temperature
from samebits.ops.attention.append import append_kv
from samebits.ops.attention.merge import merge_states
from samebits.ops.attention.op import attention
from samebits.ops.delta.op import delta_rule
from samebits.ops.experts.op import experts
from samebits.ops.experts.routing import route, topk
from samebits.ops.linear.op import linear
from samebits.ops.norm import rms_norm
from samebits.ops.quantize import quantize
from samebits.ops.sample import logprobs, sample
from samebits.sampling_params import SamplingParams
from samebits.text import ToolCall

__all__ = [
    "LLM",
    "NUMERICS_VERSION",
    "Beam",
    "Completion",
    "DeltaRule",
    "DeltaState",
    "Fp8Weight",
    "Int4Weight",
    "Job",
    "Mxfp4Weight",
    "Norm",
    "Nvfp4Weight",
    "PackedWeight",
    "Rope",
    "SamplingParams",
    "Stats",
    "Temperature",
    "ToolCall",
    "Update",
    "append_kv",
    "attention",
    "delta_rule",
    "experts",
    "fingerprint",
    "linear",
    "logprobs",
    "merge_states",
    "pack",
    "quantize",
    "rms_norm",
    "route",
    "sample",
    "topk",
]
