"""The state of running sequences, which lives and advances on the device: one row to a sequence."""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch

from samebits.delta_args import NO_SLOT
from samebits.draft_args import KEY_FACTOR
from samebits.engine.request import Request
from samebits.engine.states import StateUse
from samebits.engine.transfer import upload
from samebits.kernels.sample.kernel import SampleArgs
from samebits.models.decoder import PDL, Batch
from samebits.models.states import StateSlots
from samebits.ops import drafts
from samebits.ops.launch import cdiv
from samebits.ops.sample import logprobs, sample
from samebits.sampling_params import FIELDS
from samebits.settings import SETTINGS

_SETTINGS = [name for name, field in FIELDS.items() if field.in_row]
_settings_of = attrgetter(*_SETTINGS)
# The fields of a row, each 4 bytes but the key.
_FIELDS = np.dtype(
    [
        ("token", "i4"),  # the last one sampled, which is not yet in the cache
        ("logprob", "f4"),
        ("length", "i4"),  # of the sequence in the cache
        ("live", "i4"),  # 1, or 0 in a padding row, whose length stays 0
        ("key", "i8"),  # of the noise: a hash of the seed and the tokens in the cache
        ("sample_index", "i4"),
        ("slot", "i4"),
        ("processed", "i4"),  # 1 if its slot is loaded, and its picks are made from processed logits
        ("min_length", "i4"),  # of the sequence, before a stop token may follow
        ("logprob_temperature", "f4"),  # 0 unless it is `tempered`
        *((name, "i4") for name in StateUse._fields),  # a decode step reads only "state"
        *((name, "f4" if FIELDS[name].annotation is float else "i4") for name in _SETTINGS),
    ]
)
FIELD_NAMES = frozenset(_FIELDS.names or ())
# These are arguments of `sample` under their own names.
_SAMPLE_FIELDS = [name for name in SETTINGS if name in FIELD_NAMES]
# The page tables that follow the fields start on a multiple of 16 bytes.
_WORDS = 4 * cdiv(_FIELDS.itemsize, 16)
_DTYPES = {"i4": torch.int32, "i8": torch.int64, "f4": torch.float32}


def noise_key(seed: int, tokens: Sequence[int]) -> int:
    """The key that a row has once it has taken in these tokens one at a time."""
    terms = np.array([seed, *tokens], np.int64)[::-1]
    powers = np.full(len(terms), KEY_FACTOR, np.int64)
    powers[0] = 1
    return int(terms @ powers.cumprod())


class Rows(NamedTuple):
    """Views of an int32 matrix, each of whose rows holds the fields above and then its page tables."""

    words: torch.Tensor

    @classmethod
    def of(
        cls,
        requests: Sequence[Request],
        lengths: Sequence[int],
        width: int,
        device: torch.device,
        states: Sequence[StateUse] = (),
    ) -> "Rows":
        """Rows for `requests` at those lengths. Lengths beyond the requests make padding rows.

        The tables of all cache groups lie side by side, and share `width` columns equally.
        """
        words = np.zeros((len(lengths), _WORDS + width), np.int32)
        fields = words[:, : _FIELDS.itemsize // 4].view(_FIELDS)[:, 0]
        fields["top_p"] = 1
        fields["source"] = fields["state"] = fields["snapshot"] = NO_SLOT
        for index, (request, length) in enumerate(zip(requests, lengths, strict=False)):
            p = request.params
            fields[index] = (
                0,
                0,
                length,
                1,
                noise_key(request.seed, request.span(0, length))
                if p.temperature and length == request.inputs
                else 0,
                request.index,
                request.slot,
                request.processed,
                len(request.prompt) + min(p.min_tokens, request.budget),
                p.temperature * p.tempered,
                *(states[index] if states else StateUse()),
                *_settings_of(p),
            )
            for group, table in enumerate(request.tables):
                start = _WORDS + group * width // len(request.tables)
                words[index, start : start + len(table)] = table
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

    def map_new_pages(self, requests: Sequence[Request]) -> None:
        """Add to the first rows' tables the pages that their requests have gained."""
        places: list[int] = []
        pages: list[int] = []
        for row, request in enumerate(requests):
            if request.mapped < len(request.tables[0]):
                stride = self.words.shape[1]
                for group, table in enumerate(request.tables):
                    start = row * stride + _WORDS + group * (stride - _WORDS) // len(request.tables)
                    places += range(start + request.mapped, start + len(table))
                    pages += table[request.mapped :]
                request.mapped = len(request.tables[0])
        if pages:
            both = upload([places, pages], self.words.device)
            self.words.view(-1).index_put_((both[0],), both[1])

    def lengthen(self) -> Batch:
        """Make room for each row's token, and say where that is."""
        key = self.field("key")
        torch.add(self.field("token"), key, alpha=KEY_FACTOR, out=key)
        lengths = self.field("length").add_(self.field("live"))
        return Batch(lengths, self.page_table, slots=StateSlots(self.field("state")))

    def prefill_slots(self) -> StateSlots:
        source, state, *snapshots = map(self.field, StateUse._fields)
        return StateSlots(source, state, (snapshots[0], snapshots[1]))

    def branched(self, drafted: drafts.Drafts) -> "Rows":
        """For each node, its row's fields as they would be once the row has taken in the node's path."""
        nodes = Rows(self.words[:, :_WORDS].repeat(1, drafted.tokens.shape[1]).view(-1, _WORDS))
        drafts.branch(drafted, nodes.field("length"), nodes.field("key"))
        return nodes

    def sample_args(self) -> SampleArgs:
        """What `sample` gives its kernels, with no logits yet."""
        outputs = {"tokens": self.field("token"), "logprobs": self.field("logprob")}
        return SampleArgs(**dict.fromkeys(SampleArgs._fields) | self._sample_settings() | outputs)

    def _sample_settings(self) -> dict[str, torch.Tensor]:
        settings = {name: self.field(name) for name in _SAMPLE_FIELDS}
        return settings | {"seed": self.field("key"), "position": self.field("length")}

    def sample(self, logits: torch.Tensor, processed: torch.Tensor | None = None) -> None:
        """Pick each row's next token, with noise that follows from the seed and all the tokens before it.

        If there are `processed` logits they decide the pick, and `logits` still give its log-probability.
        """
        token, logprob = self.field("token"), self.field("logprob")
        sample(
            logits if processed is None else processed,
            **self._sample_settings(),
            out=(token, logprob),
            pdl=PDL,
        )
        if processed is not None:
            logprob.copy_(logprobs(logits, token, temperature=self.field("logprob_temperature"), pdl=PDL))
