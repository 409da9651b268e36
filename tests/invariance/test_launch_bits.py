"""How an op is launched must not show in its result: PDL, graphs, streams."""

import gc
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait, globaltimer

import samebits as sb
from samebits.ops.launch import Launch
from tests.support.asserts import assert_same_bits
from tests.support.caches import attend, lay_out, random_sequence
from tests.support.calls import CALLS

pytestmark = pytest.mark.gpu
needs_pdl = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability()[0] < 9, reason="needs sm_90"
)


@triton.jit
def late_copy(source, target, size):
    gdc_launch_dependents()
    start = globaltimer()
    while globaltimer() - start < 100_000:
        pass
    for first in range(0, size, 4096):
        at = first + tl.arange(0, 4096)
        tl.store(target + at, tl.load(source + at, at < size), at < size)


@triton.jit
def hasty_read(source, target):
    value = tl.load(source, volatile=True)
    gdc_wait()
    tl.store(target, value)


def captured(call):
    call()
    # Collecting an earlier test's graphs would end the capture.
    gc.collect()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def after_a_late_writer(tensor, call):
    """Run `call` behind a kernel that signals, and only 100 us later repairs `tensor` from NaN or -1."""
    target = tensor.view(-1).view(torch.uint8)
    source = target.clone()

    def both():
        target.fill_(0xFF)
        late_copy[(1,)](source, target, len(source))
        return call()

    graph, result = captured(both)
    graph.replay()
    return result.clone()


@needs_pdl
def test_the_late_writer_catches_a_load_before_the_wait():
    x, out = torch.ones(1, device="cuda"), torch.zeros(1, device="cuda")

    def broken():
        hasty_read[(1,)](x, out, launch_pdl=True)
        return out

    assert after_a_late_writer(x, broken).isnan()


@needs_pdl
@pytest.mark.parametrize("name", CALLS)
def test_no_input_is_loaded_before_the_wait(name):
    inputs, call = CALLS[name]("cuda")
    want = call()
    for index, tensor in enumerate(inputs):
        assert_same_bits(after_a_late_writer(tensor, call), want, f"input {index}")


@needs_pdl
@pytest.mark.parametrize(
    ("name", "stale"),
    [
        ("seq_lens", [5, 3000]),
        ("seq_lens", [3000, 0]),
        ("q_starts", [0, 0, 2]),
        ("q_starts", [0, 2, 2]),
        ("q_starts", [2, 2, 0]),
    ],
)
def test_a_merge_that_guessed_from_stale_values_folds_again(name, stale):
    """Its producer signals at once and stores the values late, as no kernel of `attention` does."""
    sequences = [random_sequence(n, "cuda") for n in (900, 70)]
    layout, q = lay_out(sequences), torch.stack([s.q[-1] for s in sequences])
    if name == "q_starts":
        layout |= {"q_starts": layout["seq_lens"].new_tensor([0, 1, 2]), "max_q_len": 1}
    launches, values = [], layout[name]
    workspace = torch.empty(8 << 20, dtype=torch.uint8, device="cuda")
    want = sb.attention(q, **layout, workspace=workspace)
    with mock.patch.object(Launch, "__call__", lambda *call: launches.append(call)):
        got = sb.attention(q, **layout, workspace=workspace)
    (merge, pointers), right, wrong = launches[-1], values.clone(), values.new_tensor(stale)
    assert merge.kernel.__name__ == "merge_kernel"

    def both():
        got.zero_()
        values.copy_(wrong)
        late_copy[(1,)](right, values, len(right))
        merge(pointers)

    captured(both)[0].replay()
    assert_same_bits(got, want)


@pytest.mark.parametrize("name", CALLS)
def test_no_host_sync_and_the_same_bits_in_a_graph(name):
    _, call = CALLS[name]("cuda")
    graph, result = captured(call)
    torch.cuda.set_sync_debug_mode("error")
    try:
        want = call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph.replay()
    assert_same_bits(result, want)


def test_graphs_on_two_streams_after_a_larger_call_in_their_workspace():
    def decode(lengths, workspace):
        sequences = [random_sequence(n, "cuda") for n in lengths]
        layout, q = lay_out(sequences), torch.stack([s.q[-1] for s in sequences])
        return lambda: sb.attention(q, **layout, out_dtype=torch.float32, workspace=workspace)

    workspace = torch.empty(8 << 20, dtype=torch.uint8, device="cuda")
    calls = [decode([900, 5], workspace), decode([3000], None)]
    wants = [call() for call in calls]
    graphs = [captured(call) for call in calls]
    attend([random_sequence(5000, "cuda") for _ in range(4)], workspace=workspace)
    torch.cuda.synchronize()
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(1000):
        for stream, (graph, _) in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    for (_, result), want in zip(graphs, wants, strict=True):
        assert_same_bits(result, want)
