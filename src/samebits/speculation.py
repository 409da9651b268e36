"""From `LLM`'s `speculate` argument to the drafters that its engine may use."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from samebits.engine.drafters.decoding import DraftModel
from samebits.engine.drafters.dflash import DFlashDrafter
from samebits.engine.drafters.eagle3 import Eagle3Drafter
from samebits.engine.drafters.lookup import Lookup
from samebits.engine.drafters.mtp import MtpDrafter
from samebits.engine.drafters.plan import Drafting
from samebits.engine.drafters.trained import TrainedDrafter
from samebits.models.cache import store_spec
from samebits.models.draft_copy import DraftCopy
from samebits.models.spec import Spec, Weights
from samebits.models.trained import DFlash, Eagle3, Mtp, Trained

if TYPE_CHECKING:
    from samebits.checkpoint import Checkpoint

Speculate: TypeAlias = "Literal[False] | str | os.PathLike[str] | Checkpoint | Trained"
# A layer's launches take as long as reading about this many bytes does.
LAYER_BYTES = 110 << 20
# "auto" makes a 4-bit copy only if that should take at most this share of the model's time for a pass.
MOST_COPY_SHARE = 0.6
_TRAINED: dict[type, type[TrainedDrafter]] = {Eagle3: Eagle3Drafter, DFlash: DFlashDrafter, Mtp: MtpDrafter}


def check_speculate(speculate: object) -> None:
    from samebits.checkpoint import Checkpoint

    if speculate is not False and not isinstance(speculate, str | os.PathLike | Checkpoint | Trained):
        raise ValueError(
            f'speculate is {speculate!r}; it must be "auto", "self", "lookup", False, '
            "or a drafter's Hub id or folder"
        )


def _same_tokens(first: Any, second: Any) -> bool:
    return first is not None and second is not None and first.get_vocab() == second.get_vocab()


def copy_pays(spec: Spec, weights: Weights) -> bool:
    """On the CPU 4-bit weights are slower, and in a mixture each draft visits further experts."""
    if spec.routed or weights.embedding.device.type == "cpu":
        return False
    step = weights.step_bytes + LAYER_BYTES * len(spec.layers)
    return step - DraftCopy(weights).saved_bytes <= MOST_COPY_SHARE * step


def _load_trained(source: str | os.PathLike[str], model: "Checkpoint", pack: bool) -> Trained | None:
    """None if the source is an ordinary model."""
    from samebits.checkpoint.drafter_config import drafter_kind
    from samebits.checkpoint.drafters import load_drafter
    from samebits.checkpoint.files import CONFIG, Files

    try:
        files = Files(source)
    except FileNotFoundError as error:
        raise FileNotFoundError(f'speculate is not "auto", "self" or "lookup", and {error}') from error
    try:
        return load_drafter(files, model, pack) if drafter_kind(files.json(CONFIG)) else None
    except ValueError as error:
        raise ValueError(f"the drafter {files.name} cannot be used: {error}") from error


def _trained_drafting(trained: Trained, model: "Checkpoint") -> Drafting:
    drafter = _TRAINED[type(trained)]
    return Drafting(partial(drafter, trained), drafter.store(trained, model.weights.embedding.dtype))


def choose_drafting(
    speculate: Speculate, model: "Checkpoint", pack: bool, join: Callable[["Checkpoint"], None]
) -> Drafting | None:
    """`join` hears of any other checkpoint that the engine will run on."""
    from samebits import checkpoint

    device = model.weights.embedding.device
    if speculate is False:
        return None
    if speculate == "self":
        return Drafting(copy=DraftCopy(model.weights))
    if speculate == "auto" and model.load_mtp:
        try:
            return _trained_drafting(model.load_mtp(pack), model)
        except (ValueError, OSError) as error:
            warnings.warn(
                f"the checkpoint's MTP head cannot be read, and so does not draft: {error}", stacklevel=3
            )
    if speculate == "auto" and copy_pays(model.spec, model.weights):
        return Drafting(Lookup, Lookup.store, DraftCopy(model.weights), optional_copy=True)
    if speculate in ("auto", "lookup"):
        return Drafting(Lookup, Lookup.store)
    if isinstance(speculate, Trained):
        return _trained_drafting(speculate, model)
    if isinstance(speculate, checkpoint.Checkpoint):
        draft = speculate
    elif trained := _load_trained(speculate, model, pack):
        return _trained_drafting(trained, model)
    else:
        draft = checkpoint.load(speculate, device, pack=pack)
    if draft.weights.embedding.device != device:
        raise ValueError(f"speculate is a model on {draft.weights.embedding.device}; it must be on {device}")
    if draft.spec.vocabulary != model.spec.vocabulary and not _same_tokens(draft.tokenizer, model.tokenizer):
        raise ValueError(
            f"speculate is a model with a vocabulary of {draft.spec.vocabulary}; it must be "
            f"{model.spec.vocabulary}, or both models must have the same tokenizer"
        )
    join(draft)
    store = store_spec(draft.spec, draft.weights.embedding.dtype)
    return Drafting(partial(DraftModel, draft.spec, draft.weights), store)
