"""The ops as custom operators for `torch.compile`.

The compiler traces a public function as far as its flat arguments. A `Bridge` puts one `torch.library` call
in the graph for the rest, which runs the eager code on the real tensors, and so gives the same bits.
"""

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from samebits.ops.checks import Meta, describe

# For each result, its shape in the compiler's symbols and what the plan says of it; or None if it is absent.
Results = Sequence[tuple[Sequence[Any], Meta] | None]
_Filler = Callable[[tuple[Sequence[Any], ...]], Any]

# A call's form is a literal with a (kind, detail) for each value. The first two kinds are places in the
# operator's lists. A blank is a caller's `out`: the op writes a new tensor like it, which the graph copies.
_TENSOR, _INT, _BLANK, _TUPLE, _FLOAT, _DTYPE, _LITERAL, _OTHER = range(8)
# What the checks take for a size that depends on data.
_UNKNOWN_SIZE = 2


class Bridge:
    """The operator `samebits::<name>`.

    `run(args, options)` is the eager op, and returns `count` results. `results(args, options)` checks
    the same call on tensors with no data, and describes them.
    """

    def __init__(
        self, name: str, run: Callable[..., Any], results: Callable[..., Results], count: int = 1
    ) -> None:
        def packed(found: Sequence[Any], like: torch.Tensor) -> Any:
            made = [t.contiguous() if isinstance(t, torch.Tensor) else like.new_empty(1) for t in found]
            return tuple(made) if count > 1 else made[0]

        def real(tensors: list[Any], ints: list[int], form: str) -> Any:
            found = run(*_filler(form)((tensors, ints)))
            return packed(found if count > 1 else [found], tensors[0])

        def fake(tensors: list[Any], ints: list[Any], form: str) -> Any:
            found = results(*_filler(form)((tensors, ints)))
            made = [new and torch.empty(new[0], dtype=new[1].dtype, device=new[1].device) for new in found]
            return packed(made, tensors[0])

        schema = f"(Tensor[] tensors, SymInt[] ints, str form) -> ({', '.join(['Tensor'] * count)})"
        self._operator, self.count = define(name, schema, real, fake), count

    def trace(
        self,
        args: tuple[Any, ...],
        options: Any,
        outs: Sequence[int] = (),
        written: Sequence[torch.Tensor] = (),
    ) -> tuple[Any, ...]:
        """Return the op's results, with a placeholder for any that is absent.

        `outs` has, for the first results, the place in `args` of the caller's tensor for it. `written` are
        the arguments that the op changes in place.
        """
        given = {index: at for index, at in enumerate(outs) if isinstance(args[at], torch.Tensor)}
        lists: tuple[list[Any], ...] = ([], [])
        places = [at % len(args) for at in given.values()]
        items = [_flatten(a, lists, _BLANK if at in places else _TENSOR) for at, a in enumerate(args)]
        form = _joined([_joined(items), _flatten(options, lists)])

        for tensor in written:
            _touch(tensor, None)
        made = self._operator(*lists, form)
        made = made if self.count > 1 else (made,)
        for tensor in written:
            _touch(tensor, made[0])
        return tuple([args[given[i]].copy_(new) if i in given else new for i, new in enumerate(made)])


def define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    # With any strides but eager's, the compiler could copy a weight or part a cache from its view.
    torch.library.define(f"samebits::{name}", schema, tags=[torch.Tag.needs_exact_strides])
    torch.library.impl(f"samebits::{name}", "default", real)
    torch.library.register_fake(f"samebits::{name}", fake)
    return getattr(torch.ops.samebits, name).default


def _nothing(tensor: torch.Tensor, after: torch.Tensor | None = None) -> None:
    """The compiler takes this to write `tensor`, once `after` is made.

    One ahead of an op gives it a version of a cache that nothing else reads, and one behind makes that
    the version that later code sees. The op itself declares no write, because the compiler remakes the views
    that an operator writes, and for `kv[1]` or `k_cache[..., :512]` can get the offset wrong or make a copy.
    """


_touch = define("touch", "(Tensor(a!) tensor, Tensor? after) -> ()", _nothing, _nothing)


def _joined(forms: list[str]) -> str:
    return f"({_TUPLE},[{','.join(forms)}])"


def _flatten(value: Any, lists: tuple[list[Any], ...], kind: int = _TENSOR) -> str:
    """The form of `value`. Tensors and integers go to `lists`, so they may vary; the rest is compiled in."""
    if isinstance(value, torch.Tensor):
        lists[_TENSOR].append(value.detach() if value.requires_grad else value)
        return f"({kind},{len(lists[_TENSOR]) - 1})"
    if value is None or isinstance(value, (bool, str)):
        return f"({_LITERAL},{value!r})"
    if isinstance(value, (int, torch.SymInt)):
        lists[_INT].append(value)
        return f"({_INT},{len(lists[_INT]) - 1})"
    if isinstance(value, float):
        # Importing this takes a second, which eager users need not pay.
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return f"({_FLOAT},'{guard_scalar(value)}')"
    if isinstance(value, torch.dtype):
        return f"({_DTYPE},'{value}')"
    if isinstance(value, tuple):
        return _joined([_flatten(item, lists) for item in value])
    return f"({_OTHER},'{type(value).__name__}')"


@functools.cache
def _filler(form: str) -> _Filler:
    """Return the function that rebuilds a call from the operator's lists."""
    return _build(*ast.literal_eval(form))


def _build(kind: int, detail: Any) -> _Filler:
    if kind <= _INT:
        return lambda lists: lists[kind][detail]
    if kind == _BLANK:
        return lambda lists: torch.empty_like(lists[_TENSOR][detail], memory_format=torch.contiguous_format)
    if kind != _TUPLE:
        value = _constant(kind, detail)
        return lambda lists: value
    template = [_constant(*item) for item in detail]
    holes = [(at, _build(*item)) for at, item in enumerate(detail) if item[0] <= _TUPLE]

    def fill(lists: tuple[Sequence[Any], ...]) -> tuple[Any, ...]:
        items = template.copy()
        for at, filler in holes:
            items[at] = filler(lists)
        return tuple(items)

    return fill


def _constant(kind: int, detail: Any) -> Any:
    if kind == _FLOAT:
        return float(detail)
    if kind == _DTYPE:
        return getattr(torch, detail.removeprefix("torch."))
    if kind == _OTHER:
        # No op takes one. This has its name, for the check that refuses it.
        return type(detail, (), {})()
    return detail if kind == _LITERAL else None


def example(value: Any) -> Any:
    """`value` at the sizes of the call being compiled. Reading them ties the graph to none of them."""
    if isinstance(value, tuple):
        return tuple([example(item) for item in value])
    if not isinstance(value, torch.SymInt):
        return value
    if value.node.hint is not None:
        return int(value.node.hint)
    return int(value.node.expr.subs(dict.fromkeys(value.node.expr.free_symbols, _UNKNOWN_SIZE)))


def describe_example(args: Sequence[Any]) -> tuple[Any, ...]:
    """As `describe`, for the compiler's tensors."""
    return tuple(
        (torch.Size(example(a.shape)), example(a.stride()), a.dtype, a.device, 0)
        if isinstance(a, torch.Tensor)
        else describe([example(a)])[0]
        for a in args
    )
