"""What Triton's interpreter lacks: BF16, dots that sum in one order on any tile, and the inline PTX."""

import dataclasses
import functools
import re
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from samebits.kernels import pairs
from samebits.kernels.conversions import HIGH_INT8, LOW_INT8
from samebits.kernels.delta.scan import STORE
from samebits.kernels.dots import COPY
from samebits.kernels.reductions import larger

# The modules whose language is patched, in the kernel that is running.
_patched = set()


def _on_pairs(code, operands):
    """What the instructions of `kernels/pairs.py` make of int32 words, or None for any other code."""
    a, b, *c = (np.ascontiguousarray(x.data) for x in [*operands, *operands][:3])
    if code == pairs.SHUFFLE.value:
        picked = [
            (a.view(np.uint32).astype(np.int64) >> 8 * (b >> 4 * i & 7) & 0xFF) << 8 * i for i in range(4)
        ]
        return sum(picked).astype(np.int32)
    if mask := re.fullmatch(r"lop3.b32 \$0, \$1, \$2, (\w+), 0xE4;", code):
        kept = np.uint32(int(mask[1], 16)).view(np.int32)
        return a & kept | b & ~kept
    for dtype in (torch.bfloat16, torch.float16):
        if code == pairs.fma_code(dtype == torch.bfloat16):
            x, y, z = (torch.from_numpy(words.copy()).view(dtype).double() for words in (a, b, *c))
            return (x * y + z).to(dtype).view(torch.int32).numpy()
    return None


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _as_bf16(data):
    bits = torch.from_numpy(np.array(data, dtype=np.float32)).bfloat16().view(torch.uint16).numpy()
    return interpreter.TensorHandle(bits, tl.bfloat16)


def _chain(a, b, acc):
    """As a tensor core does: 16 columns at a time, rounding to float32 after each."""
    a, b, total = _widened(a).data.astype(np.float64), _widened(b).data.astype(np.float64), acc.data
    for k in range(0, len(b), 16):
        total = (total + a[:, k : k + 16] @ b[k : k + 16]).astype(np.float32)
    return interpreter.TensorHandle(total, tl.float32)


def _fused(self, x, y, z):
    """With one rounding, or nearly: float64 holds the product exactly."""
    return interpreter.TensorHandle(
        (x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar
    )


def _call_helper(self, *args, **kwargs):
    """Triton patches its language again on each call of a helper, which is most of a test's time."""
    if self.fn.__module__ not in _patched:
        interpreter._patch_lang(self.fn)
        _patched.add(self.fn.__module__)
    return self.rewrite()(*args, **kwargs)


def install():
    builder, reduction = interpreter.InterpreterBuilder, interpreter.ReduceOps
    cast, binary, reduce = builder.cast_impl, builder.binary_op, reduction.apply_impl

    def cast_bf16(self, source, dtype):
        return (
            _as_bf16(_widened(source).data)
            if dtype.scalar == tl.bfloat16
            else cast(self, _widened(source), dtype)
        )

    def binary_bf16(self, a, b, op):
        result = binary(self, _widened(a), _widened(b), op)
        if result.data.dtype == bool:
            return interpreter.TensorHandle(result.data, tl.int1)
        return _as_bf16(result.data) if a.dtype.scalar == tl.bfloat16 else result

    def reduce_largest(self, inputs):
        return self.min_max(inputs[0], np.max) if self.combine_fn == larger else reduce(self, inputs)

    def assemble(self, code, constraints, values, *rest):
        if code == STORE.value:
            addresses = values[0].data.astype(np.uint64)
            interpreter._interpreter.store(addresses, values[1].data, np.ones_like(addresses, dtype=bool))
        elif values[0].dtype.scalar == tl.int32:
            values = [interpreter.TensorHandle(_on_pairs(code, values), tl.int32)]
        elif code != COPY.value:
            byte = values[0].data >> {LOW_INT8.value: 0, HIGH_INT8.value: 8}[code] & 0xFF
            values = [interpreter.TensorHandle((byte ^ 0x6480).view(np.float16), tl.float16)]
        return SimpleNamespace(get_result=values.__getitem__)

    # The interpreter would repeat each integer operation in 64 bits, for a check that it never makes.
    running = interpreter.interpreter_builder
    running.options = dataclasses.replace(running.options, sanitize_overflow=False)
    # It would also build its table of NumPy's types for each operation.
    numpy_type = functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda t: numpy_type(tl.uint64 if t.scalar.is_ptr() else t.scalar)
    interpreter.InterpretedFunction.__call__ = _call_helper
    builder.create_inline_asm = assemble
    builder.create_fma = _fused
    builder.cast_impl = cast_bf16
    builder.create_fp_to_fp = lambda self, source, dtype, rounding: cast_bf16(self, source, dtype)
    builder.binary_op = binary_bf16
    builder.create_dot = lambda self, a, b, acc, *rest: _chain(a, b, acc)
    # The GPU's plain maximum and minimum skip a NaN.
    builder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    builder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
    reduction.apply_impl = reduce_largest


def start(launch, pointers, *last):
    """Stands in for `Launch.start`. The interpreter takes no float by value, so each becomes a tensor."""
    pointers = pointers._make(torch.tensor(p) if isinstance(p, float) else p for p in pointers)
    _patched.clear()
    with np.errstate(all="ignore"):
        launch.kernel[launch.grid](pointers, *launch.constants, *last)
