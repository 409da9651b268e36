"""A decode loop of your own on the ops: a small random model, a paged cache, and seeded sampling.

python examples/decode_loop.py
"""

from itertools import accumulate

import torch

import samebits as sb

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY, HIDDEN, MLP, LAYERS = 320, 128, 256, 2
HEADS, KV_HEADS, HEAD_SIZE = 4, 2, 32
PAGE_SIZE, PAGES_EACH = 32, 2


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16) / shape[-1] ** 0.5


def ints(values: object) -> torch.Tensor:
    return torch.tensor(values, device=DEVICE, dtype=torch.int32)


torch.manual_seed(0)
embedding, head = random(VOCABULARY, HIDDEN), random(VOCABULARY, HIDDEN)
layers = [
    (
        random((HEADS + 2 * KV_HEADS) * HEAD_SIZE, HIDDEN),  # Q, K and V
        random(HIDDEN, HEADS * HEAD_SIZE),
        random(2 * MLP, HIDDEN),  # gate, then up
        random(HIDDEN, MLP),
    )
    for _ in range(LAYERS)
]
norm = sb.Norm(embedding.new_ones(HIDDEN), eps=1e-5)
frequencies = 1e4 ** -(torch.arange(0, HEAD_SIZE, 2, device=DEVICE) / HEAD_SIZE)
rope = sb.Rope(sb.Rope.make_table(frequencies, PAGE_SIZE * PAGES_EACH))


def forward(tokens: torch.Tensor, caches: torch.Tensor, **batch: torch.Tensor) -> torch.Tensor:
    """The hidden states of tokens [T], whose keys and values go into the cache."""
    x = embedding[tokens]
    for (qkv, out, gate_up, down), cache in zip(layers, caches, strict=True):
        heads = sb.linear(x, qkv, norm=norm).view(len(x), -1, HEAD_SIZE)
        q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], 1)
        attended = sb.attention(q, *cache, new_kv=(k, v), rope=rope, **batch)
        x = sb.linear(attended.flatten(1), out, residual=x)
        x = sb.linear(sb.linear(x, gate_up, norm=norm, activation="swiglu"), down, residual=x)
    return x


def generate(prompts: list[list[int]], steps: int) -> list[list[tuple[int, float]]]:
    """Each prompt's new tokens, with their log-probabilities. The host waits only at the end."""
    pages = len(prompts) * PAGES_EACH
    caches = embedding.new_empty(LAYERS, 2, pages, PAGE_SIZE, KV_HEADS, HEAD_SIZE)
    table = ints(range(pages)).view(-1, PAGES_EACH)
    lengths, starts = ints([len(p) for p in prompts]), ints([0, *accumulate(map(len, prompts))])

    packed = ints([token for prompt in prompts for token in prompt])
    x = forward(packed, caches, seq_lens=lengths, page_table=table, q_starts=starts)[starts[1:] - 1]
    picks = []
    while True:
        logits = sb.linear(x, head, norm=norm, out_dtype=torch.float32)
        picks.append(sb.sample(logits, temperature=0.8, seed=7, position=lengths))
        if len(picks) == steps:
            break
        lengths = lengths + 1  # a length counts the new token
        x = forward(picks[-1][0], caches, seq_lens=lengths, page_table=table)
    tokens, logprobs = (torch.stack(column, 1).tolist() for column in zip(*picks, strict=True))
    return [list(zip(*row, strict=True)) for row in zip(tokens, logprobs, strict=True)]


prompt = [5, 17, 250]
(alone,) = generate([prompt], 8)
assert generate([[9, 8, 7, 6], prompt], 8)[1] == alone
print("The same bits alone and in a batch:", [token for token, _ in alone])
