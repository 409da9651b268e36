"""Beams that share a prompt: it is stored once and read once a step, and reordering beams moves no key.

Random vectors stand in for a model's. For a whole checkpoint, `LLM.beam_search` does the same.

python examples/shared_prefix_beams.py
"""

import torch

import samebits as sb

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HEADS, KV_HEADS, HEAD_SIZE, PAGE_SIZE = 4, 2, 32, 32
WIDTH, PROMPT_PAGES, STEPS = 4, 4, 3
PROMPT = PROMPT_PAGES * PAGE_SIZE


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def ints(values: object) -> torch.Tensor:
    return torch.tensor(values, device=DEVICE, dtype=torch.int32)


torch.manual_seed(0)
cache = random(2, PROMPT_PAGES + WIDTH, PAGE_SIZE, KV_HEADS, HEAD_SIZE)
# Every beam lists the prompt's pages, then one of its own.
table = ints([[*range(PROMPT_PAGES), PROMPT_PAGES + beam] for beam in range(WIDTH)])
# Beam w reads position j from beam sources[0, w, j].
sources = ints([[[0] * (PROMPT + STEPS)] * WIDTH])
sharing = {"page_table": table, "beam_indices": sources, "shared_prefix": (ints([0, WIDTH]), ints([PROMPT]))}
# Only to check the result: a whole copy of the keys and values for each beam.
copies = cache[:, table].flatten(2, 3)

for position in range(PROMPT, PROMPT + STEPS):
    parents = torch.randint(WIDTH, (WIDTH,), device=DEVICE)  # a search would pick these by score
    sources[0] = sources[0, parents]
    sources[0, :, position] = ints(range(WIDTH))
    q, k, v = random(WIDTH, HEADS + 2 * KV_HEADS, HEAD_SIZE).split([HEADS, KV_HEADS, KV_HEADS], 1)
    lengths = ints([position + 1] * WIDTH)
    out = sb.attention(q, *cache, lengths, new_kv=(k, v), **sharing)

    copies = copies[:, parents]
    assert torch.equal(out, sb.attention(q, *copies, lengths, new_kv=(k, v)))

print(f"{WIDTH} beams in {cache.shape[1]} pages have the bits of {WIDTH} separate sequences")
