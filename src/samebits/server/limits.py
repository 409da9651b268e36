"""How much a server takes on."""

from dataclasses import dataclass, fields

from samebits.settings import check_size


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_body_bytes: int = 8 << 20
    max_queue: int = 1024  # samples, running or waiting
    max_reply_tokens: int = 1 << 23  # of prompt and answer, over all of a request's samples
    max_reply_logprobs: int = 1 << 21  # alternatives included
    client_timeout: int = 60  # seconds to send a request, or to read more of its reply

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, check_size(field.name, getattr(self, field.name)))
