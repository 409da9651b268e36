from samebits.operands import Fp8Weight, Mxfp4Weight, Norm, Rope, Temperature
from samebits.ops.linear import linear
from samebits.ops.rows import quantize, rms_norm
from samebits.ops.append import append_kv
from samebits.ops.attention import attention
from samebits.ops.sample import logprobs, sample
