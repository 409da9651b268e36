"""What an eager op costs the host, for each kernel that it launches."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import triton
import triton.language as tl

import samebits as sb
from samebits.bench.report import Measurement
from samebits.ops.launch import compile_ahead

Call = Callable[[], object]
# A burst fits in the driver's queue, so the host never waits for the GPU inside one.
BURST, ROUNDS = 50, 31


@triton.jit
def _bare_kernel(a: tl.tensor, b: tl.tensor, out: tl.tensor, at: tl.int32) -> None:
    tl.store(out + at, tl.load(a + at) + tl.load(b + at))


def bare_launch(device: torch.device) -> Call:
    """A compiled Triton kernel of three pointers and an integer, past the JIT."""
    args = (*torch.zeros(3, 16, device=device), 2)
    return partial(_bare_kernel[1, 1, 1](*args)[1, 1, 1], *args)


def cases(device: torch.device) -> dict[str, Call]:
    """Calls of the size of a small model's, which allocate their results."""

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, dtype=torch.bfloat16)

    def ints(*values: int) -> torch.Tensor:
        return torch.tensor(values, device=device, dtype=torch.int32)

    x, prompt, weight, residual = random(1, 2048), random(1024, 2048), random(2048, 2048), random(1, 2048)
    norm = sb.Norm(random(2048), 1e-5)
    fp8 = sb.Fp8Weight(weight.to(torch.float8_e4m3fn), torch.ones(2048, 1, device=device))
    q, k, v = random(1, 32, 128), random(1, 8, 128), random(1, 8, 128)
    cache = (random(32, 32, 8, 128), random(32, 32, 8, 128), ints(1024))
    pages = ints(*range(32))[None]
    rope = sb.Rope(sb.Rope.make_table(torch.rand(64, device=device), 1024))
    attend = partial(sb.attention, page_table=pages)
    outs, lses = [random(8, 32, 128) for _ in range(2)], [random(8, 32).float() for _ in range(2)]
    gates, logits, heat = random(1, 256), random(1, 128256).float(), torch.ones(1, device=device)
    mixture = (random(8, 1536, 2048), random(8, 2048, 768), random(1, 8).float(), ints(*range(8))[None])
    return {
        "linear": partial(sb.linear, x, weight),
        "linear, norm and residual": partial(sb.linear, x, weight, norm=norm, residual=residual),
        "linear, FP8": partial(sb.linear, x, fp8, x_scale="token"),
        "linear, 1,024 rows": partial(sb.linear, prompt, weight),
        "linear, 1,024 rows and norm": partial(sb.linear, prompt, weight, norm=norm),
        "attention": partial(attend, q, *cache),
        "attention, new_kv and rope": partial(attend, q, *cache, new_kv=(k, v), rope=rope),
        "attention, 1,024 queries": partial(attend, random(1024, 32, 128), *cache, q_starts=ints(0, 1024)),
        "append_kv": partial(sb.append_kv, k, v, *cache, page_table=pages),
        "merge_states": partial(sb.merge_states, outs, lses),
        "topk": partial(sb.topk, gates, 8),
        "route": partial(sb.route, gates, 8),
        "experts": partial(sb.experts, x, *mixture),
        "rms_norm": partial(sb.rms_norm, x, norm),
        "quantize": partial(sb.quantize, x),
        "sample": partial(sb.sample, logits, temperature=heat, seed=ints(1), position=ints(1)),
    }


def count_kernels(call: Call) -> int:
    launched: list[object] = []
    hooks, note = triton.knobs.runtime.launch_enter_hook, launched.append
    hooks.add(note)
    try:
        call()
    finally:
        hooks.remove(note)
    return len(launched)


def host_times(*calls: Call) -> list[float]:
    """The median microseconds for each call to return. They take turns, so that noise falls on all alike."""

    def burst(call: Call) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(BURST):
            call()
        return (time.perf_counter() - start) * 1e6 / BURST

    rounds = [[burst(call) for call in calls] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def host_suite(suite: str) -> Iterator[Measurement]:
    device = torch.device("cuda", torch.cuda.current_device())
    calls, bare = cases(device), bare_launch(device)
    with compile_ahead(device):
        for call in calls.values():
            call()
    for name, call in calls.items():
        kernels = count_kernels(call)
        ours, peer = host_times(call, bare)
        label = name if kernels == 1 else f"{name} (each of {kernels} kernels)"
        yield Measurement(suite, label, ours / kernels, None, {"bare launch": peer})
