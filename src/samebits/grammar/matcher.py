"""A compiled grammar, and each sample's place in it.

A mask has a bit for each token of the vocabulary, in int32 words from the lowest bit. It is set if the token
may come next. It follows from the sample's tokens alone, so it is the same in any batch and under any drafts.
"""

import re
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from samebits.grammar.threads import THREADS


class Masks(NamedTuple):
    """For the nodes of a step that can be reached, of which the first is the sample's last token."""

    nodes: list[int]
    words: np.ndarray  # [nodes, words]
    whole: bool = True  # If it is False, the drafts could not be followed, and only the first node is here.


def error_of(matcher: Any) -> str:
    """llguidance's message, without the lines of our grammar that it quotes, or Rust's backtrace."""
    message = re.split(r"\n *\d+ \| |\n<(?:state|non-verbose)|<backtrace>", matcher.get_error())[0]
    return " ".join(re.sub(r"^at \d+\(\d+\): ", "", message).split())[:500]


def _fill(matcher: Any, row: np.ndarray) -> None:
    matcher.unsafe_compute_mask_ptr(row.ctypes.data, row.nbytes)


class Grammar:
    """`build` makes a new llguidance matcher. Raises ValueError if that fails, or if no token can start."""

    def __init__(self, build: Callable[[], Any], vocabulary: int, stop_tokens: Collection[int]) -> None:
        self.build, self.stop_tokens, self.initial = build, stop_tokens, build()
        self.first_mask = np.empty((1, -(-vocabulary // 32)), np.int32)
        _fill(self.initial, self.first_mask[0])
        if self.initial.is_error():
            raise ValueError(error_of(self.initial))


class Matcher:
    """One sample's masks. The engine's thread asks for them step by step, and others make them."""

    def __init__(self, grammar: Grammar) -> None:
        self.error = ""  # why the sample cannot go on
        self._grammar = grammar
        self._state: Any = None
        self._tokens: list[int] = []
        self._consumed = 0
        self.masks: Future[Masks] = Future()  # the last that were asked for
        self.masks.set_result(Masks([0], grammar.first_mask))

    def start(
        self, tokens: Sequence[int], drafts: Sequence[int] = (0,), parents: Sequence[int] = (-1,)
    ) -> None:
        """Begin the masks after the sample's `tokens`, and after each node of `drafts` but the first."""
        assert self.masks.done()
        self._tokens += tokens[len(self._tokens) :]
        self.masks = THREADS.submit(partial(self._compute, drafts, parents))

    def is_ready(self, tokens: Sequence[int]) -> bool:
        """Whether `masks` has the one after `tokens`. If it has not been begun, this begins it."""
        if len(tokens) > len(self._tokens):
            self.start(tokens)
        return self.masks.done()

    def _compute(self, drafts: Sequence[int], parents: Sequence[int]) -> Masks:
        words = np.empty((len(drafts), self._grammar.first_mask.shape[1]), np.int32)
        nodes: list[int] = []
        if self._state is None:
            self._state = self._grammar.initial.deep_copy()
        self._state.consume_tokens(self._tokens[self._consumed :])
        self._consumed = len(self._tokens)
        self._visit(0, drafts, parents, nodes, words)
        if not self._state.is_error():
            return Masks(nodes, words[: len(nodes)])
        # A draft that the model would never have picked must not end the sample, so it gets a second try.
        self._state = self._grammar.build()
        self._state.consume_tokens(self._tokens)
        _fill(self._state, words[0])
        if self._state.is_error():
            self.error = f"the grammar is too complex to follow past token {len(self._tokens)}: "
            self.error += error_of(self._state)
        return Masks([0], words[:1], whole=len(drafts) == 1)

    def _visit(
        self, node: int, drafts: Sequence[int], parents: Sequence[int], nodes: list[int], words: np.ndarray
    ) -> None:
        """A draft that its parent's mask bars cannot be picked, and nothing after a stop token is kept."""
        mask = words[len(nodes)]
        nodes.append(node)
        _fill(self._state, mask)
        for child in range(node + 1, len(drafts)):
            token = drafts[child]
            if parents[child] != node or token in self._grammar.stop_tokens:
                continue
            if 0 <= token < 32 * len(mask) and mask[token >> 5] >> (token & 31) & 1:
                self._state.consume_token(token)
                self._visit(child, drafts, parents, nodes, words)
                self._state.rollback(1)
