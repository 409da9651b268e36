from collections import Counter

import torch
from transformers import RepetitionPenaltyLogitsProcessor


def processed(logits, params, prompt, output, stops):
    """The float64 logits [V] that decide the token after `prompt` and `output`."""
    x = logits.double().cpu().clone()
    for token, bias in (params.logit_bias or {}).items():
        x[token] += bias
    repetition = RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))
    x = repetition(torch.tensor([prompt + output]), x[None])[0]
    for token, count in Counter(output).items():
        x[token] -= count * params.frequency_penalty + params.presence_penalty
    if len(output) < params.min_tokens:
        x[list(stops)] = -torch.inf
    return x
