"""Sums in 16 float32 lanes, which LLVM maps onto whatever vectors the processor has.

These are intrinsics: Python that runs at compile time, so its loops over a tile are unrolled into registers.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, codegen
from numba.extending import intrinsic

LANES = 16
LOWEST = float(np.finfo(np.float32).min)
_FEATURES = (
    codegen.get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
)
# The most sums that stay in registers. A tile's shape changes no bit.
HEIGHT, WIDTH = (6, 4) if "+avx512f" in _FEATURES else (3, 2)
# Whether a lane adds two BF16 products in the time of one FMA, which is known of AMD (only it has SSE4a).
# That is another order, which also takes subnormals as 0, so the fingerprint names it.
PAIRS = "+avx512bf16" in _FEATURES and "+sse4a" in _FEATURES

# What a lane is read from. The first two are also the size of an element.
BF16, FLOAT32, BF16_PAIR = 2, 4, 0

_I32, _I64, _F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
_VECTOR, _WORDS = ir.VectorType(_F32, LANES), ir.VectorType(_I32, LANES)
_READ_DATA_TO_L2 = 0, 2, 1
_BF16S = ir.VectorType(ir.IntType(16), LANES)

Builder: TypeAlias = ir.IRBuilder
Value: TypeAlias = ir.Value


def _operation(returns: Any) -> Callable[[Callable[..., Value]], Any]:
    """An intrinsic from a function of a builder and the values of its arguments."""

    def define(function: Callable[..., Value]) -> Any:
        def emit(context: Any, builder: Builder, signature: Any, args: Any) -> Value:
            found = function(builder, *cgutils.unpack_tuple(builder, args[0]))
            return context.get_dummy_value() if found is None else found

        def typed(_: Any, *args: Any) -> Any:
            return returns(numba.types.StarArgTuple.from_types(args)), emit

        typed.__name__, typed.__doc__ = function.__name__, function.__doc__
        return intrinsic(typed)

    return define


def _call(b: Builder, name: str, returns: Any, *args: Value) -> Value:
    kind = ir.FunctionType(returns, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), args)


def _at(b: Builder, address: Value, index: Value | int, stride: Value | int) -> Value:
    return b.add(address, b.mul(*(_I64(n) if isinstance(n, int) else n for n in (index, stride))))


def _read(b: Builder, address: Value, kind: Any) -> Value:
    return b.load(b.inttoptr(address, kind.as_pointer()), align=1)


def _vector(b: Builder, address: Value, index: Value, form: int = FLOAT32) -> Value:
    if form != BF16:
        return _read(b, _at(b, address, index, 4 * LANES), _VECTOR if form == FLOAT32 else _WORDS)
    halves = _read(b, _at(b, address, index, 2 * LANES), _BF16S)
    return b.bitcast(b.shl(b.zext(halves, _WORDS), _WORDS([16] * LANES)), _VECTOR)


def _pick(b: Builder, first: Value, second: Value, lanes: Iterable[int]) -> Value:
    lanes = list(lanes)
    return b.shuffle_vector(first, second, ir.VectorType(_I32, len(lanes))(lanes))


def _splat(b: Builder, address: Value) -> Value:
    one = _read(b, address, ir.VectorType(_F32, 1))
    return _pick(b, one, one, [0] * LANES)


def _cases(b: Builder, value: Value, choices: Iterable[int]) -> Iterator[int]:
    """Each choice in turn, with the builder in the branch that is taken when `value` equals it."""
    end = b.append_basic_block()
    switch = b.switch(value, end)
    for choice in choices:
        b.position_at_end(b.append_basic_block())
        switch.add_case(choice, b.block)
        yield choice
        b.branch(end)
    b.position_at_end(end)


def _multiply_add(b: Builder, x: Value, y: Value, sums: Value) -> Value:
    if x.type == _WORDS:
        return _call(b, "llvm.x86.avx512bf16.dpbf16ps.512", _VECTOR, sums, x, y)
    return _call(b, f"llvm.fma.v{LANES}f32", _VECTOR, x, y, sums)


def _tile(b: Builder, height: int, steps: Value, left: Callable, right: Callable) -> list[list[Value]]:
    """Sums [height, WIDTH] of `left(row, step) * right(column, step)`, a step at a time from 0."""
    sums = [[cgutils.alloca_once_value(b, _VECTOR(None)) for _ in range(WIDTH)] for _ in range(height)]
    with cgutils.for_range(b, steps) as loop:
        rights = [right(column, loop.index) for column in range(WIDTH)]
        for row, cells in enumerate(sums):
            x = left(row, loop.index)
            for cell, y in zip(cells, rights, strict=True):
                b.store(_multiply_add(b, x, y, b.load(cell)), cell)
    return [[b.load(cell) for cell in cells] for cells in sums]


def _tree(b: Builder, vectors: list[Value], join: Callable[[Value, Value], Value]) -> Value:
    """One lane for each vector: its lanes joined 8 apart, then 4, 2 and 1. Vectors share the shuffles."""
    for apart in (8, 4, 2, 1):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=False)) or [(vectors[0], vectors[0])]
        lanes = range(vectors[0].type.count * min(len(vectors), 2))
        halves = [[lane for lane in lanes if lane & apart == side] for side in (0, apart)]
        vectors = [join(*(_pick(b, *pair, half) for half in halves)) for pair in pairs]
    return vectors[0]


def _add_to(b: Builder, addresses: list[Value], values: list[Value], begun: Value) -> None:
    """An address may be there twice with one value, so every read comes before the writes."""
    sums = [b.fadd(_read(b, at, x.type), x) for at, x in zip(addresses, values, strict=True)]
    for at, x, added in zip(addresses, values, sums, strict=True):
        b.store(b.select(begun, added, x), b.inttoptr(at, x.type.as_pointer()), align=1)


@_operation(numba.void)
def dots(
    b: Builder, out: Value, x: Value, w: Value, height: Value, steps: Value, begun: Value, fetch: Value
) -> None:
    """out [height, WIDTH] = x [height, steps x LANES] times the transpose of w, plus `out` if `begun`.

    `out` and x are (address, stride), and w is (address, table of each row's offset, form). x is float32, or
    in pairs if w is. `fetch` is where to prefetch from, and how many bytes to move on for each vector of w.
    """
    (out, out_stride), (x, x_stride), (w, table, w_form), (soon, pace) = (
        cgutils.unpack_tuple(b, parts) for parts in (out, x, w, fetch)
    )
    columns = [b.add(w, _read(b, _at(b, table, column, 8), _I64)) for column in range(WIDTH)]

    def left(form: int, row: int, step: Value) -> Value:
        return _vector(b, _at(b, x, row, x_stride), step, FLOAT32 if form == BF16 else form)

    def right(form: int, column: int, step: Value) -> Value:
        # A prefetch never faults, so it may point past the end.
        line = b.inttoptr(_at(b, soon, _at(b, _I64(column), step, WIDTH), pace), cgutils.voidptr_t)
        _call(b, "llvm.prefetch.p0", ir.VoidType(), line, *map(_I32, _READ_DATA_TO_L2))
        return _vector(b, columns[column], step, form)

    for form in _cases(b, w_form, [BF16, FLOAT32] + [BF16_PAIR] * PAIRS):
        for rows in _cases(b, height, range(1, HEIGHT + 1)):
            sums = _tile(b, rows, steps, partial(left, form), partial(right, form))
            places = [_at(b, out, row, out_stride) for row in range(rows)]
            _add_to(b, places, [_tree(b, row, b.fadd) for row in sums], begun)


@_operation(numba.void)
def blend(b: Builder, out: Value, x: Value, w: Value, height: Value, steps: Value, begun: Value) -> None:
    """out [height, WIDTH x LANES] = x [height, steps] times w, plus `out` if `begun`.

    As `dots` takes them, but w ends in the number of vectors left in a row. None past those is touched.
    """
    (out, out_stride), (x, x_stride), (w, table, w_form, room) = (
        cgutils.unpack_tuple(b, parts) for parts in (out, x, w)
    )
    columns = [b.select(b.icmp_signed(">", room, _I64(i)), _I64(i), _I64(0)) for i in range(WIDTH)]

    def left(row: int, step: Value) -> Value:
        return _splat(b, _at(b, _at(b, x, row, x_stride), step, 4))

    def right(form: int, column: int, step: Value) -> Value:
        start = b.add(w, _read(b, _at(b, table, step, 8), _I64))
        return _vector(b, start, columns[column], form)

    for form in _cases(b, w_form, (BF16, FLOAT32)):
        for rows in _cases(b, height, range(1, HEIGHT + 1)):
            for row, sums in enumerate(_tile(b, rows, steps, left, partial(right, form))):
                start = _at(b, out, row, out_stride)
                _add_to(b, [_at(b, start, column, 4 * LANES) for column in columns], sums, begun)


def _fold(b: Builder, x: Value, steps: Value, start: float, join: Callable[[Value, Value], Value]) -> Value:
    lanes = cgutils.alloca_once_value(b, _VECTOR([start] * LANES))
    with cgutils.for_range(b, steps) as loop:
        b.store(join(_vector(b, x, loop.index), b.load(lanes)), lanes)
    return b.extract_element(_tree(b, [b.load(lanes)], join), _I32(0))


@_operation(numba.float32)
def total(b: Builder, x: Value, steps: Value) -> Value:
    return _fold(b, x, steps, 0.0, b.fadd)


@_operation(numba.float32)
def inner(b: Builder, x: Value, y: Value, steps: Value) -> Value:
    """The dot of two float32 rows."""
    lanes = cgutils.alloca_once_value(b, _VECTOR(None))
    with cgutils.for_range(b, steps) as loop:
        b.store(_multiply_add(b, _vector(b, x, loop.index), _vector(b, y, loop.index), b.load(lanes)), lanes)
    return b.extract_element(_tree(b, [b.load(lanes)], b.fadd), _I32(0))


@_operation(numba.float32)
def largest(b: Builder, x: Value, steps: Value) -> Value:
    """At least the lowest finite number, and never NaN."""
    return _fold(b, x, steps, LOWEST, lambda new, old: b.select(b.fcmp_ordered(">", new, old), new, old))


@_operation(numba.types.CPointer(numba.float32))
def floats(b: Builder, address: Value) -> Value:
    return b.inttoptr(address, _F32.as_pointer())


@_operation(numba.types.CPointer(numba.int64))
def integers(b: Builder, address: Value) -> Value:
    return b.inttoptr(address, _I64.as_pointer())


@_operation(numba.int64)
def local_table(b: Builder) -> Value:
    """The address of WIDTH integers on the stack."""
    return b.ptrtoint(cgutils.alloca_once(b, ir.ArrayType(_I64, WIDTH)), _I64)
