"""Sampling by Gumbel-max, with the kernels' noise, and log-probabilities."""

import numpy as np
import torch

from samebits.cpu.fixed import row_sum, widen

WORD = 0xFFFFFFFF


def philox(seed: int, sample_index: int, position: int, tokens: torch.Tensor) -> torch.Tensor:
    """Return the first word of Philox-4x32-10 for each token id, at (token, position, sample_index, 0)."""
    key = [seed & WORD, seed >> 32 & WORD]
    ids = tokens.numpy()
    counters: list[np.ndarray] = [np.array(x, np.uint64, ndmin=1) for x in (ids, position, sample_index, 0)]
    a, b, c, d = counters
    for _ in range(10):
        left, right = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = right >> 32 ^ b ^ key[0], right & WORD, left >> 32 ^ d ^ key[1], left & WORD
        key = [key[0] + 0x9E3779B9 & WORD, key[1] + 0xBB67AE85 & WORD]
    return torch.from_numpy(a.astype(np.int64))


def gumbel_of_bits(bits: torch.Tensor) -> torch.Tensor:
    uniform = ((bits.double() + 0.5) / 2**32).clamp(max=1 - 2**-24)
    return -torch.log(-torch.log1p(-uniform))


def _floor(x: torch.Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> torch.Tensor:
    """The smallest logit that passes the filters."""
    floor = x.max() + temperature * x.new_tensor(min_p).log()
    if 0 < top_k < len(x):
        x = x[x >= x.topk(top_k).values[-1]]
    if top_p < 1:
        # NumPy's sort is the faster, as it finds no indices.
        x = -torch.from_numpy(np.sort(-x.numpy()))
        mass = torch.exp((x - x[0]) / temperature).cumsum(0)
        x = x[: 1 + int((mass[:-1] < top_p * mass[-1]).sum())]
    return torch.maximum(floor, x.min())


def pick(logits: torch.Tensor, **settings: torch.Tensor | None) -> torch.Tensor:
    """One token for each row, each worked out alone."""
    tokens = []
    for index, row in enumerate(logits.detach()):
        given = {name: values[index].item() for name, values in settings.items() if values is not None}
        x, temperature = row.double(), given.get("temperature", 0)
        if temperature > 0 and x.max().isfinite():
            floor = _floor(
                x, temperature, int(given.get("top_k", 0)), given.get("top_p", 1), given.get("min_p", 0)
            )
            seed, sample, position = (
                int(given.get(name, 0)) for name in ("seed", "sample_index", "position")
            )
            kept = (x >= floor).nonzero()[:, 0]
            noise = gumbel_of_bits(philox(seed, sample, position, kept))
            tokens.append(kept[(x[kept] + temperature * noise).argmax()])
        else:
            tokens.append(x.argmax())
    return torch.stack(tokens)


def logprobs(
    logits: torch.Tensor, tokens: torch.Tensor, temperature: torch.Tensor | None = None
) -> torch.Tensor:
    wrong = (tokens < 0) | (tokens >= logits.shape[1])
    if wrong.any():
        raise ValueError(f"tokens holds {tokens[wrong][0]}; it must be from 0 to {logits.shape[1] - 1}")
    x = widen(logits)
    below = x - x.amax(1, keepdim=True)
    if temperature is not None:
        below /= temperature.masked_fill(temperature == 0, 1)[:, None]
    return (below.gather(1, tokens.long()[:, None]) - row_sum(below.exp()).log())[:, 0]
