"""Low-latency LLM decode kernels in Triton that give the same bits in any batch."""

from samebits.engine.beams import Beam
from samebits.engine.engine import Stats
from samebits.engine.job import Job
from samebits.engine.request import Completion, SamplingParams, Update
from samebits.llm import LLM
from samebits.numerics import NUMERICS_VERSION, fingerprint
from samebits.operands import Fp8Weight, Mxfp4Weight, Norm, Rope, Temperature
from samebits.ops.append import append_kv
from samebits.ops.attention import attention
from samebits.ops.experts import experts
from samebits.ops.linear import linear
from samebits.ops.merge import merge_states
from samebits.ops.routing import route, topk
from samebits.ops.rows import quantize, rms_norm
from samebits.ops.sample import logprobs, sample

__all__ = [
    "LLM",
    "NUMERICS_VERSION",
    "Beam",
    "Completion",
    "Fp8Weight",
    "Job",
    "Mxfp4Weight",
    "Norm",
    "Rope",
    "SamplingParams",
    "Stats",
    "Temperature",
    "Update",
    "append_kv",
    "attention",
    "experts",
    "fingerprint",
    "linear",
    "logprobs",
    "merge_states",
    "quantize",
    "rms_norm",
    "route",
    "sample",
    "topk",
]
