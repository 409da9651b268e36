"""Dispatch of a public function's call: to its eager code, to `torch.compile`, or to autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import is_grad_enabled
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from samebits.ops.attention.cache_bridge import caches_written, send
from samebits.ops.autograd import Run, link, link_traced, needs_gradient
from samebits.ops.bridge import Bridge
from samebits.ops.checks import need_hashable


class Op:
    """The public op `name`.

    `run(args, options)` is its eager code. `options` names each option as the caller knows it, in tuples that
    nest as the options do. `outs` has, for the first results, the place in `args` of the caller's tensor for
    it. With `cached`, the arguments are the fields of an `AttentionArgs`. Otherwise `state` has the places of
    any others that the op changes.

    `differentiate(run, args, options)` returns the results with a backward pass, or None if it has none for
    such a call.
    """

    def __init__(
        self,
        name: str,
        run: Callable[..., Any],
        bridge: Bridge,
        options: Any,
        outs: Sequence[int] = (),
        cached: bool = False,
        differentiate: Callable[[Run, tuple[Any, ...], Any], Any] = lambda run, args, options: None,
        state: Sequence[int] = (),
    ) -> None:
        self._name, self._run, self._bridge = name, run, bridge
        self._options, self._outs, self._cached = options, outs, cached
        self._differentiate, self._state, self._changed = differentiate, state, (*outs, *state)

    def call(self, args: tuple[Any, ...], options: Any) -> Any:
        """Return what `run` returns. Under `torch.compile`, a placeholder stands for an absent result."""
        if is_compiling():
            return self._trace(args, options)
        try:
            if is_grad_enabled() and needs_gradient(args):
                return self._record(args, options)
            results = self._run(args, options)
        except TypeError:
            # Options are part of a plan's key, so the lookup fails before any check can name the bad one.
            need_hashable(self._options, options)
            raise
        for at in self._changed:
            if args[at] is not None:
                # A backward pass that saved this tensor must find out that a kernel has overwritten it.
                increment_version(args[at])
        return results

    def _record(self, args: tuple[Any, ...], options: Any) -> Any:
        if (results := self._differentiate(self._run, args, options)) is not None:
            return results
        with torch.no_grad():
            results = self.call(args, options)
        written = [args[at] for at in self._changed] + (caches_written(args) if self._cached else [])
        if self._bridge.count == 1:
            return link(self._name, args, [results], written)[0]
        return link(self._name, args, results, written)

    def _trace(self, args: tuple[Any, ...], options: Any) -> Any:
        state = [args[at] for at in self._state if args[at] is not None]
        args, written = send(args) if self._cached else (args, state)
        if is_grad_enabled() and needs_gradient(args):
            with torch.no_grad():
                results = self._bridge.trace(args, options, self._outs, written)
            results = link_traced(self._name, args, results)
        else:
            results = self._bridge.trace(args, options, self._outs, written)
        return results[0] if self._bridge.count == 1 else results
