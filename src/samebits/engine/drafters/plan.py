"""The drafters of an engine, before its cache has a size."""

from collections.abc import Callable
from dataclasses import dataclass

from samebits.engine.drafters.base import Drafter
from samebits.engine.drafters.decoding import SelfDrafter
from samebits.models.cache import Placement, StoreSpec
from samebits.models.decoder import Decoder
from samebits.models.draft_copy import DraftCopy


@dataclass
class Drafting:
    """At most one drafter that keeps a `store` of each sequence, and the model's 4-bit copy, if any."""

    start: Callable[[Decoder, Placement], Drafter] | None = None  # takes the model, and the store's place
    store: StoreSpec | None = None
    copy: DraftCopy | None = None
    optional_copy: bool = False  # the engine drops it unless it has graphs, and memory to spare

    def drafters(self, model: Decoder, placement: Placement | None) -> list[Drafter]:
        stored = [self.start(model, placement)] if self.start and placement else []
        return stored + ([SelfDrafter(model, self.copy.weights())] if self.copy else [])
