"""One call of each op with all its optional inputs, for tests that treat ops alike."""

import torch

import samebits as sb
from samebits.formats import parts_of
from tests.support.caches import ints, lay_out, random_sequence
from tests.support.deltas import QWEN, random_deltas
from tests.support.scenes import Features, Scene
from tests.support.weights import FP8, random_experts, random_norm, random_weight


def _random(device, *shape):
    return torch.randn(shape, device=device).bfloat16()


def _linear(device, rows, k):
    x, weight, bias, residual = (
        _random(device, *shape) for shape in ((rows, k), (512, k), (512,), (rows, 256))
    )
    norm = random_norm(k, device)
    inputs = [x, weight, bias, residual, norm.weight]
    return inputs, lambda: sb.linear(x, weight, bias, norm=norm, activation="swiglu", residual=residual)


def _fp8_linear(device):
    x, (weight, _) = _random(device, 2, 1024).to(FP8), random_weight("fp8-row", 256, 1024, device)
    x_scale, out_scale, positions = (
        torch.rand(2, 1, device=device),
        torch.rand((), device=device),
        ints([5, 9000], device),
    )
    options = {"x_scale": x_scale, "temperature": sb.Temperature(positions, 64), "out_scale": out_scale}
    return [x, weight.data, weight.scale, x_scale, out_scale, positions], lambda: sb.linear(
        x, weight, **options
    )


def _tensors(*weights):
    return [part for weight in weights for part in parts_of(weight) if isinstance(part, torch.Tensor)]


def _tiled_linear(device, form, rows):
    x, bias, residual = (_random(device, *shape) for shape in ((rows, 1024), (512,), (rows, 256)))
    weight, _ = random_weight(form, 512, 1024, device)
    inputs = [x, bias, residual, *_tensors(weight)]
    return inputs, lambda: sb.linear(x, weight, bias, activation="swiglu", residual=residual)


def _quantize(device):
    x, norm = _random(device, 3, 512), random_norm(512, device)
    return [x, norm.weight], lambda: sb.quantize(x, norm=norm)[0]


def _attention(device, counts):
    layout = lay_out([random_sequence(n, device) for n in (700, 90)])
    layout["q_starts"] = ints([0, *counts], device).cumsum(0)
    q, k, v = (_random(device, sum(counts), heads, 64) for heads in (8, 2, 2))
    table = sb.Rope.make_table(torch.rand(32, device=device), 1024)
    rope = sb.Rope(table, "neox", random_norm(64, device), random_norm(64, device))
    inputs = [q, k, v, table, rope.q_norm.weight, rope.k_norm.weight, *layout.values()]
    return inputs, lambda: sb.attention(q, **layout, new_kv=(k, v), rope=rope, out_dtype=torch.float32)


def _featured(device, **features):
    call = Scene(Features(**features), [300], device).arguments()
    tensors = [*call.get("shared_prefix", ()), *(x for x in call.values() if torch.is_tensor(x))]
    return [x for x in tensors if x.is_contiguous()], lambda: sb.attention(**call, out_dtype=torch.float32)


def _merge(device):
    outs, lses = _random(device, 3, 4, 8, 64), torch.randn(3, 4, 8, device=device)
    return [outs, lses], lambda: sb.merge_states(list(outs), list(lses))[0]


def _sample(device):
    logits = torch.randn(3, 5000, device=device)
    settings = {name: torch.rand(3, device=device) for name in ("temperature", "top_p")}
    settings |= {name: ints([3, 40, 500], device) for name in ("top_k", "seed", "position")}
    return [logits, *settings.values()], lambda: sb.sample(logits, **settings)[1]


def _topk(device):
    x = _random(device, 3, 1000)
    return [x], lambda: sb.topk(x, 12)[0]


def _route(device):
    logits, bias = torch.randn(3, 256, device=device), torch.rand(256, device=device)
    recipe = {"score": "sigmoid", "groups": 8, "keep_groups": 4, "scale": 2.5}
    return [logits, bias], lambda: sb.route(logits, 8, bias=bias, **recipe)[0]


def _experts(device, form, tokens, **options):
    gate_up, down = (random_experts(form, 9, n, k, device)[0] for n, k in ((512, 384), (384, 256)))
    x, residual, first, second = (
        _random(device, *shape) for shape in ((tokens, 384), (tokens, 384), (9, 512), (9, 384))
    )
    weights, ids = torch.rand(tokens, 8, device=device).topk(2)
    options |= {"gate_up_bias": first, "down_bias": second, "residual": residual, "shared": 1}
    inputs = [x, weights, ids, first, second, residual, *_tensors(gate_up, down)]
    return inputs, lambda: sb.experts(x, gate_up, down, weights, ids, **options)


def _delta(device, counts, max_q_len):
    """It writes only slots that it does not read, so that it can be repeated."""
    case = random_deltas(sum(counts), device, QWEN)
    state = sb.DeltaState(*(x.normal_() for x in case.new_state(5)))
    starts = ints([0, *counts], device).cumsum(0, dtype=torch.int32)
    sources, targets, after, slots = (ints(x, device) for x in ([1, 0], [2, 3], [1, 0], [4, -1]))
    options = {"q_starts": starts, "max_q_len": max_q_len, "sources": sources, "targets": targets}
    inputs = [case.projected, *case.weights, *state, starts, sources]
    columns = case.inputs()
    return inputs, lambda: sb.delta_rule(*columns, case.rule, state, **options, snapshots=(after, slots))


# Each takes a device, and returns the input tensors and a function that runs the op on them.
CALLS = {
    "short linear": lambda device: _linear(device, 1, 1024),
    "long linear": lambda device: _linear(device, 8, 8192),
    "prefill linear": lambda device: _linear(device, 1000, 1024),
    "fp8 linear": _fp8_linear,
    "packed linear": lambda device: _tiled_linear(device, "packed", 2),
    "int4 linear": lambda device: _tiled_linear(device, "int4", 8),
    "nvfp4 prefill linear": lambda device: _tiled_linear(device, "nvfp4", 300),
    "quantize": _quantize,
    "decode": lambda device: _attention(device, [1, 2]),
    "prefill": lambda device: _attention(device, [80, 7]),
    "shared trees": lambda device: _featured(
        device, cache=FP8, queries=12, tree=True, prefix=True, sinks=True, v_table=True
    ),
    "beams": lambda device: _featured(device, cache=torch.int8, scales="head", d=256, dv=256, beams=True),
    "mla": lambda device: _featured(device, heads=(16, 1), d=576, dv=512, latent=True),
    "merge": _merge,
    "sample": _sample,
    "topk": _topk,
    "route": _route,
    "one token's experts": lambda device: _experts(device, "mxfp4", 1, activation="swiglu_oss"),
    "few tokens' experts": lambda device: _experts(device, "fp8-row", 5, x_scale="token", weigh="input"),
    "packed experts": lambda device: _experts(device, "packed", 5),
    "prefill experts": lambda device: _experts(device, "plain", 300),
    "short delta rule": lambda device: _delta(device, [3, 1], 3),
    "prefill delta rule": lambda device: _delta(device, [80, 7], None),
}
