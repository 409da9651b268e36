"""Recurrent layers on a padded batch, with their states in transformers' cache."""

from typing import Any

import torch

from samebits.delta_args import NO_SLOT
from samebits.operands import DeltaRule, DeltaState


def row_sequences(mask: torch.Tensor | None, rows: int, columns: int, device: torch.device) -> dict[str, Any]:
    """The keywords of `delta_rule` that give row i slot i. Padding is a sequence with no slot."""
    ends = torch.arange(0, (rows + 1) * columns, columns, dtype=torch.int32, device=device)
    if mask is None:
        return {} if columns == 1 else {"q_starts": ends, "max_q_len": columns}
    counts = mask[:, -columns:].to(device, torch.bool).cumsum(1, dtype=torch.int32)
    firsts = ends[:-1] + (counts == 0).sum(1, dtype=torch.int32)
    starts = torch.stack([ends[:-1], firsts, firsts + counts[:, -1]], 1).flatten()
    sources = torch.full_like(starts, NO_SLOT)
    sources[1::3] = torch.arange(rows, device=device)
    return {"q_starts": torch.cat([starts, ends[-1:]]), "max_q_len": columns, "sources": sources}


def cached_state(layer: Any, rule: DeltaRule, rows: int, columns: int, dtype: torch.dtype) -> DeltaState:
    """The state in a layer of the cache, which from now on counts `columns` more tokens.

    Its tensors have our layout, with the rows along the first dimension, where transformers reorders them.
    """
    if layer.record_past:
        raise ValueError(
            "the cache records past states, as in assisted generation, which recurrent layers do not "
            "implement under patch; samebits.LLM speculates on them"
        )
    if not layer.is_recurrent_states_initialized[0]:
        matrices, history = rule.new_state(rows, dtype)
        layer.lazy_initialization(conv_states=history, recurrent_states=matrices)
    layer.has_previous_state[0] = True
    # Only later versions of transformers count a recurrent layer's tokens.
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.add_(columns)
    return DeltaState(layer.recurrent_states[0], layer.conv_states[0])
