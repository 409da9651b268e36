"""How much a server takes on."""

from dataclasses import dataclass

from samebits.settings import check_size


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_body_bytes: int = 8 << 20
    max_queue: int = 1024  # samples, running or waiting

    def __post_init__(self) -> None:
        check_size("max_body_bytes", self.max_body_bytes)
        check_size("max_queue", self.max_queue)
