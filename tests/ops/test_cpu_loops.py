"""The CPU back end's compiled loops: their sums, their bounds, and what they leave alone in a process."""

import ctypes
import mmap
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

import samebits as sb
from samebits import numerics
from samebits.attention_args import AttentionArgs
from samebits.cpu import spans
from samebits.cpu.attention import Masking, attention
from samebits.cpu.fixed import compiled
from samebits.cpu.linear import product
from samebits.cpu.openmp import release_workers
from tests.oracle import attention as oracle
from tests.oracle.linear import linear
from tests.support.asserts import assert_near, assert_same_bits
from tests.support.caches import attend, ints, lay_out, random_sequence

pytestmark = pytest.mark.large


def test_a_product_is_summed_in_the_stated_order():
    """Products of BF16 values are exact in float32, so a plain sum rounds as an FMA does."""
    x, weight = torch.randn(7, 1600).bfloat16().float(), torch.randn(9, 1600).bfloat16()
    want = 0
    for block in (x[:, None] * weight).split(768, -1):
        lanes = sum(block.split(16, -1))
        while lanes.shape[-1] > 1:
            lanes = sum(lanes.chunk(2, -1))
        want = want + lanes[..., 0]
    assert_same_bits(product(x, None, weight), want)
    assert_same_bits(product(x, None, weight.float()), want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("m", "n", "k"), [(0, 5, 32), (3, 0, 32), (3, 5, 0), (0, 5, 7), (3, 0, 7)])
def test_an_empty_product(m, n, k, dtype):
    assert_same_bits(
        product(torch.ones(m, k, dtype=dtype), None, torch.ones(n, k, dtype=dtype)), torch.zeros(m, n)
    )


def fenced(x):
    """A copy of x that ends where unreadable memory begins."""
    room = x.nbytes + -x.nbytes % mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), dtype=torch.uint8)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + room), mmap.PAGESIZE, 0)
    return memory[room - x.nbytes : room].view(x.dtype).view(x.shape).copy_(x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 32), (7, 17, 96), (97, 51, 1568), (5, 3, 33), (2, 6, 48)])
def test_a_product_reads_nothing_past_its_operands(m, n, k, dtype):
    x, weight = torch.randn(m, k).to(dtype), torch.randn(n, k).to(dtype)
    assert_near(product(fenced(x), None, fenced(weight)), linear(x, weight), 1e-6)


@pytest.mark.parametrize(("length", "group", "d"), [(1, 1, 16), (17, 7, 48), (131, 3, 80)])
def test_attention_reads_nothing_past_its_cache(length, group, d):
    s = random_sequence(length, "cpu", (2 * group, 2), d)
    got = sb.attention(s.q[-1:], fenced(s.k[None]), fenced(s.v[None]), ints([length], "cpu"))
    assert_same_bits(got, attend([s])[0].bfloat16())


@pytest.mark.parametrize(
    "masking",
    [Masking(), Masking(1.0, window=140), Masking(softcap=1.5, chunk=64), Masking(None, 1e6, causal=False)],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_attention_is_near_its_float64_oracle(masking, dtype):
    sequences = [random_sequence(length, "cpu", (14, 2), 80, 48, dtype) for length in (0, 5, 300)]
    starts, q = ints([0, 1, 6, 40], "cpu"), sequences[2].q[:41]
    a = AttentionArgs(q, q_starts=starts, sinks=torch.randn(14), **lay_out(sequences))
    # The last query is padding, and like the empty sequence's it sees no key.
    parts = zip(q.split([1, 5, 34, 1]), [*sequences, sequences[0]], strict=True)
    each = [oracle.attention(rows, s.k, s.v, a.sinks, **masking._asdict()) for rows, s in parts]
    exact = map(torch.cat, zip(*each, strict=True))
    for got, want in zip(attention(a, masking, None), exact, strict=True):
        assert_near(got, want, 3e-6)


def test_a_batch_of_several_stacks():
    sequences = [random_sequence(spans.STACK_KEYS // 2 + extra, "cpu", (2, 1), 16) for extra in range(3)]
    assert_same_bits(attend(sequences)[0], torch.cat([attend([s])[0] for s in sequences]))


def test_weights_are_exponentials_to_the_last_bits():
    scores = torch.cat([-torch.linspace(0, 87, 4091), torch.tensor([-88, -100, -1e30, -torch.inf, 0])])
    # Each sequence has two keys, with such a score and with 0, and only the first has a value.
    k, v = torch.zeros(2, len(scores), 2, 1, 16)
    k[:, 0, 0, 0], v[:, 0, 0, 0] = scores, 1
    a = AttentionArgs(torch.eye(16)[:1].expand(len(scores), 1, 16), k, v, ints([2] * len(scores), "cpu"))
    got = attention(a, Masking(1.0), None)[0][:, 0, 0]
    torch.testing.assert_close(got.double(), scores.double().sigmoid(), rtol=3e-7, atol=1e-38)


def test_threads_may_call_at_once():
    weight = torch.randn(300, 256).bfloat16()
    cases = [(torch.randn(n, 256).bfloat16(), random_sequence(9 * n, "cpu")) for n in range(1, 9)] * 8

    def work(case):
        release_workers()
        return sb.linear(case[0], weight), attend([case[1]], [9])[0]

    with ThreadPoolExecutor(4) as pool:
        for got, want in zip(pool.map(work, cases), map(work, cases), strict=True):
            assert_same_bits(got[0], want[0])
            assert_same_bits(got[1], want[1])


def test_the_fingerprint_is_by_default_that_of_the_device_that_an_llm_picks():
    assert sb.fingerprint() == sb.fingerprint("cuda" if torch.cuda.is_available() else "cpu")


def test_processor_models_have_fingerprints_of_their_own():
    found = set()
    for vendor, model in (("GenuineIntel", 143), ("GenuineIntel", 207), ("AuthenticAMD", 143)):
        described = (
            f"processor\t: 0\nvendor_id\t: {vendor}\ncpu family\t: 6\nmodel\t\t: {model}\n\nprocessor\t: 1"
        )
        with (
            mock.patch.object(numerics, "_processor", numerics._processor.__wrapped__),
            mock.patch.object(Path, "read_text", return_value=described),
        ):
            found.add(sb.fingerprint("cpu"))
    assert len(found) == 3


def test_the_fingerprint_names_paired_sums():
    assert ("bf16" in sb.fingerprint("cpu")) == compiled("vectors").PAIRS


SCRIPT = """
import multiprocessing, os, signal, sys, torch
from samebits.cpu.attention import AttentionArgs, Masking, attention
from samebits.cpu.linear import product
from samebits.cpu.openmp import release_workers

torch.set_num_threads(3)
x, weight, a = torch.load(sys.argv[1])
found = product(x, None, weight), attention(AttentionArgs(*a), Masking(softcap=3.0), None)[0]
torch.save(found, sys.argv[1])
if not os.fork():
    signal.alarm(20)
    release_workers()
    os._exit(0)
assert not os.wait()[1]
release_workers()
assert torch.get_num_threads() == 3
assert multiprocessing.get_start_method(allow_none=True) is None
"""


def test_a_plain_processor_with_nowhere_to_cache(tmp_path):
    """It gives the same bits from another shape of tile, and changes no setting of the process."""
    s, path = random_sequence(150, "cpu", (14, 2), 80), tmp_path / "tensors.pt"
    x, weight = torch.randn(11, 800), torch.randn(37, 800).bfloat16()
    a = (s.q[-1:], s.k[None], s.v[None], ints([150], "cpu"))
    torch.save([x, weight, a], path)
    # Permissions would not stop root, so numba is left with no place to look.
    script = f"from numba.core import caching\ncaching.CacheImpl._locator_classes = []\n{SCRIPT}"
    source = str(Path(sb.__file__).parent.parent)
    environment = {**os.environ, "NUMBA_CPU_NAME": "generic", "PYTHONPATH": source}
    subprocess.run([sys.executable, "-c", script, path], env=environment, check=True)
    wanted = product(x, None, weight), attention(AttentionArgs(*a), Masking(softcap=3.0), None)[0]
    for got, want in zip(torch.load(path), wanted, strict=True):
        assert_same_bits(got, want)
