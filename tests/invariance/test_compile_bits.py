"""`torch.compile` must not show in an op's result, nor copy a cache, nor compile again for a new batch."""

import sys
from unittest import mock

import pytest
import torch
import torch._inductor.config
from torch.utils._pytree import tree_leaves, tree_map_only

import samebits as sb
from tests.support.asserts import assert_same_bits
from tests.support.caches import ints
from tests.support.calls import CALLS
from tests.support.weights import FP8, TILED, random_experts, random_norm, random_weight

pytestmark = [pytest.mark.large, pytest.mark.xdist_group("torch.compile")]
# The compiler takes sizes that are equal at first to be always so. No tensor here has these by chance.
BATCHES = (5, 7)
# For tests of what happens ahead of the back end, each of whose shapes would cost a GPU new kernels.
cpu_only = pytest.mark.parametrize("device", [torch.device("cpu")], ids=["cpu"])


@pytest.fixture(autouse=True)
def _one_graph_each():
    """Every test here fails if a function is compiled again."""
    torch.compiler.reset()
    # Inductor's cache of graphs would hide a change in the bridge's descriptions of results.
    with (
        torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1),
        torch._dynamo.config.patch(error_on_recompile=True),
    ):
        yield


def compiled(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


def random(device, *shape):
    return torch.randn(shape, device=device).bfloat16()


def assert_same_leaves(got, want):
    for index, (a, b) in enumerate(zip(tree_leaves(got), tree_leaves(want), strict=True)):
        if torch.is_tensor(b):
            assert_same_bits(a, b, f"leaf {index}")
        else:
            assert a == b


def assert_as_eager(function, make_args, backend="aot_eager"):
    """The same results and the same writes, from one graph, at each batch size."""
    fast = compiled(function, backend)
    for rows in BATCHES:
        args = make_args(rows)
        twins = tree_map_only(torch.Tensor, torch.clone, args)
        assert_same_leaves((fast(*args), args), (function(*twins), twins))


@pytest.mark.parametrize("name", CALLS)
def test_every_op(name, device):
    _, call = CALLS[name](device)
    fast = compiled(call, "inductor" if device.type == "cuda" else "aot_eager")
    assert_same_bits(fast(), call())


@cpu_only
def test_linear_with_records_made_inside(device):
    fp8, mxfp4 = (random_weight(form, 64, 256, device)[0] for form in ("fp8-block", "mxfp4"))
    gain = random_norm(256, device).weight

    def function(x, positions, residual, eps):
        weight = sb.Fp8Weight(fp8.data, fp8.scale, [128, 128])
        warm = sb.linear(x, weight, norm=sb.Norm(gain, eps), temperature=sb.Temperature(positions, 16, 2.0))
        small = sb.linear(x, sb.Fp8Weight(fp8.data, 0.01), x_scale=1, out_scale=0.5)
        same = sb.linear(x, mxfp4, residual=residual, out=residual)
        return warm, small, same, same is residual

    assert_as_eager(
        function, lambda n: (random(device, n, 256), ints(range(n), device), random(device, n, 64), 1e-5)
    )


@cpu_only
@pytest.mark.parametrize("form", TILED)
def test_tiled_weights_at_any_batch_size(device, form):
    weight, gate_up, down = (
        random_weight(form, 4, 64, device)[0],
        *(random_experts(form, 4, n, 64, device)[0] for n in (128, 64)),
    )

    def function(x):
        return sb.experts(x, gate_up, down, *sb.route(sb.linear(x, weight), 2))

    assert_as_eager(function, lambda n: (random(device, n, 64),))


@cpu_only
def test_rows_routing_and_experts(device):
    norm, (gate_up, _) = random_norm(64, device), random_experts("plain", 4, 128, 64, device)
    down, _ = random_experts("fp8-row", 4, 64, 64, device)

    def function(x, out, scale, k):
        sb.rms_norm(x, norm, out=out[1])
        stored = [sb.quantize(x, how) for how in ("token", "group", 0.5, scale)]
        weights, ids = sb.route(x[:, :4], k, scale=2.5)
        return stored, sb.topk(x, 3), sb.experts(x, gate_up, down, weights, ids, residual=x, out=x)

    assert_as_eager(
        function,
        lambda n: (random(device, n, 64), random(device, 3, n, 64), torch.rand((), device=device), 2),
    )


@cpu_only
def test_merging_and_sampling_at_any_position(device):
    def function(outs, lses, logits, out, position):
        merged = sb.merge_states(outs, lses, log_base=2, out_dtype=torch.float32)
        tokens, scores = sb.sample(
            logits, temperature=0.8, top_k=9, seed=-(2**62), position=position, out=out
        )
        again = sb.merge_states([outs[0], outs[1]], (lses[0], lses[1]), out=outs[0])
        return merged, again, scores, sb.logprobs(logits, tokens), sb.sample(logits)

    def make_args(n):
        states = random(device, 3, n, 8, 64), torch.randn(3, n, 8, device=device)
        out = torch.zeros(n, dtype=torch.int64, device=device), torch.zeros(n, device=device)
        return *states, torch.randn(n, 5000, device=device), out, 100 + n

    assert_as_eager(function, make_args)


@cpu_only
def test_a_quantised_cache_with_a_workspace_and_growing_bounds(device):
    table, gain = sb.Rope.make_table(torch.rand(32, device=device), 128), random_norm(64, device).weight

    def function(q, k, v, lens, caches, scales, workspace, longest):
        rope = sb.Rope(table, "gptj", k_norm=sb.Norm(gain, 1e-6))
        options = {"k_scale": scales[0], "v_scale": scales[1], "rope": rope}
        turned = sb.append_kv(v, k, *caches, lens - 1, q=q, **options)
        options |= {"workspace": workspace.clone(), "max_seq_len": longest, "scale": 0.1}
        return turned, sb.attention(q, *caches, lens, new_kv=(k, v), return_lse=True, **options)

    def make_args(n):
        new = (random(device, n, heads, 64) for heads in (8, 2, 2))
        caches, scales = random(device, 2, n, 48, 2, 64).to(FP8), torch.rand(2, n, 48, 2, device=device)
        workspace = torch.zeros(1 << 22, dtype=torch.uint8, device=device)
        return *new, ints([20 + n] * n, device), caches, scales, workspace, 20 + n

    assert_as_eager(function, make_args)


def _whole(store):
    return store


# A store's shape, what the caller takes from it, and the caches that the compiled function takes from that.
VIEWS = {
    "halves": ((2, 11, 16, 2, 64), _whole, lambda kv: (kv[0], kv[1])),
    "halves as arguments": ((2, 11, 16, 2, 64), tuple, _whole),
    "one layer's columns": ((3, 11, 16, 2, 128), lambda store: store[1], lambda kv: kv.split(64, -1)),
    "one layer's latents": ((3, 11, 16, 1, 576), lambda store: store[1], lambda k: (k, k[..., :512])),
    "latents as arguments": ((11, 16, 1, 576), lambda k: (k, k[..., :512]), _whole),
}


@pytest.mark.parametrize("name", VIEWS)
@torch.inference_mode()
def test_inductor_appends_to_views_in_place(name, device):
    shape, outside, inside = VIEWS[name]

    def function(q, k, v, lens, pages, given):
        sb.append_kv(k, v, *inside(given), lens, page_table=pages)
        return sb.attention(q, *inside(given), lens, page_table=pages)

    fast = compiled(function, "inductor")
    modules = [sys.modules[op.__module__] for op in (sb.append_kv, sb.attention)]
    for n in BATCHES:
        store = random(device, *shape)
        twin, (k_cache, v_cache) = store.clone(), inside(outside(store))
        new = [
            random(device, n, *sizes)
            for sizes in ((8, k_cache.shape[3]), k_cache.shape[2:], v_cache.shape[2:])
        ]
        args = (*new, ints([9] * n, device), ints([[i] for i in range(n)], device))
        spy = mock.Mock(wraps=modules[0].is_latent)
        with mock.patch.object(modules[0], "is_latent", spy), mock.patch.object(modules[1], "is_latent", spy):
            got = fast(*args, outside(store))
        seen = [[cache.data_ptr() for cache in call.args] for call in spy.call_args_list]
        assert seen == [[k_cache.data_ptr(), v_cache.data_ptr()]] * 2
        assert_same_leaves((got, store), (function(*args, outside(twin)), twin))


def test_appending_to_interleaved_arguments_is_refused():
    store, new = random("cpu", 4, 2, 16, 2, 64), random("cpu", 4, 2, 64)
    with pytest.raises(Exception, match="interleave in memory"):
        compiled(sb.append_kv, "inductor")(new, new, store[:, 0], store[:, 1], ints([3] * 4, "cpu"))


class Layer(torch.nn.Module):
    """With a parameter that asks for a gradient, records made in both places, and a cache of its own."""

    def __init__(self, device):
        super().__init__()
        self.qkv = torch.nn.Parameter(random(device, 768, 512) / 20)
        self.output = random_weight("fp8-row", 512, 512, device)[0]
        self.gain = random_norm(512, device).weight
        self.register_buffer("cache", random(device, 2, 11, 16, 2, 64))

    def forward(self, x, lens, pages):
        heads = sb.linear(x, self.qkv, norm=sb.Norm(self.gain, 1e-5)).unflatten(1, (12, 64))
        q, k, v = heads.split([8, 2, 2], 1)
        mixed = sb.attention(q, self.cache[0], self.cache[1], lens, page_table=pages, new_kv=(k, v))
        hidden = sb.linear(mixed.flatten(1), self.output, residual=x)
        return sb.linear(x, self.output, residual=hidden, out=hidden)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_model_decodes_as_in_eager(mode, device):
    layer, twin = Layer(device), Layer(device)
    twin.load_state_dict(layer.state_dict())
    twin.output, twin.gain = layer.output, layer.gain
    fast = torch.compile(layer, fullgraph=True, dynamic=True, mode=mode)
    counters = torch._dynamo.utils.counters
    counters.clear()
    # A CUDA graph is warmed up, then recorded, then replayed.
    for step, n in enumerate(sorted(BATCHES * 3)):
        args = random(device, n, 512), ints([step + 1] * n, device), ints([[i] for i in range(n)], device)
        assert_same_leaves((fast(*args), layer.cache), (twin(*args), twin.cache))
    assert device.type == "cpu" or not counters["inductor"]["cudagraph_skips"]


def test_torch_reads_a_cache_before_and_after_an_append(device):
    def function(k, lens, cache):
        before = cache[1, :, 3].clone()
        sb.append_kv(k, k, cache[0], cache[1], lens)
        return before, cache[1, :, 3].clone()

    assert_as_eager(
        function,
        lambda n: (random(device, n, 2, 64), ints([4] * n, device), random(device, 2, n, 16, 2, 64)),
        "inductor" if device.type == "cuda" else "aot_eager",
    )


@pytest.mark.parametrize("start", [0, 32])
def test_values_inside_the_keys_take_their_scale_only_from_column_0(start):
    def function(q, cache, lens):
        return sb.attention(q, cache, cache[..., start : start + 32], lens, k_scale=0.25)

    assert_as_eager(
        function,
        lambda n: (random("cpu", n, 4, 64), random("cpu", n, 16, 1, 64).to(FP8), ints([9] * n, "cpu")),
    )


def test_rows_whose_number_depends_on_data():
    weight = random("cpu", 16, 64)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_as_eager(lambda x: sb.linear(x[x[:, 0] > -1], weight), lambda n: (random("cpu", n, 64),))


def _misplaced_values(x):
    cache = x.new_zeros(1, 16, 1, 576)
    sb.append_kv(cache[0, :1], cache[0, :1, :, :512], cache, cache[..., 64:], x.new_ones(1).int())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sb.linear(x, x.T), r"weight has shape \[64, 5\]; it must be \[N, 64\]"),
        (lambda x: sb.linear(x, x, [1.0]), "bias is a list; it must be a tensor"),
        (lambda x: sb.linear(x, x, out=x), r"out has shape \[5, 64\]; it must be \[5, 5\]"),
        (lambda x: sb.rms_norm(x, sb.Norm(x[0].int(), 1e-5)), "Norm.weight has dtype"),
        (lambda x: sb.rms_norm(x, sb.Norm(x, 1e-5)), "Norm.weight has shape"),
        (lambda x: sb.linear(x, sb.Fp8Weight(x.to(FP8), x[0])), "Fp8Weight.scale has shape"),
        (lambda x: sb.attention(x[None], x, None, x), "seq_lens has dtype"),
        (_misplaced_values, "v_cache does not start where k_cache does"),
        (lambda x: sb.topk(x, 99), "k is 99; it must be an integer from 1 to 32"),
        (lambda x: sb.sample(x, top_p=2.0), "top_p is 2.0; it must be above 0"),
    ],
)
def test_errors_name_the_argument(call, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        compiled(call)(random("cpu", 5, 64))


def test_eager_calls_go_through_no_operator():
    _, call = CALLS["decode"]("cpu")

    def operators(function):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            function()
        return {event.name for event in profile.events() if event.name.startswith("samebits::")}

    fast = compiled(call)
    fast()
    assert operators(fast) == {"samebits::attention", "samebits::touch"}
    assert not operators(call)
