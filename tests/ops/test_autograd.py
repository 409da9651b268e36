"""In grad mode an op computes what it always does, and a backward pass that it cannot serve raises."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import samebits as sb
from tests.support.asserts import assert_same_bits
from tests.support.caches import ints
from tests.support.calls import CALLS
from tests.support.weights import FP8

pytestmark = [pytest.mark.large, pytest.mark.filterwarnings("error:.*autograd kernel was not registered")]

# The op that each of `CALLS` runs. The others of them only differ in size.
OPS = {
    "short linear": "linear",
    "fp8 linear": "linear",
    "quantize": "quantize",
    "decode": "attention",
    "shared trees": "attention",
    "merge": "merge_states",
    "sample": "sample",
    "topk": "topk",
    "route": "route",
    "few tokens' experts": "experts",
    "short delta rule": "delta_rule",
}
DIFFERENTIABLE = ("short linear", "topk", "route")


@pytest.fixture(params=["eager", pytest.param("compiled", marks=pytest.mark.xdist_group("torch.compile"))])
def wrap(request):
    if request.param == "eager":
        return lambda function: function
    torch.compiler.reset()
    return lambda function: torch.compile(function, fullgraph=True, backend="aot_eager")


def random(device, *shape):
    return torch.randn(shape, device=device).bfloat16()


def append_to_new_cache(k):
    caches = k.new_zeros(2, len(k), 1, *k.shape[1:])
    return sb.append_kv(k, k, caches[0], caches[1], k.new_ones(len(k), dtype=torch.int32), q=k.detach())


def assert_backward_raises(result, op):
    with pytest.raises(NotImplementedError, match=rf"samebits\.{op} has no backward pass"):
        result.float().sum().backward(retain_graph=True)


@pytest.mark.parametrize("name", [name for name in OPS if name not in DIFFERENTIABLE])
def test_any_one_input_that_needs_a_gradient_is_noticed(name, device):
    inputs, call = CALLS[name](device)
    want = call()
    assert not want.requires_grad
    for tensor in filter(torch.is_floating_point, inputs):
        tensor.requires_grad_()
        with torch.no_grad():
            assert not call().requires_grad
        got = call()
        assert_same_bits(got.detach(), want)
        assert_backward_raises(got, OPS[name])
        assert tensor.grad is None
        # A call may have linked its caches to this input.
        for each in inputs:
            each.detach_() if each.grad_fn else each.requires_grad_(False)


@pytest.mark.xdist_group("torch.compile")
@pytest.mark.parametrize("name", OPS)
def test_a_compiled_op_runs_forward_and_raises_at_backward(name, device):
    torch.compiler.reset()
    inputs, call = CALLS[name](device)
    want = call()
    next(filter(torch.is_floating_point, inputs)).requires_grad_()
    got = torch.compile(call, fullgraph=True, backend="aot_eager")()
    assert_same_bits(got.detach(), want)
    assert_backward_raises(got, OPS[name])


@pytest.mark.parametrize(
    ("op", "call"),
    [
        ("linear", lambda x: x + sb.linear(x, x, out_scale=0.5).to(x.dtype)),
        ("linear", lambda x: sb.linear(x, x, out=torch.empty_like(x)).mul_(2)),
        ("append_kv", lambda x: append_to_new_cache(x[:, None])),
        ("rms_norm", lambda x: sb.rms_norm(x.detach(), sb.Norm(x[0], 1e-5), out=torch.empty_like(x))),
        ("logprobs", lambda x: sb.logprobs(x, x.new_zeros(32).int(), temperature=x[0].float().abs())),
        ("quantize", lambda x: sb.quantize(x)[1]),
        ("quantize", lambda x: sb.quantize(x, 0.5)[0]),
        ("merge_states", lambda x: sb.merge_states(x.view(2, 16, 32), x[:2, :16])[1]),
    ],
)
def test_every_float_result_raises(op, call, wrap, device):
    x = random(device, 32, 32)
    want = call(x)
    got = wrap(call)(x.requires_grad_())
    assert_same_bits(got.detach(), want)
    assert_backward_raises(got, op)


@pytest.mark.slow
def test_inductor_raises_at_backward_for_any_batch(device):
    torch.compiler.reset()
    weight = random(device, 32, 32).requires_grad_()
    fast = torch.compile(lambda x: sb.linear(x, weight, residual=x), fullgraph=True, dynamic=True)
    for rows in (5, 7):
        x = random(device, rows, 32).requires_grad_()
        assert_same_bits(fast(x).detach(), sb.linear(x, weight, residual=x).detach())
        assert_backward_raises(fast(x), "linear")


def test_out_and_the_tensor_that_it_is_a_view_of_raise(wrap, device):
    x, whole, both = (
        random(device, 32, 32).requires_grad_(),
        random(device, 32, 32),
        random(device, 2, 32, 32),
    )
    want, other = sb.linear(x, x).detach(), both[0].clone()
    assert wrap(lambda x, out: sb.linear(x, x, out=out))(x, whole) is whole
    part = wrap(lambda x, both: sb.linear(x, x, out=both[1]))(x, both)
    assert_same_bits(both[0].detach(), other)
    for result in (whole, part, both[1]):
        assert_same_bits(result.detach(), want)
        assert_backward_raises(result, "linear")


def test_overwriting_a_tensor_with_a_history_raises(wrap, device):
    x, leaf = random(device, 32, 32), random(device, 32, 32).requires_grad_()
    assert_backward_raises(wrap(lambda x, leaf: sb.linear(x, x, out=leaf * 2))(x, leaf), "linear")


def test_out_may_be_a_leaf_or_one_of_several_views(device):
    x, norm = random(device, 4, 32).requires_grad_(), sb.Norm(random(device, 32), 1e-5)
    want = sb.rms_norm(x, norm).detach()
    for out in (random(device, 8, 32).chunk(2)[1], x):
        got = sb.rms_norm(x, norm, out=out)
        assert_same_bits(out.detach(), want)
        assert_backward_raises(got, "rms_norm")
    assert x.is_leaf


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_a_gradient_cannot_go_missing_through_a_cache(dtype, wrap, device):
    def attend(cache):
        return sb.attention(q, cache[0], cache[1], lens)

    q, k, lens = random(device, 3, 4, 32), random(device, 3, 2, 32), ints([4] * 3, device)
    cache = random(device, 2, 3, 16, 2, 32).to(dtype)
    twin = cache.clone()
    sb.append_kv(k, k, twin[0], twin[1], lens)
    sb.append_kv(k.requires_grad_(), k, cache[0], cache[1], lens)
    got = wrap(attend)(cache)
    assert_same_bits(got.detach(), attend(twin))
    assert_backward_raises(got, "attention")
    assert_backward_raises(cache, "append_kv")


@pytest.mark.parametrize(
    "halves",
    [lambda kv: (kv[0], kv[1]), torch.unbind, lambda kv: (kv[0], kv[0][..., :16])],
    ids=["indexed", "unbound", "latent"],
)
@pytest.mark.parametrize("inside", [True, False], ids=["inside", "outside"])
def test_a_decode_loop_in_grad_mode_writes_views_of_a_cache(halves, inside, wrap, device):
    def step(k, lens, *caches):
        k_cache, v_cache = halves(*caches) if inside else caches
        sb.append_kv(k, k[..., : v_cache.shape[3]], k_cache, v_cache, lens)
        return sb.attention(k, k_cache, v_cache, lens)

    kv, fast = random(device, 2, 3, 16, 1, 32), wrap(step)
    twin = kv.clone()
    caches, twins = ([x] if inside else halves(x) for x in (kv, twin))
    for length in (1, 2, 3):
        k, lens = random(device, 3, 1, 32), ints([length] * 3, device)
        want = step(k, lens, *twins)
        got = fast(k.requires_grad_(), lens, *caches)
        assert_same_bits(got.detach(), want)
        assert_same_bits(kv.detach(), twin)
        assert_backward_raises(got, "attention")


def test_a_packed_weight_raises(device):
    x = random(device, 4, 128).requires_grad_()
    assert_backward_raises(sb.linear(x, sb.pack(random(device, 32, 128))), "linear")


def test_overwriting_what_a_backward_pass_needs_raises(device):
    x, weight = random(device, 32, 32), random(device, 32, 32).requires_grad_()
    result = sb.linear(x, weight)
    sb.rms_norm(x, sb.Norm(random(device, 32), 1e-5), out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_backward_pass_that_avoids_the_op_is_right(device):
    x = random(device, 4, 32).requires_grad_()
    results = sb.topk(x, 2), sb.sample(x)
    assert [leaf.requires_grad for leaf in tree_leaves(results)] == [True, False, False, True]
    (x.gather(1, results[0][1].long()).sum() + sb.linear(x, x).detach().sum()).backward()
    assert torch.equal(x.grad, torch.zeros_like(x).scatter(1, results[0][1].long(), 1))
