"""Each op's gradients are as near to float64 autograd's as 16-bit torch's are, and its bits do not move."""

import pytest
import torch
import torch.nn.functional as F

import samebits as sb
from samebits.ops.gradients import attention as attention_gradients
from samebits.ops.gradients import head
from samebits.ops.gradients.heads import ProjectHeads
from samebits.ops.linear.op import ACTIVATIONS
from tests.oracle.attention import attention
from tests.oracle.experts import experts
from tests.oracle.linear import linear
from tests.oracle.norm import rms_norm
from tests.oracle.routing import route_one
from tests.support.asserts import assert_as_accurate, assert_near, assert_same_bits
from tests.support.caches import ints


def random(device, *shape, spread=1.0, dtype=torch.bfloat16):
    return (spread * torch.randn(shape)).to(device, dtype)


def gradients(function, inputs, d_out, dtype=None):
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    out = function(*leaves)
    return out, torch.autograd.grad(out, leaves, d_out.to(out.dtype))


def our_gradients(function, inputs):
    """Also returns the result's gradient that they are for."""
    with torch.no_grad():
        want = function(*inputs)
    d_out = random(want.device, *want.shape, dtype=inputs[0].dtype)
    out, found = gradients(function, inputs, d_out)
    assert_same_bits(out.detach(), want)
    assert [x.dtype for x in found] == [x.dtype for x in inputs]
    return found, d_out


def assert_as_good_as_torch(ours, theirs, inputs):
    """`theirs` works in the type of its inputs."""
    got, d_out = our_gradients(ours, inputs)
    peer, exact = (gradients(theirs, inputs, d_out, dtype)[1] for dtype in (None, torch.float64))
    for each in zip(got, peer, exact, strict=True):
        assert_as_accurate(*each)


def assert_near_exact(ours, theirs, inputs, tolerance):
    got, d_out = our_gradients(ours, inputs)
    for each, exact in zip(got, gradients(theirs, inputs, d_out, torch.float64)[1], strict=True):
        assert_near(each, exact, tolerance)


def their_norm(x, weight):
    """As transformers writes it."""
    return rms_norm(x, torch.ones_like(weight), 1e-5).to(x.dtype) * weight


@pytest.mark.parametrize(
    ("activation", "dtype"),
    [*((name, torch.bfloat16) for name in (None, *ACTIVATIONS)), ("swiglu", torch.float16)],
)
def test_linear_with_all_that_it_fuses(device, activation, dtype):
    def ours(x, weight, bias, gain, residual):
        return sb.linear(x, weight, bias, norm=sb.Norm(gain, 1e-5), activation=activation, residual=residual)

    def theirs(x, weight, bias, gain, residual):
        return linear(their_norm(x, gain), weight, bias, activation, residual, x.dtype)

    shapes = [(3, 15, 128), (512, 128), (512,), (128,), (3, 15, 256 if activation else 512)]
    spreads = (1, 0.3 if activation == "swiglu_oss" else 0.1, 1, 1, 1)
    inputs = [random(device, *shape, spread=s, dtype=dtype) for shape, s in zip(shapes, spreads, strict=True)]
    assert_as_good_as_torch(ours, theirs, inputs)


@pytest.mark.large
@pytest.mark.parametrize(("n", "k"), [(3072, 576), (16384, 2048)])
def test_a_large_gated_linear_keeps_its_bits(device, n, k):
    x, weight = random(device, 1100 if device.type == "cuda" else 5, k), random(device, n, k, spread=k**-0.5)
    want = sb.linear(x, weight, activation="swiglu")
    assert_same_bits(sb.linear(x.requires_grad_(), weight, activation="swiglu").detach(), want)


def test_linear_with_a_temperature_a_transposed_weight_and_a_float32_result(device):
    positions = torch.arange(45, device=device)
    factors = torch.ones(45, 96, device=device)
    factors[:, :64] = 1 + 0.5 * ((positions[:, None] + 1) // 8).log1p()
    temperature = sb.Temperature(positions, 64, 8, 0.5)
    assert_as_good_as_torch(
        lambda x, w: sb.linear(x, w.T, temperature=temperature, out_dtype=torch.float32),
        lambda x, w: (x @ w) * factors,
        [random(device, 45, 128), random(device, 128, 96)],
    )


def test_only_the_gradients_that_are_asked_for_are_made(device):
    x, weight = random(device, 45, 128), random(device, 96, 128).requires_grad_()
    (x + sb.linear(x, weight).sum()).sum().backward()
    assert x.grad is None
    assert_near(weight.grad, (x.numel() * x.double().sum(0)).expand(96, -1), 2**-8)
    sb.linear(x[:0], weight, activation="swiglu").sum().backward()


@pytest.mark.parametrize("shape", [(700, 3, 40), (37, 1100), (2, 16400)], ids=str)
def test_rms_norm(device, shape):
    inputs = [random(device, *shape), random(device, shape[-1])]
    assert_as_good_as_torch(lambda x, w: sb.rms_norm(x, sb.Norm(w, 1e-5)), their_norm, inputs)


def test_a_matrix_for_each_head(device):
    inputs = [random(device, 20, 4, 48), random(device, 4, 80, 48)]
    assert_as_good_as_torch(ProjectHeads.apply, lambda x, w: torch.einsum("thk,hnk->thn", x, w), inputs)


@pytest.mark.parametrize(
    "options",
    [{}, {"window": 5}, {"chunk": 16}, {"causal": False, "softcap": 2.0, "scale": 0.3}],
    ids=str,
)
def test_attention_on_pages_that_sequences_share(device, options, monkeypatch):
    monkeypatch.setattr(attention_gradients, "CHUNK_SCORES", 1000)
    table, lengths, starts = [[2, 0, 3], [2, 1, -1], [4, -1, -1]], [40, 20, 3], [0, 25, 26, 29]
    batch = {"page_table": ints(table, device), "q_starts": ints(starts, device), "return_lse": True}

    def ours(q, k, v, sinks):
        out, lse = sb.attention(q, k, v, ints(lengths, device), sinks=sinks, **batch, **options)
        return torch.cat([out, lse[..., None]], 2)

    def theirs(q, k, v, sinks):
        parts = [
            attention(q[a:b], k[pages].flatten(0, 1)[:n], v[pages].flatten(0, 1)[:n], sinks, **options)
            for pages, n, a, b in zip(table, lengths, starts, starts[1:], strict=False)
        ]
        return torch.cat([torch.cat([out, lse[..., None]], 2) for out, lse in parts])

    inputs = [random(device, *shape) for shape in ((29, 4, 32), (5, 16, 2, 32), (5, 16, 2, 32), (4,))]
    assert_near_exact(ours, theirs, inputs, 2**-7)


@pytest.mark.parametrize("window", [None, 8])
def test_packed_attention_is_as_accurate_as_sdpa(device, window):
    length = 70
    starts = [0, length, 2 * length]
    sequences = attention_gradients.Sequences(starts, ints(starts, device))
    masking = attention_gradients.Masking(window=window)
    behind = torch.arange(length, device=device)[:, None] - torch.arange(length, device=device)

    def attend(q, k, v):
        caches = (x.unflatten(0, (2, -1)) for x in (k, v))
        lengths = ints([length] * 2, device)
        return sb.attention(q, *caches, lengths, q_starts=sequences.on_device, window=window, return_lse=True)

    def theirs(*inputs):
        q, k, v = (x.unflatten(0, (2, -1)).transpose(1, 2) for x in inputs)
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        seen = (behind >= 0) & (behind < (window or length))
        return F.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2).flatten(0, 1)

    assert_as_good_as_torch(
        lambda *qkv: attention_gradients.PackedAttention.apply(attend, sequences, masking, *qkv, None),
        theirs,
        [random(device, 2 * length, heads, 32) for heads in (4, 2, 2)],
    )


@pytest.mark.parametrize(
    "recipe",
    [
        {},
        {"renormalize": False},
        {"score": "sigmoid", "groups": 4, "keep_groups": 2, "scale": 2.5},
        {"score": "sqrt_softplus"},
    ],
    ids=str,
)
def test_route(device, recipe):
    assert_near_exact(
        lambda logits: sb.route(logits, 3, **recipe)[0],
        lambda logits: torch.stack([route_one(row, 3, **recipe)[0] for row in logits]),
        [random(device, 5, 16, dtype=torch.float32)],
        1e-5,
    )


def test_topk(device):
    inputs = [random(device, 5, 16, dtype=torch.float32)]
    assert_near_exact(lambda x: sb.topk(x, 3)[0], lambda x: x.topk(3).values, inputs, 0)


@pytest.mark.parametrize("weigh", ["output", "input"])
def test_experts(device, weigh):
    # No token goes to the first expert.
    ids = 1 + torch.rand(40, 4).topk(2).indices.to(device)

    def call(function, x, gate_up, down, weights, first, second, residual, **options):
        options |= {"gate_up_bias": first, "down_bias": second, "residual": residual}
        return function(x, gate_up, down, weights, ids, shared=1, weigh=weigh, **options)

    shapes = [(40, 128), (6, 128, 128), (6, 96, 64), (40, 2), (6, 128), (6, 96), (40, 96)]
    assert_as_good_as_torch(
        lambda *inputs: call(sb.experts, *inputs),
        lambda *inputs: call(experts, *inputs, dtype=inputs[0].dtype),
        [random(device, *shape, spread=0.1 if len(shape) == 3 else 1) for shape in shapes],
    )


def test_logprobs_with_a_token_that_is_ruled_out(device):
    logits, tokens = random(device, 3, 1500, spread=3, dtype=torch.float32), ints([5, 1499, 0], device)
    logits[:, 7], temperature = -torch.inf, torch.tensor([0.7, 0, 2], device=device)
    divisors = temperature.masked_fill(temperature == 0, 1)[:, None]
    assert_near_exact(
        lambda x: sb.logprobs(x, tokens, temperature=temperature),
        lambda x: (x / divisors).log_softmax(1).gather(1, tokens.long()[:, None])[:, 0],
        [logits],
        1e-5,
    )


def test_the_head_in_chunks_gives_logprobs_and_entropies(device, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_UNIT", 16)
    monkeypatch.setattr(head, "CHUNK_LOGITS", 16 * 320)
    x, weight = random(device, 40, 128), random(device, 320, 128, spread=0.2)
    tokens = torch.randint(320, (40,)).to(device)

    def ours(x, weight):
        return torch.stack(head.head_logprobs(x, weight, tokens, 0.7, True))

    def theirs(x, weight):
        logprobs = (F.linear(x, weight).double() / 0.7).log_softmax(1)
        return torch.stack([logprobs.gather(1, tokens[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(1)])

    whole = sb.logprobs(sb.linear(x, weight, out_dtype=torch.float32), tokens, temperature=0.7)
    assert_same_bits(ours(x, weight)[0], whole)
    assert_near(ours(x, weight), theirs(x.double(), weight.double()), 1e-5)
    assert_as_good_as_torch(ours, theirs, [x, weight])


def test_a_backward_pass_inside_autocast_is_the_same(device):
    logits, tokens = random(device, 3, 4, 32), ints([5, 6, 7], device)

    def gradient():
        q = logits.detach().requires_grad_()
        cache = logits[:, None].expand(-1, 8, -1, -1) * torch.arange(8, device=device)[:, None, None]
        return torch.autograd.grad(sb.attention(q, cache, -cache, tokens).sum(), q)[0]

    with torch.autocast(device.type, torch.bfloat16):
        got = gradient()
    assert_same_bits(got, gradient())
