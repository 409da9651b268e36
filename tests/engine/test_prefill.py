"""Prefill steps that are padded to a graph. On the CPU, a graph's replay runs its step again."""

from types import SimpleNamespace
from unittest import mock

import pytest

import samebits as sb
from samebits.checkpoint import load
from samebits.engine import graphs
from samebits.engine.prefill import GRAPHED_SEQUENCES, LONE_SIZES, Padded, padded_shapes
from samebits.ops.attention.rule import SHORT_CONTEXT
from tests.support.drafters import given_drafter
from tests.support.engines import VOCABULARY, running_ahead, save_model
from tests.support.prompts import mixed_params, random_prompts

WINDOWED = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}


def watch_replays(llm):
    """Returns the list that collects the shape of each graph that a prefill replays."""
    step, replayed = llm.engine.runner.prefill_step, []
    if llm.device.type == "cpu":

        def capture(steps, device):
            return {shape: SimpleNamespace(replay=run) for shape, run in steps.items()}

        with mock.patch.object(graphs, "capture", capture):
            step.capture()

    def watched(shape, graph):
        return SimpleNamespace(replay=lambda: (replayed.append(shape), graph.replay()))

    step._graphs = {shape: watched(shape, graph) for shape, graph in step._graphs.items()}
    return replayed


@pytest.mark.parametrize(
    ("drafter", "config"),
    [("none", WINDOWED), ("lookup", {}), ("eagle3", {}), ("none", {"family": "qwen3_5_text"})],
)
def test_padded_steps_have_the_bits_of_eager_ones(tmp_path, device, drafter, config):
    model = load(save_model(tmp_path, **config), device)
    speculate = given_drafter(drafter, model, tmp_path)
    llm = running_ahead(model, None, speculate, cache_tokens=4096, prefix_cache=False)
    # The later steps have fewer sequences than those before, whose rows must not show.
    batches = [(random_prompts(n, VOCABULARY, 40), mixed_params(n, 5)) for n in (GRAPHED_SEQUENCES, 3, 1, 2)]
    with mock.patch.object(llm.engine.runner.prefill_step, "_graphs", {}):
        want = [llm.generate(*batch) for batch in batches]
    replayed = watch_replays(llm)
    assert [llm.generate(*batch) for batch in batches] == want
    assert [shape.sequences for shape in replayed[-3:]] == [GRAPHED_SEQUENCES, 1, GRAPHED_SEQUENCES]
    llm.close()


def test_several_sequences_run_eagerly_if_one_has_a_long_context(tmp_path, device):
    folder = save_model(tmp_path, max_position_embeddings=4096)
    with running_ahead(folder, device, False, cache_tokens=8192) as llm:
        prompt, params = [7] * (SHORT_CONTEXT + 40), sb.SamplingParams(max_tokens=1)
        (want,) = llm.generate([prompt], params)
        replayed = watch_replays(llm)
        beside, _ = llm.generate([prompt, [1, 2, 3]], params)
        assert not replayed
        (alone,) = llm.generate([prompt], params)
        assert replayed == [Padded(16, 1, False)]
    assert beside.logprobs == alone.logprobs == want.logprobs


@pytest.mark.parametrize(
    ("hidden", "most"), [(576, 2048), (2048, 2048), (2560, 1280), (4096, 512), (8192, 512)]
)
def test_narrow_models_have_longer_graphs(hidden, most):
    assert max(shape.tokens for shape in padded_shapes(hidden, 256)) == most
    assert {shape.sequences for shape in padded_shapes(hidden, 5)} == {1, 5}
    sizes = [shape.tokens for shape in padded_shapes(hidden, 1)]
    assert sizes == sorted(set(sizes)) and sizes[: len(LONE_SIZES)] == list(LONE_SIZES) and sizes[-1] == most
