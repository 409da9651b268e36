"""A short GRPO run on a tiny model. It needs trl."""

DIFFERENCE = "sampling/sampling_logp_difference/max"
STEPS = 3


def letters(completions, **_):
    """A reward that even a random model's completions differ in."""
    return [sum(map(str.isalpha, x if isinstance(x, str) else x[0]["content"])) for x in completions]


def new_trainer(model, out, device, lora=False, prompts=None, trainer_options=None, **config):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig

    from samebits.integrations.trl import GRPOTrainer

    usual = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 4,
        "num_generations": 4,
        "max_completion_length": 6,
        "temperature": 0.8,
        "learning_rate": 1e-2,
        "bf16": True,
        "use_cpu": str(device) == "cpu",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    # TRL's default would put the model on a GPU whatever the device.
    config["model_init_kwargs"] = {"device_map": None, **config.get("model_init_kwargs", {})}
    data = Dataset.from_dict({"prompt": prompts or ["the fox", "and then the other foxes went"] * 4})
    return GRPOTrainer(
        str(model),
        letters,
        GRPOConfig(str(out), **usual | config),
        data,
        data,
        peft_config=LoraConfig(target_modules="all-linear") if lora else None,
        **trainer_options or {},
    )


def assert_trains_exactly(trainer):
    trainer.train()
    rows = [row for row in trainer.state.log_history if "grad_norm" in row]
    assert [row[DIFFERENCE] for row in rows] == [0] * STEPS
    assert all(row["grad_norm"] > 0 for row in rows)
    return rows
