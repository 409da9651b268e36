"""The state of running sequences, which lives and advances on the device: one row to a sequence."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from samebits.engine.request import Request
from samebits.models.decoder import PDL
from samebits.ops.launch import cdiv
from samebits.ops.sample import sample

# The fields of a row, each 4 bytes but the seed.
_FIELDS = np.dtype(
    [
        ("token", "i4"),  # the last one sampled, which is not yet in the cache
        ("logprob", "f4"),
        ("length", "i4"),  # of the sequence in the cache
        ("live", "i4"),  # 1, or 0 in a padding row, whose length stays 0
        ("seed", "i8"),
        ("temperature", "f4"),
        ("top_k", "i4"),
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("tempered", "i4"),
        ("unused", "i4"),
    ]
)
_WORDS = _FIELDS.itemsize // 4
_DTYPES = {"i4": torch.int32, "i8": torch.int64, "f4": torch.float32}


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    """Send host values to the device without waiting for it."""
    host = torch.as_tensor(values, dtype=dtype)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


class Rows(NamedTuple):
    """Views of an int32 matrix, each of whose rows holds the fields above and then a page table."""

    words: torch.Tensor

    @classmethod
    def of(
        cls, requests: Sequence[Request], lengths: Sequence[int], width: int, device: torch.device
    ) -> "Rows":
        """Rows for `requests` at those lengths. Lengths beyond the requests make padding rows."""
        words = np.zeros((len(lengths), _WORDS + cdiv(width, 4) * 4), np.int32)
        fields = words[:, :_WORDS].view(_FIELDS)[:, 0]
        fields["top_p"] = 1
        for index, (request, length) in enumerate(zip(requests, lengths, strict=False)):
            p = request.params
            fields[index] = (
                0,
                0,
                length,
                1,
                request.seed,
                p.temperature,
                p.top_k,
                p.top_p,
                p.min_p,
                p.tempered,
                0,
            )
            words[index, _WORDS : _WORDS + len(request.pages)] = request.pages
        return cls(upload(words, device))

    def field(self, name: str) -> torch.Tensor:
        dtype, offset = _FIELDS[name], _FIELDS.fields[name][1]  # type: ignore[index]
        return self.words.view(_DTYPES[dtype.str[1:]])[:, offset // dtype.itemsize]

    @property
    def outcomes(self) -> torch.Tensor:
        """Each row's token, and the bits of its log-probability."""
        return self.words[:, :2]

    @property
    def page_table(self) -> torch.Tensor:
        return self.words[:, _WORDS:]

    def sample(self, logits: torch.Tensor) -> None:
        """Pick each row's next token. Its noise is tied to the position that the token will take."""
        settings = {
            name: self.field(name) for name in ("temperature", "top_k", "top_p", "min_p", "seed", "tempered")
        }
        out = self.field("token"), self.field("logprob")
        sample(logits, **settings, position=self.field("length"), out=out, pdl=PDL)
