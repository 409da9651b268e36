"""A seeded call of every op, in each of its kinds of arithmetic. Each takes a `Draw` and returns tensors."""

from functools import partial

import torch

import samebits as sb
from tests.support.penalties import loaded, request_of, rows_of
from tests.support.weights import FORMATS, FP8

F32 = torch.float32


def _weight(draw, form, *shape, dtype=torch.bfloat16):
    *experts, n, k = shape
    if form == "plain":
        return draw.values(*shape, dtype=dtype, scale=1 / 32)
    if form == "packed":
        return sb.pack(_weight(draw, "plain", *shape))
    if form == "int4":
        codes, zeros = (draw.ints(0, 16, *experts, n, size, dtype=torch.uint8) for size in (k, -(-k // 64)))
        return sb.Int4Weight(codes, draw.scales(*zeros.shape, mean=2**-8).to(dtype), zeros, 64)
    if form == "nvfp4":
        blocks = draw.ints(0, 256, *experts, n, k // 2, dtype=torch.uint8)
        scales = draw.ints(0, 0x7F, *experts, n, k // 16, dtype=torch.uint8).view(FP8)
        return sb.Nvfp4Weight(blocks, scales, draw.scales(*experts, n, 1, mean=2**-13))
    if form == "mxfp4":
        blocks = draw.ints(0, 256, *experts, n, k // 32, 16, dtype=torch.uint8)
        return sb.Mxfp4Weight(blocks, draw.ints(118, 123, *experts, n, k // 32, dtype=torch.uint8))
    data = draw.values(*shape, dtype=FP8, scale=64)
    if form == "fp8-block":
        return sb.Fp8Weight(data, draw.scales(*experts, -(-n // 128), -(-k // 128), mean=2**-11), (128, 128))
    return sb.Fp8Weight(data, 2**-11 if form == "fp8-tensor" else draw.scales(*experts, n, 1, mean=2**-11))


def _norm(draw, k):
    return sb.Norm(draw.values(k, scale=0.25, mean=1), 1e-5)


def _linear(form, x_scale, dtype, draw):
    x, weight = draw.values(5, 2144, dtype=dtype), _weight(draw, form, 400, 2144, dtype=dtype)
    return [sb.linear(x, weight, x_scale=x_scale, out_dtype=F32)]


def _segments(draw):
    """A width from every class that has its own number of segments."""
    x, weight = draw.values(3, 1024), draw.values(13000, 1024, scale=1 / 32)
    return [sb.linear(x, weight[:n], out_dtype=F32) for n in (1024, 2048, 4096, 6144, 8192, 10240, 13000)]


def _four_bit_segments(draw):
    x = draw.values(3, 2048)
    return [sb.linear(x, _weight(draw, "mxfp4", n, 2048), out_dtype=F32) for n in (4096, 6144, 10240, 16400)]


def _epilogue(activation, draw):
    x, weight, bias = draw.values(70, 512), draw.values(256, 512, scale=0.2), draw.values(256)
    options = {"norm": _norm(draw, 512), "residual": draw.values(70, 128), "out_dtype": F32}
    return [sb.linear(x, weight, bias, activation=activation, **options)]


def _temperature(draw):
    x, weight = draw.values(4, 512, dtype=FP8, scale=16), _weight(draw, "fp8-row", 256, 512)
    temperature = sb.Temperature(draw.ints(0, 1 << 17, 4), 192)
    options = {"x_scale": 0.125, "temperature": temperature}
    return [sb.linear(x, weight, **options, out_dtype=F32), sb.linear(x, weight, **options, out_scale=0.02)]


def _rows(draw):
    x, norm = draw.values(9, 2500, scale=3), _norm(draw, 2500)
    dynamic = [part for scale in ("token", "group") for part in sb.quantize(x, scale, norm=norm)]
    return [sb.rms_norm(x.float(), norm), sb.rms_norm(x, norm), sb.quantize(x, 0.03)[0], *dynamic]


def _attention(draw, heads=(8, 2), d=64, dv=None, dtype=torch.bfloat16, cache=None, style=None, **options):
    """Two sequences of three new tokens. The first is long enough to come round to every lane again."""
    lengths, width, kv_heads = [4200, 77], 132, heads[1]
    k, v = (
        draw.values(2 * width, 32, kv_heads, d, dtype=cache or dtype, scale=24 if cache else 1) for _ in "kv"
    )
    v = v if dv is None else k[..., :dv]
    if cache:
        options |= {f"{side}_scale": draw.scales(2 * width, 32, kv_heads, mean=1 / 24) for side in "kv"}
    if options.pop("sinks", False):
        options["sinks"] = draw.values(heads[0], dtype=F32, scale=3)
    q = draw.values(6, heads[0], d, dtype=dtype, scale=2)
    if style:
        table = sb.Rope.make_table(draw.scales(24, mean=0.25), 4224)
        options["rope"] = sb.Rope(table, style, _norm(draw, d), _norm(draw, d))
        options["new_kv"] = tuple(draw.values(6, kv_heads, d, dtype=dtype) for _ in "kv")
    ints = partial(torch.tensor, dtype=torch.int32, device=draw.device)
    layout = {"page_table": ints(range(2 * width)).view(2, -1), "q_starts": ints([0, 3, 6]), "max_q_len": 3}
    return [*sb.attention(q, k, v, ints(lengths), **layout, **options, out_dtype=F32, return_lse=True), k, v]


def _append(draw):
    caches = [draw.values(2, 48, 2, 64, dtype=torch.int8, scale=24) for _ in "kv"]
    scales = {f"{side}_scale": draw.scales(2, 48, 2, mean=1 / 24) for side in "kv"}
    q, k, v = (draw.values(2, heads, 64) for heads in (4, 2, 2))
    rope = sb.Rope(sb.Rope.make_table(draw.scales(32, mean=0.25), 48))
    rotated = sb.append_kv(k, v, *caches, draw.ints(20, 48, 2), q=q, rope=rope, **scales)
    return [rotated, *caches, *scales.values()]


def _merge(draw):
    outs, lses = draw.values(3, 5, 4, 64, dtype=F32), draw.values(3, 5, 4, dtype=F32, scale=3)
    return sb.merge_states(list(outs), list(lses))


def _route(draw):
    logits, bias = draw.values(7, 256, dtype=F32, scale=2), draw.values(256, dtype=F32, scale=0.1)
    grouped = sb.route(logits, 8, bias=bias, score="sigmoid", groups=8, keep_groups=4, scale=2.5)
    unscaled = sb.route(logits, 8, renormalize=False)
    return [*sb.topk(logits.bfloat16(), 9), *sb.route(logits, 8), *unscaled, *grouped]


def _experts(form, draw, **options):
    gate_up, down = _weight(draw, form, 5, 256, 384), _weight(draw, form, 5, 384, 128)
    x, weights, ids = draw.values(6, 384), draw.scales(6, 2, mean=0.5), draw.ints(0, 4, 6, 2)
    biases = {"gate_up_bias": draw.values(5, 256), "down_bias": draw.values(5, 384)}
    return [
        sb.experts(x, gate_up, down, weights, ids, **biases, shared=1, residual=x, out_dtype=F32, **options)
    ]


def _sample(draw):
    logits = draw.values(64, 5000, dtype=F32, scale=2)
    settings = {"temperature": draw.scales(64, mean=1), "seed": draw.ints(0, 1 << 62, 64, dtype=torch.int64)}
    settings |= {"position": draw.ints(0, 1 << 20, 64), "sample_index": draw.ints(0, 9, 64)}
    filtered = sb.sample(logits, **settings, top_k=300, top_p=0.9, min_p=0.001, tempered=True)
    scores = sb.logprobs(logits, draw.ints(0, 5000, 64))
    return [*sb.sample(logits), *sb.sample(logits, **settings), *filtered, scores]


def _penalties(draw):
    biases = dict(zip(draw.ints(0, 5000, 300).tolist(), draw.values(300, dtype=F32).tolist(), strict=True))
    params = sb.SamplingParams(
        presence_penalty=0.7, frequency_penalty=0.3, repetition_penalty=1.3, logit_bias=biases
    )
    requests = [request_of(params, *draw.ints(0, 5000, 2, 3000).tolist())]
    logits = draw.values(1, 5000, dtype=F32, scale=2)
    return [loaded(requests, 5000, draw.device).process(rows_of(requests, draw.device), logits)]


FOUR_BIT = ("mxfp4", "nvfp4", "int4")
QUANTIZED_INPUTS = [("fp8-tensor", 0.01), ("fp8-row", "token"), ("fp8-block", "group")]


def _delta(draw):
    qkv, gate, b, a = (draw.values(40, n) for n in (512, 256, 2, 2))
    weights = draw.values(512, 4), draw.values(2) - 3, draw.values(2), sb.Norm(draw.values(128), 1e-6)
    rule = sb.DeltaRule(*weights, 1)
    state, starts = rule.new_state(2), torch.tensor([0, 37, 40], dtype=torch.int32, device=qkv.device)
    return [sb.delta_rule(qkv, gate, b, a, rule, state, q_starts=starts, out_dtype=F32), state.matrices]


OPS = {
    **{f"linear {form}": partial(_linear, form, None, torch.bfloat16) for form in FORMATS},
    **{
        f"linear {form} float16": partial(_linear, form, None, torch.float16) for form in ("plain", *FOUR_BIT)
    },
    **{f"linear {f} x_scale={s}": partial(_linear, f, s, torch.bfloat16) for f, s in QUANTIZED_INPUTS},
    **{f"linear {a}": partial(_epilogue, a) for a in ("swiglu", "geglu", "geglu_tanh", "swiglu_oss")},
    "linear segments": _segments,
    "linear four-bit segments": _four_bit_segments,
    "linear temperature": _temperature,
    "rms_norm and quantize": _rows,
    "attention": _attention,
    "attention float16 window": partial(
        _attention, dtype=torch.float16, window=1500, sinks=True, style="gptj"
    ),
    "attention softcap chunk": partial(_attention, heads=(8, 8), d=128, softcap=5.0, chunk=3000),
    "attention fp8": partial(_attention, cache=FP8, style="neox"),
    "attention int8": partial(_attention, cache=torch.int8),
    "attention mla": partial(_attention, heads=(16, 1), d=576, dv=512),
    "append_kv": _append,
    "merge_states": _merge,
    "delta_rule": _delta,
    "topk and route": _route,
    "experts plain": partial(_experts, "plain"),
    "experts fp8-row": partial(_experts, "fp8-row", x_scale="token", weigh="input"),
    "experts fp8-block": partial(_experts, "fp8-block", x_scale="group"),
    "experts mxfp4": partial(_experts, "mxfp4", activation="swiglu_oss"),
    **{f"experts {form}": partial(_experts, form) for form in ("nvfp4", "int4", "packed")},
    "sample and logprobs": _sample,
    "penalties": _penalties,
}
