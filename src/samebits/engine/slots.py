"""What running sequences keep on the device that is too large to move with their rows.

The scheduler gives a request a slot when it starts, and takes it back when it ends or is preempted. Steps run
in order, so the slot can be loaded for its next owner while a step of the last one is still on its way.
"""

from collections.abc import Sequence

import numpy as np
import torch

from samebits.engine.masks import DeviceMasks
from samebits.engine.request import Request
from samebits.engine.rows import FIELD_NAMES, Rows
from samebits.engine.transfer import upload
from samebits.logit_bias import MAX_BIAS_VALUES
from samebits.ops import penalties
from samebits.ops.drafts import Drafts
from samebits.penalty_args import BIAS_SHIFT, IN_PROMPT, IS_STOP, MAX_COUNT, CountArgs, ProcessArgs

# The fields of a row that `process` takes under their own names.
_ROW_FIELDS = [name for name in ProcessArgs._fields if name in FIELD_NAMES]


def slot_bytes(slots: int, rows: int, vocabulary: int) -> int:
    """The memory of `Slots`."""
    return 4 * ((slots + rows) * vocabulary + slots * (1 + MAX_BIAS_VALUES)) + rows * vocabulary // 8


def _contents(request: Request, vocabulary: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the tokens whose words are not 0, those words, and the request's different biases."""
    params, words = request.params, np.zeros(vocabulary, np.uint32)
    output, counts = np.unique(np.array(request.tokens, np.int64), return_counts=True)
    words[output] = counts.clip(max=MAX_COUNT)
    if params.repetition_penalty != 1:
        words[request.prompt] |= IN_PROMPT
    words[[token for token in request.stops if 0 <= token < vocabulary]] |= IS_STOP
    bias = params.logit_bias or {}
    values, indices = np.unique(np.array(list(bias.values()), np.float32), return_inverse=True)
    words[list(bias)] |= (1 + indices).astype(np.uint32) << BIAS_SHIFT
    tokens = np.flatnonzero(words != 0)
    return tokens, words[tokens].view(np.int32), values


class Slots:
    """Each slot's token counts, marks and biases (see `penalty_args`), and up to `rows` processed logits."""

    def __init__(self, slots: int, rows: int, vocabulary: int, device: torch.device) -> None:
        # A slot is read only after it has been loaded, so the CPU's memory is untouched until then.
        self._words = torch.empty(slots, vocabulary, dtype=torch.int32, device=device)
        self._biases = torch.zeros(slots, 1 + MAX_BIAS_VALUES, dtype=torch.float32, device=device)
        self._logits = torch.empty(rows, vocabulary, dtype=torch.float32, device=device)
        self.masks = DeviceMasks(rows, vocabulary, device)

    def load(self, requests: Sequence[Request]) -> None:
        """Fill each request's slot from its settings, its prompt and its output so far."""
        vocabulary, device = self._words.shape[1], self._words.device
        places, words = [], []
        biases = np.zeros((len(requests), 1 + MAX_BIAS_VALUES), np.float32)
        for row, request in enumerate(requests):
            tokens, own_words, values = _contents(request, vocabulary)
            places.append(request.slot * vocabulary + tokens)
            words.append(own_words)
            biases[row, 1 : 1 + len(values)] = values
        slots = upload([request.slot for request in requests], device, torch.int64)
        self._biases.index_copy_(0, slots, upload(biases, device, torch.float32))
        self._words.index_fill_(0, slots, 0).view(-1).index_copy_(
            0, upload(np.concatenate(places), device, torch.int64), upload(np.concatenate(words), device)
        )

    def process(
        self, rows: Rows, logits: torch.Tensor, drafted: Drafts | None = None, masked: bool = False
    ) -> torch.Tensor:
        """The logits that decide each row's pick. They last until the next call.

        With `drafted` there is a row for each node, whose counts take in the drafts on its path. `masks`
        apply only if it is `masked`, since a drafter runs before they are known.
        """
        fields = {name: rows.field(name) for name in _ROW_FIELDS}
        drafts = drafted._asdict() if drafted else {}
        if masked:
            fields |= {"allowed": self.masks.words, "allowed_row": self.masks.rows[: len(logits)]}
        out = self._logits[: len(logits)]
        penalties.process(ProcessArgs(logits, out, self._words, self._biases, **fields, **drafts))
        return out

    def commit(self, rows: Rows, outcomes: torch.Tensor) -> None:
        """Count the tokens in each sequence's outcomes [S, nodes, words]."""
        penalties.count(CountArgs(self._words, rows.field("slot"), rows.field("processed"), outcomes[..., 0]))

    def sample(self, rows: Rows, logits: torch.Tensor) -> None:
        """Process, sample and commit, for rows with no drafts."""
        rows.sample(logits, self.process(rows, logits, masked=True))
        self.commit(rows, rows.outcomes[:, None])
