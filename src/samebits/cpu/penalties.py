"""Penalties, biases and bans on tokens, a row at a time, with the kernels' float32 operations."""

import torch

from samebits.penalty_args import BIAS_MASK, BIAS_SHIFT, IN_PROMPT, IS_STOP, MAX_COUNT, CountArgs, ProcessArgs


def _drafts_on_path(a: ProcessArgs, row: int) -> list[int]:
    if a.tokens is None:
        return []
    sequence, node = divmod(row, a.tokens.shape[1])
    path = [i for i in range(1, node + 1) if a.mask is None or int(a.mask[sequence, node]) >> i & 1]
    return a.tokens[sequence, path].tolist()


def process(a: ProcessArgs) -> None:
    a.out.copy_(a.logits)
    for row in a.processed.nonzero()[:, 0].tolist():
        words = a.words[a.slot[row]]
        counts = words & MAX_COUNT
        for token in _drafts_on_path(a, row):
            counts[token] += 1
        counts.clamp_(max=MAX_COUNT)
        x = a.logits[row] + a.biases[a.slot[row]][words >> BIAS_SHIFT & BIAS_MASK]
        repetition = torch.where((counts > 0) | (words & IN_PROMPT != 0), a.repetition_penalty[row], 1.0)
        x = torch.where(x > 0, x / repetition, x * repetition)
        x -= a.frequency_penalty[row] * counts.float()
        x -= torch.where(counts > 0, a.presence_penalty[row], 0.0)
        if a.length[row] < a.min_length[row]:
            x.masked_fill_(words & IS_STOP != 0, -torch.inf)
        a.out[row] = x
    for row, index in enumerate(() if a.allowed is None else a.allowed_row.tolist()):
        if index >= 0:
            bits = a.allowed[index, :, None] >> torch.arange(32, dtype=torch.int32) & 1
            a.out[row].masked_fill_(bits.view(-1)[: a.out.shape[1]] == 0, -torch.inf)


def count(a: CountArgs) -> None:
    for slot, processed, tokens in zip(a.slot.tolist(), a.processed.tolist(), a.tokens.tolist(), strict=True):
        for token in tokens if processed else ():
            if token >= 0 and a.words[slot, token] & MAX_COUNT < MAX_COUNT:
                a.words[slot, token] += 1
