"""The gradients of `delta_rule` on whole sequences, by torch's autograd through the rule's chunked form.

Within a chunk, the changes that its tokens make to the state solve one triangular system. So only the chunks
of a sequence follow one another, and all else is batched products.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from samebits.cpu.delta import by_head
from samebits.delta_args import UNIT_EPS, DeltaArgs, Heads
from samebits.operands import delta_heads
from samebits.ops.autograd import Run, backward_pass

CHUNK = 64
# The arguments that can have a gradient come first.
_INPUTS = DeltaArgs._fields.index("matrices")


class _Chunks(NamedTuple):
    """Every sequence's first chunk, longest sequence first, then every second chunk, and so on."""

    tokens: torch.Tensor  # [chunks, CHUNK]: places in the batch, where T stands for padding
    positions: torch.Tensor  # [T]: each token's place in its sequence
    rounds: list[int]  # how many sequences have a first chunk, a second one, and so on

    @classmethod
    def of(cls, starts: list[int], device: torch.device) -> "_Chunks":
        spans = sorted(pairwise(starts), key=lambda span: span[0] - span[1])
        offsets = range(0, spans[0][1] - spans[0][0], CHUNK)
        rounds = [[(first + at, end) for first, end in spans if first + at < end] for at in offsets]
        firsts, ends = torch.tensor([span for each in rounds for span in each], device=device).T[..., None]
        tokens = firsts + torch.arange(CHUNK, device=device)
        positions = torch.cat([torch.arange(end - first) for first, end in pairwise(starts)]).to(device)
        return cls(tokens.masked_fill(tokens >= ends, starts[-1]), positions, list(map(len, rounds)))

    def gather(self, x: torch.Tensor) -> torch.Tensor:
        """From [T, H, D] to [chunks, H, CHUNK, D]. Padding is 0, which leaves a state as it is."""
        padded = F.pad(x, (0, 0, 0, 0, 0, 1)).index_select(0, self.tokens.flatten())
        return padded.unflatten(0, self.tokens.shape).transpose(1, 2)

    def scatter(self, x: torch.Tensor) -> torch.Tensor:
        places = self.tokens.flatten().argsort()[: len(self.positions)]
        return x.transpose(1, 2).flatten(0, 1).index_select(0, places)


def _convolved(qkv: torch.Tensor, conv: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    total = qkv * conv[:, -1]
    for back in range(1, conv.shape[1]):
        earlier = F.pad(qkv, (0, 0, back, 0))[: len(qkv)].masked_fill(positions[:, None] < back, 0)
        total = total + earlier * conv[:, -1 - back]
    return F.silu(total)


def _unit(x: torch.Tensor) -> torch.Tensor:
    return x * (x.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt()


def _reads(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    log_decay: torch.Tensor,
    rate: torch.Tensor,
    rounds: list[int],
) -> torch.Tensor:
    """Each tensor is [chunks, H, CHUNK, columns]."""
    so_far = log_decay.cumsum(2)
    later = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=q.device).triu(1)
    # How much of token j's change is left at token i, and how much of the chunk's first state.
    left, of_first = (so_far - so_far.mT).masked_fill(later, -torch.inf).exp(), so_far.exp()
    solved = torch.linalg.solve_triangular(
        rate * left * (k @ k.mT), rate * torch.cat([v, k * of_first], 3), upper=False, unitriangular=True
    )
    if_empty, by_state = solved.split_with_sizes([v.shape[3], k.shape[3]], 3)
    parts = (if_empty, by_state, (k * left[:, :, -1, :, None]).mT, of_first[:, :, -1:])
    state, states, changes = v.new_zeros(rounds[0], v.shape[1], k.shape[3], v.shape[3]), [], []
    for alone, erased, keys, kept in zip(*(x.split_with_sizes(rounds) for x in parts), strict=True):
        states.append(state := state[: len(alone)])
        changes.append(alone - erased @ state)
        state = state * kept + keys @ changes[-1]
    return (q * of_first) @ torch.cat(states) + (left * (q @ k.mT)) @ torch.cat(changes)


def chunked_rule(inputs: list[torch.Tensor], heads: Heads, eps: float, starts: list[int]) -> torch.Tensor:
    """The op in torch, from its first eight tensors in float32."""
    qkv, gate, b, a, conv, a_log, dt_bias, norm = inputs
    chunks = _Chunks.of(starts, qkv.device)
    mixed = chunks.gather(by_head(_convolved(qkv, conv, chunks.positions), heads))
    q, k, v = mixed.split_with_sizes([heads.key_dim, heads.key_dim, heads.value_dim], 3)
    log_decay, rate = (
        chunks.gather(x[..., None]) for x in (-a_log.exp() * F.softplus(a + dt_bias), b.sigmoid())
    )
    reads = chunks.scatter(
        _reads(_unit(q) * heads.key_dim**-0.5, _unit(k), v, log_decay, rate, chunks.rounds)
    )
    return F.rms_norm(reads, [heads.value_dim], norm, eps).flatten(1) * F.silu(gate)


class _Delta(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, options: Any, *args: Any) -> torch.Tensor:
        ctx.key_heads, ctx.eps, *_ = options
        ctx.save_for_backward(*args)
        return run(args, options)

    @staticmethod
    @backward_pass
    def backward(ctx: Any, d_out: torch.Tensor) -> tuple[Any, ...]:
        args = ctx.saved_tensors
        p, rest = DeltaArgs(*args), [None] * (len(args) - _INPUTS)
        if not len(d_out):
            return None, None, *map(torch.zeros_like, args[:_INPUTS]), *rest
        heads = delta_heads(p.conv.shape, len(p.a_log), len(p.norm), ctx.key_heads)
        starts = list(range(len(d_out) + 1)) if p.q_starts is None else p.q_starts.tolist()
        with torch.enable_grad():
            inputs = [x.detach().float().requires_grad_() for x in args[:_INPUTS]]
            out = chunked_rule(inputs, heads, ctx.eps, starts)
        return None, None, *torch.autograd.grad(out, inputs, d_out.float()), *rest


def record_delta(run: Run, args: tuple[Any, ...], options: Any) -> torch.Tensor | None:
    return _Delta.apply(run, options, *args) if DeltaArgs(*args).matrices is None else None
