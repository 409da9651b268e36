"""From `LLM`'s `speculate` argument to the drafters that its engine may use."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from samebits.engine.drafters import Drafting

if TYPE_CHECKING:
    from samebits.checkpoint import Checkpoint

Speculate: TypeAlias = "Literal[False] | str | os.PathLike[str] | Checkpoint"


def check_speculate(speculate: object) -> None:
    from samebits.checkpoint import Checkpoint

    if speculate is not False and not isinstance(speculate, str | os.PathLike | Checkpoint):
        raise ValueError(
            f'speculate is {speculate!r}; it must be "auto", "self", "lookup", False, '
            "or a drafter's Hub id or folder"
        )


def _same_tokens(first: Any, second: Any) -> bool:
    return first is not None and second is not None and first.get_vocab() == second.get_vocab()


def choose_drafting(
    speculate: Speculate, model: "Checkpoint", pack: bool, join: Callable[["Checkpoint"], None]
) -> Drafting | None:
    """`join` hears of any other checkpoint that the engine will run on."""
    from samebits import checkpoint

    device = model.weights.embedding.device
    if speculate is False:
        return None
    if speculate in ("auto", "lookup"):
        return Drafting.by_lookup(model.spec, device)
    draft = (
        speculate
        if isinstance(speculate, checkpoint.Checkpoint)
        else checkpoint.load(speculate, device, pack=pack)
    )
    if draft.weights.embedding.device != device:
        raise ValueError(f"speculate is a model on {draft.weights.embedding.device}; it must be on {device}")
    if draft.spec.vocabulary != model.spec.vocabulary and not _same_tokens(draft.tokenizer, model.tokenizer):
        raise ValueError(
            f"speculate is a model with a vocabulary of {draft.spec.vocabulary}; it must be "
            f"{model.spec.vocabulary}, or both models must have the same tokenizer"
        )
    join(draft)
    return Drafting.by_model(model.spec, draft.spec, draft.weights)
