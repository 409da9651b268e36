"""Hugging Face checkpoints in, a `Spec` and `Weights` out. Nothing else knows their names or formats."""

from samebits.checkpoint.live import from_model
from samebits.checkpoint.loader import Checkpoint, load, random_checkpoint
from samebits.checkpoint.update import by_name, update

__all__ = ["Checkpoint", "by_name", "from_model", "load", "random_checkpoint", "update"]
