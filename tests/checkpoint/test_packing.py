"""Models whose weights are packed: loading, sharing and updating them."""

import weakref
from unittest import mock

import pytest
import torch

import samebits as sb
from samebits.checkpoint import load, packing, update
from samebits.checkpoint.packing import packed_matrices, table_addresses
from samebits.ops.launch import Target
from samebits.ops.linear.packing_rule import worth_packing
from tests.support.asserts import assert_same_bits
from tests.support.checkpoints import CPU, FAMILIES, our_logits, read_tensors, save_tiny
from tests.support.engines import VOCABULARY, packing_everything, save_model, tiny_llm
from tests.support.moe_checkpoints import MIXTURES, save_mixture
from tests.support.prompts import mixed_params, random_prompts

pytestmark = pytest.mark.large
PROMPTS, PARAMS = random_prompts(2, VOCABULARY, 40), mixed_params(2, 3)
KEYS = "model.layers.1.self_attn.k_proj.weight"


def test_only_large_matrices_on_hopper_are_packed(tmp_path):
    hopper = Target(90, 132, 232448)
    assert worth_packing(28672, 4096, hopper, experts=False)
    assert worth_packing(4096, 14336, hopper, experts=False) and worth_packing(
        2048, 768, hopper, experts=True
    )
    assert not any(worth_packing(n, k, hopper, experts=False) for n, k in ((2048, 768), (28672, 64)))
    assert not worth_packing(1024, 512, hopper, experts=True)
    assert not worth_packing(28672, 4096, hopper._replace(arch=80), experts=False)
    assert not packed_matrices(load(save_tiny(tmp_path), CPU).weights)


@pytest.mark.parametrize("form", [*MIXTURES, "phi3", "gemma3_text", "tied", "untied"])
def test_packing_changes_no_bit_through_whole_and_partial_updates(tmp_path, form):
    if form in MIXTURES:
        folder = save_mixture(tmp_path, form)
    elif form in FAMILIES:
        folder = save_tiny(tmp_path, form)
    else:
        folder = save_tiny(tmp_path, "qwen2", tie_word_embeddings=form == "tied")
    with packing_everything():
        packed, plain = load(folder, CPU), load(folder, CPU, pack=False)
    weights, before = packed.weights, our_logits(plain)
    assert isinstance(weights.embedding, sb.PackedWeight) and not packed_matrices(plain.weights)
    assert (weights.head.weight is weights.embedding) == plain.spec.tied
    assert_same_bits(our_logits(packed), before)

    new = {name: tensor.flip(-1) for name, tensor in read_tensors(folder).items()}
    update(plain, new)
    # Each part leaves out pieces of stacked matrices, which must keep their values.
    for first in range(3):
        update(packed, dict(sorted(new.items())[first::3]))
    assert_same_bits(our_logits(packed), our_logits(plain))
    assert not torch.equal(our_logits(plain), before)


def test_no_plain_matrix_outlives_the_packing_of_the_next(tmp_path):
    sources, layers = [], []

    def pack(weight):
        assert all(source() is None for source in sources)
        sources.append(weakref.ref(weight))
        return sb.pack(weight)

    def pack_layer(layer):
        layers.append(len(sources))
        return packing.pack_layer(layer)

    with (
        packing_everything(),
        mock.patch.object(packing, "pack", pack),
        mock.patch("samebits.checkpoint.loader.pack_layer", pack_layer),
    ):
        model = load(save_tiny(tmp_path, tie_word_embeddings=True), CPU)
    assert layers == [0, 4] and len(sources) == len(packed_matrices(model.weights)) == 9
    assert sources[-1]() is None


def test_an_engine_follows_updates_that_fit_and_that_move_a_table(tmp_path, device):
    folder = save_model(tmp_path)
    with packing_everything():
        llm, plain = tiny_llm(folder, device), tiny_llm(folder, device, pack=False)
    weights, keys = llm._checkpoint.weights, read_tensors(folder)[KEYS]
    tables, runner, before = table_addresses(weights), llm.engine.runner, llm.generate(PROMPTS, PARAMS)
    assert tables and before == plain.generate(PROMPTS, PARAMS)

    sparse = keys.clone()
    sparse[:, ::2] = 0
    with pytest.raises(ValueError, match="has shape"):
        llm.update_weights({KEYS: sparse, "model.layers.1.mlp.up_proj.weight": keys})
    assert llm.generate(PROMPTS, PARAMS) == before
    for new, moves in ((-keys, False), (sparse, True)):
        for each in (llm, plain):
            each.update_weights({KEYS: new.to(device)})
        assert (table_addresses(weights) != tables) == (llm.engine.runner is not runner) == moves
        assert before != llm.generate(PROMPTS, PARAMS) == plain.generate(PROMPTS, PARAMS)


def test_a_checkpoint_is_packed_only_while_nothing_runs_on_it(tmp_path):
    model, draft = (load(save_model(tmp_path), CPU) for _ in range(2))
    with packing_everything():
        with sb.LLM(model, speculate=draft, pack=False) as first, sb.LLM(model), sb.LLM(draft) as drafter:
            want = first.generate(PROMPTS, PARAMS)
            assert not packed_matrices(model.weights) and not packed_matrices(draft.weights)
            with pytest.raises(RuntimeError, match="another LLM"):
                drafter.update_weights({})
        assert sb.LLM(model, speculate=draft).generate(PROMPTS, PARAMS) == want
    assert packed_matrices(model.weights) and packed_matrices(draft.weights)
    with pytest.raises(ValueError, match="already packed"):
        sb.LLM(model, pack=False)
