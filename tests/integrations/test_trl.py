"""`GRPOTrainer` moves the weights, and at every step its log-probabilities are the rollouts'."""

import pytest
import torch

from tests.support.checkpoints import edited_json
from tests.support.grpo import DIFFERENCE, assert_trains_exactly, new_trainer
from tests.support.moe_checkpoints import save_mixture
from tests.support.talker import save_talker

pytest.importorskip("trl")
pytestmark = pytest.mark.large


@pytest.fixture
def folder(tmp_path):
    return save_talker(tmp_path / "model")


def test_it_trains_on_the_rollouts_bits_with_speculation_on(folder, tmp_path, device):
    options = {"llm_options": {"speculate": "self"}}
    trainer = new_trainer(folder, tmp_path, device, trainer_options=options)
    assert trainer.evaluate()[f"eval_{DIFFERENCE}"] == 0
    # Drafts would not pay on so small a model, so they are made to look free.
    scheduler = trainer.llm.engine.scheduler
    scheduler.policy = scheduler.policy.free()
    rows = assert_trains_exactly(trainer)
    assert trainer.llm.stats().accepted_tokens > 0
    # Each of a prompt's completions has a seed of its own.
    assert all(row["frac_reward_zero_std"] == 0 for row in rows)
    assert trainer.evaluate()[f"eval_{DIFFERENCE}"] == 0


@pytest.mark.parametrize(
    "options",
    [
        {"lora": True, "beta": 0.1},
        {"beta": 0.1, "entropy_coef": 0.01, "top_k": 20, "repetition_penalty": 1.2},
        {"gradient_accumulation_steps": 2, "trainer_options": {"release_memory": True}},
        {"num_iterations": 2, "learning_rate": 1e-4, "generation_kwargs": {"min_new_tokens": 2}},
        {"prompts": [[{"role": "user", "content": "the fox"}]] * 8},
        {"model_init_kwargs": {"dtype": torch.bfloat16}, "bf16": False},
    ],
    ids=lambda options: "-".join(options),
)
def test_other_ways_to_train(folder, tmp_path, options):
    rows = assert_trains_exactly(new_trainer(folder, tmp_path, "cpu", **options))
    if "beta" in options:
        # The reference model is patched too, so at first it agrees with the policy to the bit.
        assert rows[0]["kl"] == 0 < rows[-1]["kl"]


@pytest.mark.parametrize("family", ["granitemoe", "mixtral"])
def test_a_mixture_trains_with_its_routers_loss(folder, tmp_path, family):
    save_mixture(folder, family, router_aux_loss_coef=0.01, attention_dropout=0.1)
    rows = assert_trains_exactly(new_trainer(folder, tmp_path, "cpu", disable_dropout=True))
    assert family == "granitemoe" or rows[0]["aux_loss"] > 0


def test_a_run_repeats_and_resumes_to_the_same_weights(folder, tmp_path):
    first = new_trainer(folder, tmp_path / "first", "cpu", save_strategy="steps", save_steps=2)
    first.train()
    second = new_trainer(folder, tmp_path / "second", "cpu")
    second.train(resume_from_checkpoint=str(tmp_path / "first" / "checkpoint-2"))
    assert all(map(torch.equal, first.model.parameters(), second.model.parameters()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cast_lm_head_to_fp32": True}, "cast_lm_head_to_fp32 is set"),
        ({"generation_kwargs": {"num_beams": 2}}, "generation_kwargs has 'num_beams'"),
        ({"bf16": False}, "the embedding is torch.float32"),
    ],
)
def test_an_option_that_cannot_be_kept_is_refused_at_once(folder, tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        new_trainer(folder, tmp_path, "cpu", **options)


def test_dropout_is_refused_at_once(folder, tmp_path):
    with edited_json(folder / "config.json") as config:
        config["attention_dropout"] = 0.1
    with pytest.raises(ValueError, match=r"attention_dropout is 0\.1"):
        new_trainer(folder, tmp_path, "cpu")
