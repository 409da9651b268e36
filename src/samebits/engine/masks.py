"""Grammars' masks, on their way from the threads that make them to the stage that picks tokens."""

from collections.abc import Callable, Mapping, Sequence
from concurrent import futures

import numpy as np
import torch

from samebits.engine.draft_policy import DraftShape
from samebits.engine.request import Request
from samebits.grammar import Masks
from samebits.ops.launch import cdiv

# A step waits this long for its masks, and a little longer for each. A request whose masks take longer still
# leaves the batch until they are done, so a slow grammar cannot set the pace of other requests.
PATIENCE_SECONDS, SECONDS_PER_MASK = 0.01, 0.0001


class DeviceMasks:
    """The masks of up to `rows` rows of logits. `rows` has each one's index into `words`, or -1 for none."""

    def __init__(self, rows: int, vocabulary: int, device: torch.device) -> None:
        # They share one buffer, so that one copy brings both.
        self._start, self._width = 4 * cdiv(rows, 4), cdiv(vocabulary, 32)
        self._buffer = torch.full((self._start + rows * self._width,), -1, dtype=torch.int32, device=device)
        self.rows, self.words = self._buffer[:rows], self._buffer[self._start :].view(rows, self._width)
        self._loaded = False

    def load(self, masks: Mapping[int, Masks]) -> None:
        """Each sequence's masks are keyed by its first row. They replace all that were there."""
        if not masks and not self._loaded:
            return
        size = self._start + self._width * sum(len(each.nodes) for each in masks.values())
        staged = torch.empty(size, dtype=torch.int32, pin_memory=self._buffer.is_cuda)
        rows, words = np.split(staged.numpy(), [self._start])
        rows[:], count = -1, 0
        for first, (nodes, given, _) in masks.items():
            rows[[first + node for node in nodes]] = range(count, count + len(nodes))
            words[count * self._width : (count + len(nodes)) * self._width] = given.reshape(-1)
            count += len(nodes)
        self._buffer[:size].copy_(staged, non_blocking=True)
        self._loaded = bool(masks)


def first_masks(requests: Sequence[Request]) -> dict[int, Masks]:
    """For a prefill's picks. The scheduler starts a request only once its next mask is ready."""
    ready = {row: request.matcher.masks.result() for row, request in enumerate(requests) if request.matcher}
    return {row: Masks([0], masks.words[:1]) for row, masks in ready.items()}


def step_masks(
    requests: Sequence[Request],
    form: DraftShape,
    drafts: Sequence[Sequence[int]],
    set_aside: Callable[[Request], None],
) -> dict[int, Masks]:
    """Make the masks of a decode step, once the requests have the tokens of every step before it.

    `drafts` has each one's nodes. A request whose masks are late or incomplete is `set_aside`.
    """
    matchers = {i: each.matcher for i, each in enumerate(requests) if each.matcher and each.decoding}
    # A tree is a chain, and then a runner-up beside each of its drafts.
    parents = [*range(-1, form.depth), *range(form.drafts - form.depth)]
    for i, matcher in matchers.items():
        matcher.start(requests[i].tokens, drafts[i], parents)
    patience = PATIENCE_SECONDS + SECONDS_PER_MASK * len(matchers) * form.nodes
    done, _ = futures.wait([matcher.masks for matcher in matchers.values()], patience)
    found = {}
    for i, matcher in matchers.items():
        if matcher.masks in done and (masks := matcher.masks.result()).whole:
            found[i * form.nodes] = masks
        else:
            set_aside(requests[i])
    return found
