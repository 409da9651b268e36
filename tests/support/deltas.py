"""Random inputs of `delta_rule`, as columns of one projection."""

from typing import NamedTuple

import torch

import samebits as sb
from samebits.delta_args import Heads
from tests.oracle.delta import delta_rule
from tests.support.caches import ints

SMALL, QWEN = Heads(1, 2, 32, 32, 4), Heads(1, 2, 128, 128, 4)


class Deltas(NamedTuple):
    projected: torch.Tensor
    rule: sb.DeltaRule

    def inputs(self, rows=slice(None)):
        heads = len(self.rule.a_log)
        widths = [len(self.rule.conv), heads * len(self.rule.norm.weight), heads, heads]
        return self.projected[rows].split(widths, 1)

    @property
    def weights(self):
        return self.rule.conv, self.rule.a_log, self.rule.dt_bias, self.rule.norm.weight

    def __call__(self, rows=slice(None), state=None, counts=None, **options):
        """By default the rows are one sequence. Slots may be given as lists."""
        inputs, device = self.inputs(rows), self.projected.device
        starts = ints([0, *(counts or [len(inputs[0])])], device).cumsum(0, dtype=torch.int32)
        options = {name: ints(x, device) if isinstance(x, list) else x for name, x in options.items()}
        options = {"q_starts": starts, "out_dtype": torch.float32} | options
        return sb.delta_rule(*inputs, self.rule, state, **options)

    def in_torch(self, rows=slice(None), dtype=torch.float64):
        return delta_rule(*self.inputs(rows), *self.weights, self.rule.key_heads, self.rule.norm.eps, dtype)

    def new_state(self, slots, fill=0):
        return sb.DeltaState(*(x.fill_(fill) for x in self.rule.new_state(slots, self.projected.dtype)))


def random_deltas(tokens, device, heads=SMALL, dtype=torch.bfloat16):
    """The first head forgets slowly, and the last one at once."""
    count = heads.value_heads
    projected = torch.randn(tokens, heads.channels + count * (heads.value_dim + 2), device=device).to(dtype)
    conv = torch.randn(heads.channels, heads.taps, device=device) / 2
    a_log, dt_bias = torch.linspace(-4, 2, count, device=device), torch.randn(count, device=device)
    norm = sb.Norm(torch.rand(heads.value_dim, device=device) + 0.5, 1e-6)
    return Deltas(projected, sb.DeltaRule(conv, a_log, dt_bias, norm, heads.key_heads))
