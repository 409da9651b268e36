"""When "auto" makes a 4-bit copy, and how the copy and the lookup work together."""

import itertools
from unittest import mock

import pytest
import torch

import samebits as sb
from samebits import speculation
from samebits.bench.shapes import SHAPES
from samebits.checkpoint.assembly import Assembly
from samebits.checkpoint.config import read_names, read_spec
from samebits.checkpoint.projections import Reader
from samebits.engine import memory
from samebits.engine.draft_policy import COPY, PLAIN, DraftShape
from samebits.engine.drafters.lookup import Lookup
from samebits.engine.layout import CachePlan
from samebits.formats import stored_bytes
from samebits.models.cache import PAGE_SIZE, store_spec
from samebits.models.draft_copy import DraftCopy
from tests.support.engines import always, tiny_llm
from tests.support.moe_checkpoints import save_mixture

GB, TREE = 10**9, DraftShape(6, True, COPY)


def shaped(name):
    """A model's spec, and weights that have no memory."""
    names, meta = read_names(SHAPES[name]), torch.device("meta")
    tensors = mock.MagicMock(take=lambda name, shape, dtype: torch.empty(shape, dtype=dtype, device=meta))
    return names.spec, Assembly(names, {}, Reader(tensors, meta, torch.bfloat16, None)).weights()


@pytest.mark.parametrize(
    ("name", "pays"),
    [("qwen3-0.6b", False), ("qwen2.5-7b", True), ("llama-3.1-8b", True), ("qwen3-32b", True)],
)
def test_only_a_model_that_is_bound_by_its_weights_gets_a_copy(name, pays):
    assert speculation.copy_pays(*shaped(name)) == pays


def test_the_copy_of_the_8b_is_a_quarter_of_its_checkpoint():
    assert DraftCopy(shaped("llama-3.1-8b")[1]).nbytes / (16.06 * GB) == pytest.approx(0.25, abs=0.005)


@pytest.mark.parametrize(
    ("spare", "tokens", "fits"),
    [
        (120, None, True),
        (26, None, True),
        (22, None, False),
        (5, None, False),
        (3, None, False),
        (10, 32768, True),
        (8, 32768, False),
    ],
)
def test_the_copy_never_shortens_the_context_or_takes_a_cache_that_was_asked_for(spare, tokens, fits):
    """The 8B's whole context takes 17.2 GB, and its copy 4."""
    spec = read_spec(SHAPES["llama-3.1-8b"])
    plan = CachePlan(store_spec(spec, torch.bfloat16), Lookup.store, spec.context, 256)
    assert memory.copy_fits(plan, tokens and tokens // PAGE_SIZE, spare * GB, 4 * GB) == fits


def test_a_roomy_card_keeps_its_whole_cache_beside_the_copy():
    assert memory.cache_bytes(120 * GB, 4 * GB) == memory.cache_bytes(120 * GB, 0)


@pytest.fixture
def paying(monkeypatch):
    monkeypatch.setattr(speculation, "copy_pays", lambda spec, weights: True)


@pytest.mark.large
@pytest.mark.xdist_group("tiny model")
def test_the_lookup_copies_tokens_that_the_copy_drafted(folder, device, llm, paying, monkeypatch):
    auto, params = (
        tiny_llm(folder, device, "auto"),
        sb.SamplingParams(max_tokens=90, temperature=0.05, seed=0),
    )
    forms, policy = itertools.cycle([TREE, TREE, DraftShape(3), PLAIN]), auto.engine.scheduler.policy
    rescues, record = [], policy.record
    monkeypatch.setattr(policy, "choose", lambda batch: next(forms))
    monkeypatch.setattr(policy, "record", lambda *step: (rescues.append(step[-1]), record(*step)))
    (done,) = auto.generate([[5, 6]], params)
    assert [done] == llm.generate([[5, 6]], params) and any(rescues)
    # The first request of an engine has its first pages, in order.
    history = auto.engine.runner._drafters["lookup"]._history.pages.flatten()
    assert history[:91].tolist() == [5, 6, *done.token_ids[:-1]]


@pytest.mark.gpu
@pytest.mark.xdist_group("tiny model")
def test_a_copy_that_does_not_fit_is_left_out(folder, paying, monkeypatch):
    monkeypatch.setattr(DraftCopy, "nbytes", 1000 * GB)
    llm = tiny_llm(folder, "cuda", "auto")
    assert {form.source for form in llm.engine.scheduler.policy.costs[1]} == {"lookup"}


@pytest.mark.large
@pytest.mark.parametrize("quantize", [None, "fp8", "int4-weights"])
def test_a_copy_of_a_quantised_mixture_drafts_well_and_takes_the_memory_that_was_planned(tmp_path, quantize):
    folder, params = (
        save_mixture(tmp_path, "qwen3_moe"),
        sb.SamplingParams(max_tokens=16, temperature=1, seed=0),
    )
    plain, llm = (sb.LLM(folder, "cpu", quantize=quantize, speculate=s) for s in (False, "self"))
    assert always(llm, TREE).generate([[1, 2]], params) == plain.generate([[1, 2]], params)
    assert llm.stats().accepted_tokens >= 8
    copy = llm.engine.drafting.copy
    assert copy.weights().layers[0].mlp.router is llm.engine.runner.decoder.weights.layers[0].mlp.router
    assert copy.nbytes <= sum(stored_bytes(weight) for _, weight in copy._pairs) <= 2 * copy.nbytes
