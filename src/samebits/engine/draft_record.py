"""What the choice of drafts knows about one request. Nothing of it reaches another request."""

from collections.abc import Hashable
from dataclasses import dataclass, field


@dataclass
class Tally:
    """Recent drafts of one source that were right, of those whose parent was right. Both counts fade."""

    hits: float = 0
    tries: float = 0


@dataclass
class DraftRecord:
    tallies: dict[str, Tally] = field(default_factory=dict)  # by source
    # What each form cost when it was last chosen, and what drafts have saved so far, both in plain steps.
    prices: dict[Hashable, float] = field(default_factory=dict)
    saved: float = 0
    # The latest of its first `read` tokens, one character each, so that `str.rfind` can search them.
    text: str = ""
    read: int = 0
