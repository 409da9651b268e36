"""GRPO with TRL, in which the trainer gives every token the very log-probability that it was sampled with.

The model learns to answer a sum correctly and briefly. The data is generated, so a local folder needs no
network. Each run writes its figures for every step to a JSON file, and the runs are drawn together.
`--unpatched` adds a run that samples from the same engine, but trains with transformers' own forward pass.

pip install 'samebits[trl]' matplotlib
python examples/grpo.py [Hub id or folder] [--unpatched] [--lora]
"""

import argparse
import json
import random
import re
import statistics
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from matplotlib.figure import Figure
from trl import GRPOConfig

from samebits.integrations.trl import GRPOTrainer, RolloutTrainer

DIFFERENCE = "sampling/sampling_logp_difference/max"
PANELS = {"reward": "Mean reward", DIFFERENCE: "Largest |trainer - rollout| log-probability"}


def sums(count: int) -> Dataset:
    rng = random.Random(0)
    pairs = [(rng.randint(1, 9), rng.randint(1, 9)) for _ in range(count)]
    system = {"role": "system", "content": "Be brief."}
    prompts = [[system, {"role": "user", "content": f"What is {a} + {b}?"}] for a, b in pairs]
    return Dataset.from_dict({"prompt": prompts, "answer": [str(a + b) for a, b in pairs]})


def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """Half a point if the last number is the right one, and up to as much again for saying little else."""
    texts = [completion[0]["content"].strip() for completion in completions]
    return [
        0.5 + 0.5 * len(right) / len(text) if re.findall(r"\d+", text)[-1:] == [right] else 0.0
        for text, right in zip(texts, answer, strict=True)
    ]


def train(trainer_class: type[RolloutTrainer], options: argparse.Namespace) -> list[dict[str, float]]:
    lora = None
    if options.lora:
        from peft import LoraConfig

        lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    config = GRPOConfig(
        output_dir=str(options.out),
        max_steps=options.steps,
        per_device_train_batch_size=options.rollouts,
        num_generations=8,
        max_completion_length=16,
        learning_rate=3e-4 if options.lora else 3e-5,
        lr_scheduler_type="constant",
        bf16=True,
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    # The engine speculates only on small batches, and this run is to show that drafts change nothing.
    engine = {"max_batch": 8}
    trainer = trainer_class(options.model, reward, config, sums(1024), peft_config=lora, llm_options=engine)
    trainer.train()
    stats = trainer.llm.stats()
    print(f"The engine sampled {stats.generated_tokens} tokens, and {stats.accepted_tokens} were its drafts")
    trainer.llm.close()
    kept = ("step", "step_time", *PANELS)
    return [{name: row[name] for name in kept} for row in trainer.state.log_history if "reward" in row]


def plot(runs: dict[str, list[dict[str, float]]], path: Path) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        for label, rows in runs.items():
            axes.plot([row["step"] for row in rows], [row[name] for row in rows], label=label)
        axes.set(title=title, xlabel="Step")
        axes.legend()
    figure.savefig(path)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--rollouts", type=int, default=64, help="in each step; a multiple of 8")
parser.add_argument("--lora", action="store_true", help="train LoRA adapters, and not the weights")
parser.add_argument("--unpatched", action="store_true", help="also train with transformers' forward pass")
parser.add_argument("--out", type=Path, default=Path("grpo-run"), help="the folder for figures and the plot")
options = parser.parse_args()

runs = {}
for label, trainer_class in {"samebits": GRPOTrainer, "unpatched": RolloutTrainer}.items():
    if label == "samebits" or options.unpatched:
        rows = runs[label] = train(trainer_class, options)
        (options.out / f"{label}.json").write_text(json.dumps(rows, indent=1))
        final = statistics.mean(row["reward"] for row in rows[-5:])
        print(
            f"{label}: the reward went from {rows[0]['reward']:.2f} to {final:.2f}, and the "
            f"largest difference in a log-probability was {max(row[DIFFERENCE] for row in rows):.3g}"
        )
plot(runs, options.out / "grpo.svg")
assert all(row[DIFFERENCE] == 0 for row in runs["samebits"])
