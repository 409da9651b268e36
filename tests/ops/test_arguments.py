"""What every op accepts, and how it refuses an option that is not a single value."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import samebits as sb
from samebits.settings import check_flag, check_setting, check_size
from tests.support.asserts import assert_same_bits
from tests.support.backends import forget_plans
from tests.support.caches import ints
from tests.support.weights import FP8

AS_NUMPY = {int: np.int64, float: np.float32, bool: np.bool_}


def random(device, *shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator).bfloat16().to(device)


def linear(device, scale=1, block=32, eps=0, columns=8, attn_scale=1, floor_scale=2, **options):
    x = random(device, 2, 64)
    weight = random(device, 32, 64).to(FP8)
    temperature = sb.Temperature(ints([3, 9], device), columns, floor_scale, attn_scale)
    blocked = sb.Fp8Weight(weight, torch.ones(1, 2, device=device), (block, block))
    options |= {"norm": sb.Norm(x[0], eps), "temperature": temperature}
    return sb.linear(x, sb.Fp8Weight(weight, scale), **options), sb.linear(x, blocked)


def attention(device, start=0, **options):
    q, cache = random(device, 2, 1, 32), random(device, 2, 2, 16, 1, 32).to(FP8)
    rope = sb.Rope(sb.Rope.make_table(torch.ones(8, device=device), 16), start=start)
    return sb.attention(q, *cache, ints([9, 14], device), new_kv=(q, q), rope=rope, **options)


def append_kv(device, **options):
    k, cache = random(device, 2, 1, 32), random(device, 2, 2, 16, 1, 32).to(FP8)
    sb.append_kv(k, k, *cache, ints([9, 14], device), **options)
    return cache


def experts(device, **options):
    matrices = random(device, 3, 64, 32), random(device, 3, 32, 32)
    routes = torch.ones(2, 1, device=device), ints([[0], [1]], device)
    return sb.experts(random(device, 2, 32), *matrices, *routes, **options)


def merge_states(device, **options):
    return sb.merge_states(random(device, 2, 3, 16), random(device, 2, 3), **options)


def on_rows(op):
    return lambda device, **options: op(random(device, 2, 64), **options)


CASES = {
    "linear": (
        linear,
        {"scale": 0.3, "block": 32, "eps": 0.1, "columns": 8, "attn_scale": 0.1, "floor_scale": 2}
        | {"x_scale": 0.3, "out_scale": 2},
    ),
    "quantize": (on_rows(sb.quantize), {"scale": 0.3}),
    "attention": (
        attention,
        {"scale": 0.3, "softcap": 3.3, "window": 5, "chunk": 8, "causal": True, "return_lse": True}
        | {"k_scale": 0.3, "q_scale": 2, "max_seq_len": 15, "max_q_len": 1, "start": 16},
    ),
    "append_kv": (append_kv, {"k_scale": 0.3, "v_scale": 2}),
    "experts": (experts, {"shared": 1}),
    "merge_states": (merge_states, {"log_base": 2.3}),
    "topk": (on_rows(sb.topk), {"k": 3}),
    "route": (on_rows(sb.route), {"k": 3, "renormalize": False, "groups": 4, "keep_groups": 2, "scale": 0.3}),
    "sample": (
        on_rows(sb.sample),
        {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "seed": 3, "sample_index": 1}
        | {"position": 7, "tempered": True},
    ),
}


@pytest.mark.parametrize("op", CASES)
def test_numpy_scalars_give_the_bits_of_python_numbers(op, device):
    call, options = CASES[op]
    scalars = {name: AS_NUMPY[type(value)](value) for name, value in options.items()}
    results = []
    for given in (scalars, {name: value.item() for name, value in scalars.items()}):
        # Equal numbers would share a plan.
        forget_plans()
        results.append(tree_leaves(call(device, **given)))
    for got, want in zip(*results, strict=True):
        if torch.is_tensor(want):
            assert_same_bits(got, want)
        else:
            assert (type(got), got) == (type(want), want)


@pytest.mark.parametrize(
    ("op", "name"),
    [
        *(("linear", name) for name in ("activation", "out_dtype", "pdl")),
        *(("attention", name) for name in ("scale", "softcap", "causal", "window", "chunk", "out_dtype")),
        *(("attention", name) for name in ("return_lse", "max_seq_len", "max_q_len", "pdl")),
        *(("experts", name) for name in ("activation", "shared", "weigh", "out_dtype", "pdl")),
        *(("route", name) for name in ("k", "score", "renormalize", "groups", "keep_groups", "scale", "pdl")),
        *(("merge_states", name) for name in ("log_base", "out_dtype", "pdl")),
        *((op, "pdl") for op in ("quantize", "append_kv", "topk", "sample")),
        ("topk", "k"),
    ],
)
def test_an_unhashable_option_is_named(op, name):
    call, options = CASES[op]
    with pytest.raises(TypeError, match=rf"^{name} is \[1\]; it must be a single value"):
        call("cpu", **options | {name: [1]})


def test_checks_return_python_values():
    checked = [
        check_size("n", np.uint8(3)),
        check_flag("graphs", np.True_),
        check_setting("top_p", np.float32(0.5)),
        check_setting("seed", np.int64(-(2**63))),
    ]
    assert json.dumps(checked) == f"[3, true, 0.5, {-(2**63)}]"


@pytest.mark.parametrize(
    ("check", "name", "value"),
    [
        (check_size, "n", np.float32(2)),
        (check_size, "n", np.True_),
        (check_size, "n", np.int8(0)),
        (check_flag, "graphs", np.int64(1)),
        (check_setting, "seed", np.uint64(2**63)),
        (check_setting, "top_p", np.float32("nan")),
    ],
)
def test_numpy_scalars_are_refused_where_python_numbers_are(check, name, value):
    with pytest.raises(ValueError, match=f"{name} is {value.item()};"):
        check(name, value)


@pytest.mark.large
def test_the_ops_run_on_a_torch_without_its_private_allocator(device):
    code = f"""
import torch
del torch._C._dynamo.guards._empty_strided_cuda
import samebits
print(samebits.topk(torch.arange(4.0, device="{device}"), 1)[0].item())
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.stdout.strip() == "3.0", run.stderr
