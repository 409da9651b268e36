"""A batch with any mix of attention's features, and what each of its tokens would be in plain decoding."""

import random
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
import torch.nn.functional as F

import samebits as sb
from tests.support.caches import draft_mask, ints, joined, lay_out, random_sequence
from tests.support.weights import FP8


@dataclass(frozen=True)
class Features:
    dtype: torch.dtype = torch.bfloat16
    cache: torch.dtype | None = None  # 8-bit
    scales: str = "token"  # or "head" or "tensor"
    heads: tuple = (4, 2)
    d: int = 32
    dv: int = 32
    latent: bool = False
    page_size: int | None = 16
    head_major: bool = False
    v_table: bool = False
    window: int | None = None
    chunk: int | None = None
    softcap: float | None = None
    sinks: bool = False
    queries: int = 1  # the most of a sequence
    tree: bool = False
    beams: bool = False
    prefix: bool = False

    @classmethod
    def drawn(cls, seed):
        pick = random.Random(seed).choice
        d, latent, page_size = (
            pick([16, 48, 64, 96, 128, 128, 192, 256]),
            pick([0, 0, 0, 1]),
            pick([16, 32, 64, 128, None]),
        )
        queries = pick([1, 1, 3, 8, 40])
        return cls(
            dtype=pick([torch.bfloat16, torch.float16]),
            cache=pick([None, FP8, torch.int8]),
            scales=pick(["token", "token", "head", "tensor"]),
            heads=pick([(8, 2), (9, 3), (8, 8), (16, 1), (32, 8)]),
            d=d,
            dv=max(d // 3 * 2 // 16 * 16, 16) if latent else pick([d, d, 64]),
            latent=bool(latent) and d > 16,
            page_size=page_size,
            head_major=pick([False, True]),
            v_table=bool(page_size) and not latent and pick([False, False, True]),
            window=pick([None, None, 20, 300]),
            chunk=pick([None, None, None, 200]),
            softcap=pick([None, None, 3.0]),
            sinks=pick([False, True]),
            queries=queries,
            tree=queries > 1 and pick([False, True, True]),
            beams=pick([False, False, True]),
            prefix=pick([False, True]),
        )


MLA = {"d": 576, "dv": 512, "latent": True, "page_size": 64}
_128, _256 = {"heads": (8, 2), "d": 128, "dv": 128}, {"heads": (8, 2), "d": 256, "dv": 256}
# Calls that take Hopper's specialised kernel, and the SMs to plan for. With few, blocks fold their own lanes.
TALL = {
    "prefill": (Features(**_128, queries=90), 2),
    "padded heads": (
        Features(
            torch.float16, heads=(9, 3), d=96, dv=48, page_size=None, queries=70, softcap=3.0, sinks=True
        ),
        2,
    ),
    "fp8 window": (Features(**_128, cache=FP8, queries=90, window=300, v_table=True), 2),
    "int8 split": (Features(heads=(8, 2), d=64, dv=64, cache=torch.int8, scales="head", queries=20), 132),
    "tree split": (Features(**_128, queries=12, tree=True), 132),
    "fp8 tree": (Features(**_128, cache=FP8, queries=12, tree=True, chunk=1500), 2),
    "prefix": (Features(**_128, queries=20, prefix=True), 132),
    "256": (Features(**_256, queries=40, sinks=True), 2),
    "fp8 192 split": (Features(heads=(8, 2), d=192, dv=128, cache=FP8, queries=12, window=1000), 132),
    "mla": (Features(**MLA, heads=(40, 1), queries=3), 132),
}


class Scene:
    """Requests of three sequences each. A request's sequences begin alike, and under beams mix their keys."""

    WIDTH = 3

    def __init__(self, f, lengths, device):
        self.f, self.device, self.rng = f, device, random.Random(0)
        self.options = {"window": f.window, "chunk": f.chunk, "softcap": f.softcap}
        if f.sinks:
            self.options["sinks"] = torch.randn(f.heads[0], device=device) * 2
        self.static = [1.0, 1.0]
        if f.cache and f.scales != "token":
            self.static = (
                [0.03, 0.05]
                if f.scales == "tensor"
                else list(torch.rand(2, f.heads[1], device=device) / 50 + 0.03)
            )
            self.static[1] = self.static[not f.latent]
            self.options |= {"k_scale": self.static[0], "v_scale": self.static[1]}

        self.stored, self.counts, self.parents, self.prefixes, self.ancestry, logical = [], [], [], [], [], []
        for length in lengths:
            shared = max(length - f.queries - self.rng.choice([0, 5, 70]), 0)
            prompt, total = self._sequence(shared), length
            own = [self._sequence(total - shared + (0 if f.beams else 9 * i)) for i in range(self.WIDTH)]
            # Under beams only the first holds the prompt.
            beams = [
                joined([self._sequence(shared) if f.beams and i else prompt, x]) for i, x in enumerate(own)
            ]
            for beam in beams:
                ancestry = torch.randint(self.WIDTH, [total], device=device)
                ancestry[:shared] = 0
                logical.append(
                    joined(beams).pick(ancestry * total + torch.arange(total, device=device))
                    if f.beams
                    else beam
                )
                self.ancestry.append(F.pad(ancestry, (0, max(lengths) - total), value=-1))
                self.counts.append(
                    min(self.rng.choice([f.queries, f.queries, f.queries // 2]), total)
                    if f.queries > 1
                    else 1
                )
                self.parents.append(
                    [
                        self.rng.randint(max(i - 3, -1), i - 1) if f.tree else i - 1
                        for i in range(self.counts[-1])
                    ]
                )
            self.stored += beams
            self.prefixes.append(shared)

        paths = iter(draft_mask(self.parents, device)[1])
        self.tokens = [
            s.pick([*range(len(s) - count), *(len(s) - count + node for node in next(paths))])
            for s, count in zip(logical, self.counts, strict=True)
            for _ in range(count)
        ]
        self.q = torch.stack([token.q[-1] for token in self.tokens])

    def _sequence(self, length):
        f = self.f
        s = random_sequence(length, self.device, f.heads, f.d, f.dv, f.dtype)
        s.q *= 2
        if f.cache:
            s.k, s.v = ((x.float() * 30).clamp(-127, 127).to(f.cache) for x in (s.k, s.v))
            if f.scales == "token":
                s.k_scale, s.v_scale = (
                    torch.randn(2, length, f.heads[1], device=self.device).mul(0.5).exp() / 30
                )
        return replace(s, v=s.k[..., : f.dv], v_scale=s.k_scale) if f.latent else s

    def lay_out(self, sequences, *args, **layout):
        arguments = lay_out(sequences, *args, **layout)
        if self.f.latent:
            arguments["v_cache"] = arguments["k_cache"][..., : self.f.dv]
            arguments.pop("v_scale", None)
        return {**self.options, **arguments}

    def arguments(self, copies=1):
        """The featured call, with the whole batch repeated."""
        f, device = self.f, self.device
        call = self.lay_out(self.stored * copies, f.page_size, f.head_major, v_table=f.v_table)
        call["q"] = self.q.repeat(copies, 1, 1)
        if f.queries > 1:
            call |= {"q_starts": ints([0, *accumulate(self.counts * copies)], device), "max_q_len": f.queries}
        if f.tree:
            call["draft_mask"] = draft_mask(self.parents * copies, device)[0]
        if f.beams:
            call["beam_indices"] = torch.stack(self.ancestry * copies).int().unflatten(0, (-1, self.WIDTH))
        if f.prefix:
            starts = range(0, len(self.stored) * copies + 1, self.WIDTH)
            call["shared_prefix"] = ints(starts, device), ints(self.prefixes * copies, device)
        return call

    def decoded(self, rows):
        """Those tokens, each as the one query of a sequence that holds its path."""
        call = self.lay_out([self.tokens[row] for row in rows], 32)
        return sb.attention(self.q[rows], **call, out_dtype=torch.float32, return_lse=True)

    def plain(self, row, dtype):
        """A token's output by SDPA on the dequantised keys that it sees, and its lse in float64."""
        f, token = self.f, self.tokens[row]
        last, group = len(token) - 1, f.heads[0] // f.heads[1]
        low = max(last + 1 - (f.window or last + 1), last - last % (f.chunk or last + 1))
        k, v = (
            (
                x.double()
                * torch.as_tensor(static if scale is None else scale, device=x.device).float()[..., None]
            )[low:]
            .repeat_interleave(group, 1)
            .transpose(0, 1)
            for x, scale, static in zip(
                (token.k, token.v), (token.k_scale, token.v_scale), self.static, strict=True
            )
        )
        q = token.q[-1, :, None].double()
        scores = q @ k.mT * f.d**-0.5
        capped = torch.tanh(scores / f.softcap) * f.softcap if f.softcap else scores
        sinks = (
            self.options["sinks"].double() if f.sinks else torch.full([len(q)], -torch.inf, device=q.device)
        )
        lse = torch.logaddexp(capped.logsumexp(-1)[:, 0], sinks)
        if dtype == torch.float64:
            return (torch.exp(capped - lse[:, None, None]) @ v)[:, 0], lse
        # A sink is one more key, with a value of zero. It and the cap enter as a bias.
        width = max(f.d, f.dv)
        q, k, v = (F.pad(x, (0, width - x.shape[2], 0, x is not q))[None].to(dtype) for x in (q, k, v))
        bias = torch.cat([capped - scores, sinks.double()[:, None, None]], -1)[None].to(dtype)
        return F.scaled_dot_product_attention(q, k, v, bias, scale=f.d**-0.5)[0, :, 0, : f.dv], lse
