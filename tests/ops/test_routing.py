import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import samebits as sb
from samebits.ops.experts import routing
from tests.oracle.routing import route_one, stable_topk
from tests.support.asserts import assert_same_bits

NAN, INF = math.nan, math.inf
AWKWARD_FLOATS = [
    NAN,
    -NAN,
    INF,
    -INF,
    0.0,
    -0.0,
    1.0,
    1 + 2**-23,
    1 + 2**-10,
    -1.0,
    1e-40,
    -1e-40,
    6e-8,
    3e38,
]
AWKWARD_INTS = [-(2**31), -(2**31) + 1, -1, 0, 1, 2**31 - 2, 2**31 - 1]
DEEPSEEK_V3 = {"score": "sigmoid", "biased": True, "groups": 8, "keep_groups": 4, "scale": 2.5}
MODELS = {
    "Mixtral": (8, 2, {}),
    "Granite": (32, 8, {}),
    "Qwen3": (128, 8, {}),
    "Qwen3-Next": (512, 10, {}),
    "gpt-oss": (128, 4, {}),
    "Llama4": (16, 1, {"score": "sigmoid", "renormalize": False}),
    "DeepSeek-V2": (160, 6, {"groups": 8, "keep_groups": 3, "renormalize": False, "scale": 16}),
    "DeepSeek-V3": (256, 8, DEEPSEEK_V3),
    "DeepSeek-V4": (256, 6, {"score": "sqrt_softplus", "biased": True, "scale": 1.5}),
    "LongCat-Flash": (768, 12, {"biased": True, "renormalize": False, "scale": 6}),
}
ODD_COUNTS = {
    "6": (6, 6, {}),
    "257 in groups of 1": (257, 3, DEEPSEEK_V3 | {"groups": 257, "keep_groups": 5}),
    "384 in one group": (384, 8, DEEPSEEK_V3 | {"groups": 1, "keep_groups": 1}),
    "896 in groups of 128": (896, 16, DEEPSEEK_V3 | {"groups": 7, "keep_groups": 2}),
    "200 in groups of 2": (200, 9, DEEPSEEK_V3 | {"groups": 100, "keep_groups": 5}),
    "2046 in groups of 682": (2046, 32, {"groups": 3, "keep_groups": 2}),
}


def with_bias(recipe, width, device):
    recipe = dict(recipe)
    if recipe.pop("biased", False):
        recipe["bias"] = torch.randn(width, device=device) * (0.1 if "score" in recipe else 1 / width)
    return recipe


@pytest.mark.parametrize(
    ("width", "k", "dtype"),
    [
        (1, 1, torch.float32),
        (33, 32, torch.int32),
        (60, 4, torch.float16),
        (257, 9, torch.bfloat16),
        (600, 2, torch.int32),
        (1024, 16, torch.float32),
        (2048, 32, torch.float16),
    ],
)
@settings(max_examples=6)
@given(data=st.data())
def test_topk_is_a_stable_sort(device, width, k, dtype, data):
    """Rows are a few awkward values repeated, with any share of random ones among them."""
    awkward = st.sampled_from(AWKWARD_INTS if dtype == torch.int32 else AWKWARD_FLOATS)
    pool = torch.tensor(data.draw(st.lists(awkward, min_size=1, max_size=5)), dtype=torch.float64)
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    share = torch.tensor([[0], [data.draw(st.floats(0.5, 1))]])
    x = torch.where(
        torch.rand(2, width) < share, torch.randn(2, width) * 99, pool[torch.randint(len(pool), (2, width))]
    )
    x = x.to(device, dtype)
    values, indices = sb.topk(x, k)
    assert indices.dtype == torch.int32
    assert indices.tolist() == [stable_topk(row, k) for row in x.tolist()]
    assert_same_bits(
        values, x.view(torch.int32 if x.itemsize == 4 else torch.int16).gather(1, indices.long()).view(dtype)
    )


@pytest.mark.parametrize(
    ("row", "want"), [([1.0, 3, 3, 3, 0], [1, 2]), ([0.0] * 384, list(range(8))), ([-0.0, 0.0], [0])]
)
def test_ties_go_to_the_lower_index(device, row, want):
    x = torch.tensor(row, device=device)
    assert sb.topk(x, len(want))[1].tolist() == want
    assert sb.route(x, len(want))[1].tolist() == want


@pytest.mark.parametrize("name", MODELS | ODD_COUNTS)
def test_each_models_routing_matches_float64(device, name):
    width, k, recipe = (MODELS | ODD_COUNTS)[name]
    recipe = with_bias(recipe, width, device)
    logits = torch.randn(4, width, device=device) * torch.tensor([[1], [2], [0.1], [0]], device=device)
    logits = logits.bfloat16() if name in ("Qwen3", "Qwen3-Next", "DeepSeek-V2") else logits
    weights, ids = sb.route(logits, k, **recipe)
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    want = [route_one(row, k, **recipe) for row in logits]
    assert ids.tolist() == [chosen for _, chosen in want]
    torch.testing.assert_close(weights.double(), torch.stack([w for w, _ in want]), rtol=2e-6, atol=0)


@pytest.mark.parametrize("score", routing.SCORES)
def test_logits_that_are_not_finite(device, score):
    logits = torch.tensor([NAN, -INF, NAN, -INF, 0.5], device=device)[:, None].repeat(1, 60)
    logits[2:4, 5] = 1
    logits[4, 7:11] = INF
    weights, ids = sb.route(logits, 4, score=score)
    assert ids.tolist() == [[0, 1, 2, 3]] * 2 + [[5, 0, 1, 2]] * 2 + [[7, 8, 9, 10]]
    assert weights.tolist() == [[0, 0, 0, 0]] * 2 + [[1, 0, 0, 0]] * 2 + [[0.25] * 4]


def test_a_nan_logit_that_its_bias_picks_has_no_weight(device):
    logits, bias = torch.zeros(256, device=device), torch.zeros(256, device=device)
    logits[200], bias[200] = NAN, 3
    weights, ids = sb.route(logits, 8, score="sigmoid", bias=bias, groups=8, keep_groups=4, scale=2.5)
    assert ids.tolist() == [200, *range(7)]
    assert weights.tolist() == pytest.approx([0] + [2.5 / 7] * 7)


def test_a_group_counts_two_equal_bests(device):
    """Groups 4 to 7 have 1 + 1, against the others' 1.25 + 0.5, with no other expert finite."""
    bias = torch.full((8, 32), -INF, device=device)
    bias[:4, :2], bias[4:, 30:] = bias.new_tensor([1.25, 0.5]), 1
    options = {"score": "sigmoid", "bias": bias.flatten(), "groups": 8, "keep_groups": 4, "scale": 2.5}
    ids = sb.route(torch.zeros(256, device=device), 8, **options)[1]
    assert ids.tolist() == [32 * group + member for group in range(4, 8) for member in (30, 31)]


def test_scores_that_round_alike_are_ranked_by_their_logits(device):
    logits = torch.arange(20.0, 36, device=device)
    weights, ids = sb.route(logits, 1, score="sigmoid", renormalize=False)
    assert (weights.item(), ids.item()) == (1, 15)


def test_softplus_keeps_its_precision_far_below_zero(device):
    logits = torch.tensor([30, 2, 0, -1, -9, -15, -17, -40.0], device=device)
    weights, _ = sb.route(logits, 8, score="sqrt_softplus", renormalize=False)
    torch.testing.assert_close(weights.double(), F.softplus(logits.double()).sqrt(), rtol=2e-6, atol=0)


@pytest.mark.parametrize("name", ["DeepSeek-V3", "LongCat-Flash"])
def test_the_number_of_warps_changes_no_bit(device, on_kernels, name):
    if not on_kernels:
        pytest.skip("the CPU back end has one schedule")
    width, k, recipe = MODELS[name]
    recipe = with_bias(recipe, width, device)
    logits = torch.randn(2, width, device=device)
    want = sb.route(logits, k, **recipe)
    bias = recipe.pop("bias")
    for got, usual in zip(
        routing.run(logits, bias, k, routing.Recipe(**recipe), "safe", 8), want, strict=True
    ):
        assert_same_bits(got, usual)


def test_shapes_and_strides_change_no_bit(device):
    x = torch.randn(2, 3, 17, device=device)
    for view in (x[..., 1::2], x[:, :2, 1::2], x[:0, :, :8], x[1, 1, 1:9]):
        for op in (sb.topk, sb.route):
            for got, want in zip(op(view, 2), op(view.clone().reshape(-1, 8), 2), strict=True):
                assert_same_bits(got, want.view(*view.shape[:-1], 2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: sb.topk(x.double(), 1), TypeError, "x has dtype torch.float64"),
        (lambda x: sb.topk([1.0], 1), TypeError, "x is a list"),
        (lambda x: sb.topk(x, 0), ValueError, "k is 0; it must be an integer from 1 to 32"),
        (lambda x: sb.topk(x, 33), ValueError, "k is 33"),
        (lambda x: sb.topk(x, 2.0), ValueError, "k is 2.0"),
        (lambda x: sb.topk(x[:4], 5), ValueError, "from 1 to 4"),
        (
            lambda x: sb.topk(torch.zeros(2049), 1),
            ValueError,
            "x has 2049 columns; it must have at most 2048",
        ),
        (lambda x: sb.route(x.int(), 1), TypeError, "logits has dtype torch.int32"),
        (lambda x: sb.route(x, 1, score="tanh"), ValueError, "score is 'tanh'"),
        (lambda x: sb.route(x, 1, bias=x[:8]), ValueError, r"bias has shape \[8\]; it must be \[64\]"),
        (lambda x: sb.route(x, 1, groups=5), ValueError, "groups is 5; it must divide the 64 experts"),
        (lambda x: sb.route(x, 1, groups=4, keep_groups=5), ValueError, "keep_groups is 5"),
        (lambda x: sb.route(x, 9, groups=8), ValueError, "k is 9; it must be at most the 8 experts"),
        (lambda x: sb.route(x, 1, scale=NAN), ValueError, "scale is nan"),
        (lambda x: sb.route(x, 1, pdl="on"), ValueError, "pdl is 'on'"),
    ],
)
def test_errors_name_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.zeros(64))


def test_a_shared_gate_adds_its_expert_and_leaves_the_others_alone(device):
    logits = torch.randn(3, 257, device=device)
    logits[1, -1], logits[2, -1] = 50, torch.nan
    (weights, ids), (plain, plain_ids) = sb.route(logits, 8, shared_gate=True), sb.route(logits[:, :-1], 8)
    assert torch.equal(weights[:, :8], plain) and torch.equal(ids[:, :8], plain_ids)
    assert ids[:, 8].tolist() == [256] * 3
    assert weights[:, 8].tolist() == pytest.approx([logits[0, -1].sigmoid().item(), 1, 0])
