"""TRL's GRPO with rollouts from `LLM`, and a trainer whose log-probabilities have the rollouts' bits."""

try:
    import trl  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}, which pip install 'samebits[trl]' adds", name=error.name) from error

from samebits.integrations.trl.policy import PatchedTrainer
from samebits.integrations.trl.rollouts import RolloutTrainer


class GRPOTrainer(RolloutTrainer, PatchedTrainer):
    """`trl.GRPOTrainer`, whose policy gives each token the log-probability that it was sampled with.

    It takes TRL's arguments, and the `llm_options` and `release_memory` of `RolloutTrainer`.
    """


__all__ = ["GRPOTrainer", "RolloutTrainer"]
