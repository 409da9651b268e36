"""The suite of `delta_rule`, on a layer of Qwen3.5-9B."""

from collections.abc import Iterator
from functools import partial

import torch

from samebits.bench.measure import measure
from samebits.bench.report import Measurement
from samebits.delta_args import Heads
from samebits.operands import DeltaRule, Norm
from samebits.ops.delta.op import delta_rule
from samebits.ops.gradients.delta import chunked_rule

HEADS = Heads(16, 32, 128, 128, 4)
# As (sequences, tokens of each).
CASES = ((1, 1), (8, 1), (32, 1), (1, 4), (8, 4), (1, 16), (1, 512), (8, 1024), (1, 8192))
# The copies' states take at least this much, so that none stays in L2.
COLD_BYTES = 256 << 20


class DeltaCase:
    """The states start empty, and each copy has slots of its own."""

    def __init__(self, sequences: int, tokens: int, heads: Heads = HEADS, device: str = "cuda") -> None:
        normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
        count = heads.value_heads
        norm = Norm(normal(heads.value_dim), 1e-6)
        self.rule = DeltaRule(
            normal(heads.channels, heads.taps), normal(count) - 3, normal(count), norm, heads.key_heads
        )
        self.heads, self.starts = heads, list(range(0, (sequences + 1) * tokens, tokens))
        self.inputs = normal(sequences * tokens, sum(heads.widths)).split_with_sizes(heads.widths, 1)
        self.bytes = 2 * sum(part.nbytes for part in self.rule.new_state(sequences))
        self.copies = self.calls = min(max(2 * COLD_BYTES // self.bytes, 2), 128 if tokens < 64 else 2)
        self.states = [self.rule.new_state(sequences) for _ in range(self.copies)]
        self.q_starts = None if tokens == 1 else torch.tensor(self.starts, dtype=torch.int32, device=device)
        self.out = normal(0)

    def call(self, index: int) -> torch.Tensor:
        qkv, gate, b, a = self.inputs
        options = {"q_starts": self.q_starts, "max_q_len": self.starts[1]}
        return delta_rule(qkv, gate, b, a, self.rule, self.states[index], **options, pdl="early")  # type: ignore[arg-type]

    def expected(self) -> torch.Tensor:
        rule = self.rule
        inputs = [x.float() for x in (*self.inputs, rule.conv, rule.a_log, rule.dt_bias, rule.norm.weight)]
        return chunked_rule(inputs, self.heads, rule.norm.eps, self.starts)


def delta_suite(suite: str) -> Iterator[Measurement]:
    for sequences, tokens in CASES:
        label = f"{sequences} x {tokens} tokens"
        yield measure(suite, label, DeltaCase(sequences, tokens), {}, bound_by_reads=tokens <= 16)
