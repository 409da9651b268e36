"""What each form of decode step costs: timed if steps are CUDA graphs, and otherwise estimated."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from samebits.engine import graphs
from samebits.engine.draft_policy import PLAIN, DraftPolicy, DraftShape, estimate
from samebits.engine.drafters.base import Drafter
from samebits.engine.graphs import Shape
from samebits.engine.rows import Rows
from samebits.models.decoder import Decoder

# Where steps are not timed: the share of a plain one that checking a draft costs.
DENSE_COST, MIXTURE_COST, CPU_COST = 0.01, 0.1, 0.1
TIMED_LENGTH = 256
# How much longer attention takes over the same keys, for each draft that it checks.
QUERY_COST = 0.03


def _policy(context: int, costs: Mapping[Shape, float], key_costs: Mapping[DraftShape, float]) -> DraftPolicy:
    by_size: dict[int, dict[DraftShape, float]] = {}
    for shape in sorted(costs):
        by_size.setdefault(shape.size, {})[shape.form] = costs[shape]
    return DraftPolicy(context, by_size, key_costs)


def estimated(decoder: Decoder, drafters: Mapping[str, Drafter], shapes: Sequence[Shape]) -> DraftPolicy:
    on_gpu = MIXTURE_COST if decoder.spec.routed else DENSE_COST
    token_cost = on_gpu if decoder.device.type == "cuda" else CPU_COST

    def cost(size: int, form: DraftShape) -> float:
        return estimate(size, form, token_cost, drafters[form.source].cost(form) if form.drafts else 0)

    return _policy(decoder.context, {shape: cost(shape.size, shape.form) for shape in shapes}, {})


def timed(
    decoder: Decoder,
    drafters: Mapping[str, Drafter],
    shapes: Sequence[Shape],
    rows: Rows,
    advance: Callable[[Shape], None],
) -> DraftPolicy:
    """In milliseconds, by running `advance` on `rows`. This overwrites them, and the cache's first page.

    The made-up sequences have different last tokens, so that they spread over any experts.
    """
    for store in decoder.cache.stores:
        store[:, 0].view(torch.uint8).zero_()
    made_up = Rows(rows.words.clone())
    made_up.field("token").copy_((1 + 37 * torch.arange(len(made_up.words))) % decoder.spec.vocabulary)
    made_up.field("length").fill_(min(TIMED_LENGTH, decoder.context - max(s.form.nodes for s in shapes)))
    made_up.field("live").fill_(1)
    if slots := decoder.cache.placement.slots:
        # Each has a slot of its own if it can, since those that share one would find it in L2.
        made_up.field("state").copy_(torch.arange(len(made_up.words)) % slots)
        for state in decoder.states.layers.values() if decoder.states else ():
            for store in state:
                store[: len(made_up.words)].zero_()
    steps = {shape: partial(advance, shape) for shape in shapes}
    times = graphs.time_steps(steps, lambda: rows.words.copy_(made_up.words), decoder.device)
    # Another program on the GPU can only add time, and drafts never save any.
    times |= {s: min(times[o] for o in shapes if o.size == s.size) for s in shapes if s.form == PLAIN}
    # A cached token is taken to be read no faster than the weights are.
    key_time = min(times.values()) * decoder.cache.token_bytes / decoder.weights.step_bytes

    def reads(form: DraftShape) -> float:
        if not form.drafts:
            return 1
        drafter = drafters[form.source]
        return 1 + QUERY_COST * form.drafts + max(drafter.passes(form), 1) * drafter.cache_share

    return _policy(decoder.context, times, {shape.form: key_time * reads(shape.form) for shape in shapes})
