"""The gradients of `experts`. Tokens are sorted by expert, and the first projection is computed again."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from samebits.formats import PLAIN
from samebits.ops.autograd import Run, backward_pass
from samebits.ops.experts.launches import ExpertsArgs, Options
from samebits.ops.gradients.elementwise import gate, gate_gradient
from samebits.settings import as_python


class _Visits(NamedTuple):
    """Each pair of a token and one of its experts, in the order of the experts."""

    order: torch.Tensor  # the place of each among the [T x slots] pairs
    experts: torch.Tensor
    counts: list[int]  # for each expert

    def multiply(self, rows: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
        """Each visit's row times its expert's matrix."""
        out = rows.new_empty(len(rows), matrices.shape[2])
        for part, matrix, into in zip(rows.split(self.counts), matrices, out.split(self.counts), strict=True):
            if len(part):
                torch.mm(part, matrix, out=into)
        return out

    def weight_gradient(self, d_product: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        out = rows.new_zeros(len(self.counts), d_product.shape[1], rows.shape[1])
        for d_part, part, into in zip(
            d_product.split(self.counts), rows.split(self.counts), out, strict=True
        ):
            if len(part):
                torch.mm(d_part.T, part, out=into)
        return out

    def bias_gradient(self, d_sums: torch.Tensor) -> torch.Tensor:
        return torch.stack([part.sum(0, dtype=torch.float32) for part in d_sums.split(self.counts)])

    def by_token(self, values: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        return torch.empty_like(values).index_copy_(0, self.order, values).unflatten(0, shape)


def _scaled(rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """The product is taken in float32, and rounded once."""
    return torch.mul(rows, weights, out=torch.empty_like(rows))


def _row_dots(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a.float() * b).sum(1)


def _gradients(a: ExpertsArgs, o: Options, wanted: ExpertsArgs, d_out: torch.Tensor) -> dict[str, Any]:
    count, on_input = len(a.gate_up), o.weigh == "input"
    shared = torch.arange(count - o.shared, count, device=a.x.device)
    ids = torch.cat([a.ids.long(), shared.expand(len(a.x), -1)], 1)
    experts, order = ids.flatten().sort(stable=True)
    visits = _Visits(order, experts, experts.bincount(minlength=count).tolist())
    tokens = order // ids.shape[1]
    weights = F.pad(a.weights.float(), (0, o.shared), value=1.0).flatten()[order, None]

    x, d_part = a.x.index_select(0, tokens), d_out.to(a.x.dtype).index_select(0, tokens)
    product = visits.multiply(x, a.gate_up.mT)
    sums = _scaled(product, weights) if on_input else product
    if a.gate_up_bias is not None:
        sums = (sums + a.gate_up_bias[experts]).to(x.dtype)
    hidden, d_hidden = gate(sums, o.activation, x.dtype), visits.multiply(d_part, a.down)
    if on_input:
        d_sums = gate_gradient(d_hidden, sums, o.activation)
        d_weights, d_product = _row_dots(d_sums, product), _scaled(d_sums, weights)
    else:
        d_weights = _row_dots(d_hidden, hidden)
        if a.down_bias is not None:
            d_weights += _row_dots(d_part, a.down_bias[experts])
        d_product = d_sums = gate_gradient(_scaled(d_hidden, weights), sums, o.activation)
        d_part = _scaled(d_part, weights)

    makers = {
        "x": lambda: visits.by_token(visits.multiply(d_product, a.gate_up), ids.shape).sum(1),
        "gate_up": lambda: visits.weight_gradient(d_product, x),
        "gate_up_bias": lambda: visits.bias_gradient(d_sums),
        "down": lambda: visits.weight_gradient(d_part, hidden),
        "down_bias": lambda: visits.bias_gradient(d_part),
        "weights": lambda: visits.by_token(d_weights, ids.shape)[:, : a.ids.shape[1]],
        "residual": lambda: d_out,
    }
    return {name: make() for name, make in makers.items() if getattr(wanted, name)}


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, options: Any, *args: Any) -> torch.Tensor:
        out = run(args, options)
        ctx.options = Options(*as_python(options))
        ctx.save_for_backward(*ExpertsArgs(*args)._replace(residual=None))
        return out

    @staticmethod
    @backward_pass
    def backward(ctx: Any, d_out: torch.Tensor) -> tuple[Any, ...]:
        wanted = ExpertsArgs(*ctx.needs_input_grad[2:])
        found = _gradients(ExpertsArgs(*ctx.saved_tensors), ctx.options, wanted, d_out)
        return None, None, *map(found.get, ExpertsArgs._fields)


def record_experts(run: Run, args: tuple[Any, ...], options: Any) -> torch.Tensor | None:
    o = Options(*options)
    plain = o.gate_up_format == o.down_format == PLAIN
    return _Experts.apply(run, options, *args) if plain and ExpertsArgs(*args).out is None else None
