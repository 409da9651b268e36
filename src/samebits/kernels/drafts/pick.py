"""What follows a draft's pick: finding its runner-up, and advancing its sequence past it."""

import triton
import triton.language as tl

from samebits import draft_args
from samebits.draft_args import AdvanceArgs
from samebits.kernels import pdl
from samebits.kernels.sample.kernel import BEST, BEST_TOKEN, BLOCK
from samebits.kernels.sample.noise import gumbel

MAX_NODES, KEY_FACTOR = tl.constexpr(draft_args.MAX_NODES), tl.constexpr(draft_args.KEY_FACTOR)


@triton.jit
def advance_kernel(p: AdvanceArgs, s: tl.tuple, c: tl.constexpr) -> None:
    """A block to a sequence. Sampling has left each block's winner, so only the pick's block is reread."""
    pdl.release(c)
    pdl.wait(c)
    row = tl.program_id(0).to(tl.int64)
    picked, key = tl.load(p.tokens + row * s.tokens[0]), tl.load(p.keys + row * s.keys[0])
    length, start = tl.load(p.lengths + row * s.lengths[0]), tl.load(p.starts + row * s.starts[0])
    temperature = tl.load(p.temperature + row * s.temperature[0])
    sample_index = tl.load(p.sample_index + row * s.sample_index[0])

    block = tl.arange(0, triton.next_power_of_2(c.blocks))
    planes, other = p.blocks + row * s.blocks[0] + block, (block < c.blocks) & (block != picked // BLOCK)
    far = tl.load(planes + BEST * c.blocks, other, float("-inf"))
    far_tokens = tl.load(planes + BEST_TOKEN * c.blocks, other, 0.0).to(tl.int32)
    token = picked // BLOCK * BLOCK + tl.arange(0, BLOCK)
    wanted = (token < c.vocabulary) & (token != picked)
    near = tl.load(p.logits + row * s.logits[0] + token, wanted, float("-inf"))
    near = tl.fma(gumbel(key, sample_index, length, token), temperature, near)
    best, last = tl.maximum(tl.max(far), tl.max(near)), c.vocabulary - 1
    runner_up = tl.minimum(
        tl.min(tl.where(far == best, far_tokens, last)), tl.min(tl.where(near == best, token, last))
    )

    # Every thread must have read the key and the length before any stores them.
    tl.debug_barrier()
    level = length - start - 1
    drafting = (level >= 0) & (level < MAX_NODES)
    tl.store(p.picks + row * MAX_NODES + level, picked, drafting)
    tl.store(p.runners_up + row * MAX_NODES + level, runner_up, drafting)
    tl.store(p.keys + row * s.keys[0], key * KEY_FACTOR + picked, drafting)
    tl.store(p.lengths + row * s.lengths[0], length + 1, drafting)
