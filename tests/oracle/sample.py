"""The sampler's noise, and log-probabilities."""

import torch

WORD = 2**32


def _multiply(x, constant):
    """Return the high and low words of x * constant. Taking 16 bits at a time keeps it within int64."""
    low = x * (constant % 2**16)
    middle = x * (constant >> 16) + (low >> 16)
    return middle >> 16, middle % 2**16 * 2**16 + low % 2**16


def philox(seed, sample_index, position, tokens):
    """Return the first word of Philox-4x32-10 for each token id, at (token, position, sample_index, 0)."""
    words = [tokens, *(torch.full_like(tokens, n) for n in (position, sample_index, 0))]
    for step in range(10):
        keys = (seed + step * 0x9E3779B9) % WORD, ((seed >> 32) + step * 0xBB67AE85) % WORD
        (high0, low0), (high2, low2) = _multiply(words[0], 0xD2511F53), _multiply(words[2], 0xCD9E8D57)
        words = [high2 ^ words[1] ^ keys[0], low2, high0 ^ words[3] ^ keys[1], low0]
    return words[0]


def gumbel(bits):
    """Return the Gumbel noise of 32 random bits. The uniform number stays a float32 step above 0."""
    uniform = (1 - (bits.double() + 0.5) / WORD).clamp(min=2.0**-24)
    return -(-uniform.log()).log()


def logprobs(logits, tokens, temperature=1.0):
    return (logits.double() / temperature).log_softmax(1).gather(1, tokens.long()[:, None])[:, 0]
