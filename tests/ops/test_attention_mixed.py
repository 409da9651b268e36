"""Mixes of attention's features: against float64, against plain decoding, and fused against unfused."""

import pytest
import torch

import samebits as sb
from tests.support.asserts import assert_as_accurate, assert_near, assert_same_bits
from tests.support.scenes import MLA, Features, Scene
from tests.support.weights import FP8, random_norm

EXACT = {"out_dtype": torch.float32, "return_lse": True}
SMALL = {
    "fp8 tree": Features(cache=FP8, heads=(2, 1), queries=3, tree=True, window=100, sinks=True),
    "int8 beams": Features(cache=torch.int8, scales="head", beams=True, prefix=True, v_table=True),
    "latent": Features(
        heads=(2, 1),
        d=576,
        dv=512,
        latent=True,
        page_size=None,
        queries=2,
        tree=True,
        prefix=True,
        chunk=400,
        softcap=3.0,
    ),
}
LARGE = {
    "mla": Features(**MLA, heads=(128, 1)),
    "fp8 mla": Features(**MLA, heads=(16, 1), cache=FP8, queries=3, tree=True, prefix=True),
    **{f"seed {seed}": Features.drawn(seed) for seed in range(20)},
}


@pytest.fixture(params=[*SMALL, *(pytest.param(name, marks=pytest.mark.large) for name in LARGE)])
def scene(request, device):
    lengths = [2300, 130, 61] if device.type == "cuda" else [650] if request.param in SMALL else [270, 61]
    return Scene((SMALL | LARGE)[request.param], lengths, device)


def test_a_mix_is_accurate_and_has_the_bits_of_plain_decoding(scene, device):
    got = sb.attention(**scene.arguments(), **EXACT)
    rows = sorted({*range(0, len(scene.q), len(scene.q) // 24 + 1), len(scene.q) - 1})
    exact, lse = map(torch.stack, zip(*(scene.plain(row, torch.float64) for row in rows), strict=True))
    peer = torch.stack([scene.plain(row, scene.f.dtype)[0] for row in rows])
    assert_as_accurate(got[0][rows].to(scene.f.dtype), peer, exact)
    assert_near(got[1][rows], lse, 1e-5)

    for part, alone in zip(got, scene.decoded(rows), strict=True):
        assert_same_bits(part[rows], alone, "against plain decoding")
    # Enough sequences that blocks fold their own lanes.
    copies = 70 // scene.f.heads[1] if device.type == "cuda" else 3
    for part, crowded in zip(got, sb.attention(**scene.arguments(copies), **EXACT, pdl="early"), strict=True):
        assert_same_bits(crowded, torch.cat([part] * copies), "in a crowd")


def test_fused_input_equals_append_then_attend(scene, device):
    f, (apart, fused) = scene.f, ((torch.manual_seed(1), scene.arguments())[1] for _ in range(2))
    q = apart.pop("q")
    k, v = torch.randn(len(q), f.heads[1], f.d + f.dv, device=device).to(f.dtype).split([f.d, f.dv], 2)
    v = k[..., : f.dv] if f.latent else v
    table = sb.Rope.make_table(torch.rand(min(f.d // 4, 8) if f.latent else f.d // 4, device=device), 2400)
    norms = [random_norm(f.d, device) if f.sinks else None for _ in range(2)]
    rope = sb.Rope(table, "gptj" if f.head_major else "neox", *norms, start=f.dv * f.latent)

    names = [
        "k_cache",
        "v_cache",
        "k_scale",
        "v_scale",
        "seq_lens",
        "page_table",
        "v_page_table",
        "q_starts",
        "draft_mask",
    ]
    rotated = sb.append_kv(k, v, q=q, rope=rope, **{name: apart.get(name) for name in names})
    want = sb.attention(rotated, **apart, **EXACT)
    for part, wanted in zip(sb.attention(**fused, new_kv=(k, v), rope=rope, **EXACT), want, strict=True):
        assert part.isfinite().all()
        assert_same_bits(part, wanted)
    for name in names[:4]:
        if torch.is_tensor(apart.get(name)):
            assert_same_bits(fused[name], apart[name], name)
