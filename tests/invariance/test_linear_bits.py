"""A row's bits must not depend on the rows beside it, across every threshold of the plan."""

import pytest
import torch

import samebits as sb
from tests.support.asserts import assert_same_bits
from tests.support.weights import FP8, TILED, random_norm, random_weight, transposed_storage

pytestmark = pytest.mark.large

CHUNKS = [1, 2, 5, 8, 15, 16, 17, 33, 64, 65, 129, 255, 256, 257, 600]
RECIPES = [
    ("plain", None),
    ("fp8-row", None),
    ("fp8-block", None),
    *((form, None) for form in TILED),
    ("fp8-tensor", 0.01),
    ("fp8-row", "token"),
    ("fp8-block", "group"),
]


def check_chunks(device, call):
    """`call` takes a slice of rows."""
    rows = 4096 if device.type == "cuda" else 640
    whole = call(slice(0, rows))
    for size in CHUNKS:
        for start in {0, 3, rows // 2, rows - size}:
            part = slice(start, min(start + size, rows))
            assert_same_bits(call(part), whole[part], f"{size} rows from {start}")


def inputs(k, device, dtype=torch.bfloat16):
    x = torch.randn(4096, k, device=device).to(dtype)
    x[4] = 0
    return x


@pytest.mark.parametrize(("n", "k"), [(896, 5120), (4096, 2080), (12832, 1024)])
@pytest.mark.parametrize(("form", "x_scale"), RECIPES)
def test_every_format(device, form, x_scale, n, k):
    n = n if device.type == "cuda" else n // 28
    x, (weight, _) = inputs(k, device), random_weight(form, n, k, device)
    check_chunks(device, lambda rows: sb.linear(x[rows], weight, x_scale=x_scale, out_dtype=torch.float32))


@pytest.mark.parametrize("epilogue", ["gated", "warm", "to fp8"])
@pytest.mark.parametrize(("form", "x_scale"), RECIPES)
def test_every_epilogue(device, form, x_scale, epilogue):
    n, k = 2 * (1000 if device.type == "cuda" else 37), 1536
    x, (weight, _) = inputs(k, device), random_weight(form, n, k, device)
    bias, residual = torch.randn(n, device=device), torch.randn(4096, n, device=device)
    norm, positions = random_norm(k, device), torch.arange(4096, device=device) * 50

    def call(rows):
        options = {
            "gated": {
                "activation": "swiglu",
                "residual": residual[rows, : n // 2],
                "out_dtype": torch.float32,
            },
            "warm": {"temperature": sb.Temperature(positions[rows], 50), "out_dtype": torch.float32},
            "to fp8": {"activation": "geglu", "out_scale": 0.05, "out_dtype": FP8},
        }[epilogue]
        return sb.linear(x[rows], weight, bias, x_scale=x_scale, norm=norm, **options)

    check_chunks(device, call)


@pytest.mark.parametrize("form", ["plain", "fp8-row", "mxfp4", "nvfp4", "int4"])
@pytest.mark.parametrize("k", [64, 1184])
def test_fp16_with_a_bias(device, form, k):
    x, (weight, _) = inputs(k, device, torch.float16), random_weight(form, 200, k, device, torch.float16)
    bias = torch.randn(200, device=device)
    check_chunks(device, lambda rows: sb.linear(x[rows], weight, bias, out_dtype=torch.float32))


@pytest.mark.parametrize("rows", [1, 8, 32, 300])
@pytest.mark.parametrize(
    ("form", "x_scale"),
    [("plain", None), ("fp8-row", None), ("fp8-row", "token"), ("packed", None), ("int4", None)],
)
def test_layout_pdl_and_nan_neighbours(device, form, x_scale, rows):
    x, (weight, _) = inputs(2064, device)[:rows], random_weight(form, 528, 2048, device)
    options = {"x_scale": x_scale, "out_dtype": torch.float32}
    want = sb.linear(x[:, 1:2049].contiguous(), weight, **options)
    x[1::2] = torch.nan
    aligned = x[:, 1:2049].contiguous()
    variants = {
        "odd offset": sb.linear(x[:, 1:2049], weight, **options),
        "no PDL": sb.linear(aligned, weight, pdl="off", **options),
        "early": sb.linear(aligned, weight, pdl="early", **options),
    }
    if form not in TILED:
        variants["[K, N]"] = sb.linear(aligned, transposed_storage(weight), **options)
    for name, got in variants.items():
        assert_same_bits(got[::2], want[::2], name)
