"""The ops in autograd's graph.

Kernels write memory behind autograd's back. Left alone, it would take an op's result for a constant, and give
wrong gradients for everything before it. `gradients/` has the calls that can be differentiated. Whatever any
other call wrote is linked to the inputs that need a gradient, by a node that raises when a backward pass
reaches it.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.compiler import is_compiling

from samebits.ops.bridge import define

# An op's eager code, which takes its arguments and its options.
Run = Callable[[tuple[Any, ...], Any], Any]


def needs_gradient(args: Iterable[Any]) -> bool:
    """In grad mode this runs on every call, and a bare loop is quicker than `any`."""
    for arg in args:  # noqa: SIM110
        if arg is not None and isinstance(arg, Tensor) and arg.requires_grad:
            return True
    return False


def backward_pass(backward: Callable[..., Any]) -> Callable[..., Any]:
    """For a `Function.backward` that chooses its own types, and that cannot be differentiated in its turn."""

    @functools.wraps(backward)
    def without_autocast(ctx: Any, *gradients: Tensor) -> Any:
        device_type = gradients[0].device.type
        if not torch.is_autocast_enabled(device_type):
            return backward(ctx, *gradients)
        with torch.autocast(device_type, enabled=False):
            return backward(ctx, *gradients)

    return once_differentiable(without_autocast)


def _raise(gradient: Tensor, name: str) -> Tensor:
    raise NotImplementedError(
        f"samebits.{name} has no backward pass for this call, and a gradient would have to go through it; "
        "call it under torch.no_grad(), or detach its inputs. There are gradients only for eager calls on "
        "plain 16-bit weights and caches that write nothing in place"
    )


# The compiler traces the backward pass along with the forward one. In an operator, the error waits to be run.
_refuse = define(
    "refuse_gradient",
    "(Tensor gradient, str name) -> Tensor",
    _raise,
    lambda gradient, name: gradient.new_empty((), dtype=torch.float32),
)


class _NoGradient(torch.autograd.Function):
    """Says that the op `name` computed `written` from `sources`. It keeps no tensor alive."""

    @staticmethod
    def forward(ctx: Any, name: str, written: Tensor, *sources: Tensor) -> Tensor:
        ctx.op, ctx.sources = name, [(source.shape, source.dtype) for source in sources]
        if is_compiling():
            # The compiler cannot trace `mark_dirty`.
            return written.clone()
        ctx.mark_dirty(written)
        return written

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refused = _refuse(gradient, ctx.op)
        return None, None, *[refused.to(dtype).expand(shape) for shape, dtype in ctx.sources]


def _can_have_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _owner(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself. torch records no write to some kinds of view."""
    base = getattr(tensor, "_base", None)
    return tensor if base is None or (tensor.requires_grad and not base.requires_grad) else base


def has_no_gradient(value: Any) -> bool:
    """Whether it is a tensor that was last written by a call with no backward pass."""
    return isinstance(value, Tensor) and type(_owner(value).grad_fn) is _NoGradient._backward_cls


def link(name: str, args: Sequence[Any], results: Sequence[Any], written: Sequence[Any]) -> tuple[Any, ...]:
    """Record an eager call that ran with no grad, and return its results.

    `written` are the arguments that it changed in place. One that is a leaf of the graph stays a leaf, as
    after an optimizer's step.
    """
    sources = [_owner(arg) for arg in args if isinstance(arg, Tensor) and arg.requires_grad]
    owners = [_owner(tensor) for tensor in written if _can_have_gradient(tensor)]
    linked = [
        _NoGradient.apply(name, owner, *sources)
        for owner in owners
        if not (owner.is_inference() or (owner.is_leaf and owner.requires_grad))
    ]
    return tuple(
        _NoGradient.apply(name, result.detach(), *sources)
        if _can_have_gradient(result) and not any(result is owner for owner in linked)
        else result
        for result in results
    )


def link_traced(name: str, args: Sequence[Any], results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """As `link`, under `torch.compile`, where a result may be the caller's `out`.

    Caches are not linked. The compiler would copy a whole cache at each step to give it a history, and
    cannot give one to two views of the same tensor.
    """
    # The compiler refuses a function that is given one tensor twice, so each source is a new view.
    sources = [arg[...] for arg in args if isinstance(arg, Tensor) and arg.requires_grad]
    linked = [
        _NoGradient.apply(name, t.detach(), *sources) if t.is_floating_point() else None for t in results
    ]
    return tuple([t if new is None else t.copy_(new) for t, new in zip(results, linked, strict=True)])
