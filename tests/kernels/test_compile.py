"""The kernels compile for every supported architecture, and fit its shared memory. No GPU is needed."""

import itertools
import re
from unittest import mock

import pytest
import torch
from triton.tools.disasm import get_sass

import samebits as sb
from samebits.engine.drafters.chain import Chain
from samebits.engine.rows import Rows
from samebits.formats import packing
from samebits.ops import drafts
from samebits.ops.add_norm import add_norm
from samebits.ops.experts.scaling import scale_routes
from samebits.ops.gate import gelu_gate, sigmoid_gate
from samebits.ops.linear.heads import project_heads
from samebits.ops.rescore import rescore
from samebits.ops.round_int4 import round_int4
from samebits.ops.unpack import unpack
from tests.support.calls import CALLS
from tests.support.deltas import QWEN, random_deltas
from tests.support.descriptors import stray_descriptors
from tests.support.offline import SHARED_BYTES, ahead_of_the_wait, compiling_for
from tests.support.penalties import loaded, request_of, rows_of
from tests.support.scenes import TALL, Features, Scene
from tests.support.weights import FP8, TILED, random_weight

pytestmark = pytest.mark.large


def slow_except(cases, *quick):
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


ARCHITECTURES = slow_except(SHARED_BYTES, 90)


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("name", CALLS)
def test_every_op(name, arch):
    _, call = CALLS[name]("cpu")
    with compiling_for(arch) as kernels:
        call()
    assert kernels
    for kernel in kernels:
        assert ("griddepcontrol.wait" in kernel.asm["ptx"]) == (arch >= 90)
        if "wgmma" in kernel.asm["ptx"]:
            assert not stray_descriptors(kernel)


@pytest.mark.parametrize("name", CALLS)
def test_ahead_of_a_safe_wait_only_guesses_are_loaded(name):
    """A guess reads past L1. Kernels may load more only behind an ordinary launch of the same op."""
    _, call = CALLS[name]("cpu")
    with compiling_for(90) as kernels:
        call()
    for kernel in itertools.takewhile(lambda kernel: kernel.metadata.launch_pdl, kernels):
        ahead = ahead_of_the_wait(kernel.asm["ptx"])
        assert not re.findall(r"\bld\.global(?!\.cg)\S*|cp\.async\.c[ag]|cp\.async\.bulk\.tensor", ahead), (
            kernel.name
        )


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_ops_that_only_the_engine_calls(arch):
    def ints(*shape):
        return torch.zeros(shape, dtype=torch.int32)

    history, table, lengths, tree = ints(4, 32), ints(1, 4), ints(1), drafts.Drafts(ints(1, 16), ints(1, 16))
    rows, chain = Rows.of([], [0], 4, torch.device("cpu")), Chain(torch.device("cpu"))
    with compiling_for(arch) as kernels:
        drafts.propose(history, table, ints(1), lengths, tree.tokens, 50000)
        head = torch.zeros(50000, 200).bfloat16()
        rescore(torch.zeros(1, 50000), head[:1], sb.Norm(head[0], 1e-5), head, ints(128))
        chain.extend(rows, torch.zeros(1, 50000))
        drafts.branch(tree, ints(16), ints(16).long())
        drafts.accept(tree, ints(16, 2), ints(16).long(), ints(1), lengths, ints(1).long(), ints(1, 16, 3))
        drafts.learn(history, table, lengths, ints(16), ints(1, 16))
        drafts.move(ints(2, 4, 1, 32, 288), table, lengths, ints(1, 16))
        project_heads(torch.zeros(3, 4, 192).bfloat16(), torch.zeros(4, 576, 192).bfloat16())
    assert [("griddepcontrol.wait" in kernel.asm["ptx"]) for kernel in kernels] == [arch >= 90] * 11


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_penalties(arch):
    requests = [request_of(sb.SamplingParams(presence_penalty=1), [1])]
    slots, rows = loaded(requests, 50000, torch.device("cpu")), rows_of(requests, torch.device("cpu"))
    with compiling_for(arch) as kernels:
        one = torch.ones(1, 1, dtype=torch.int32)
        for drafted in (None, drafts.Drafts(one), drafts.Drafts(one, one)):
            slots.process(rows, torch.zeros(1, 50000), drafted, masked=True)
        slots.process(rows, torch.zeros(1, 50000))
        slots.commit(rows, rows.outcomes[:, None])
    assert len(kernels) == 5
    for kernel in kernels:
        ahead, wait, _ = kernel.asm["ptx"].partition("griddepcontrol.wait")
        assert ("ld.global" not in ahead) == bool(wait) == (arch >= 90)
        assert not re.search(r"fma\.rn|div\.(full|approx)", kernel.asm["ptx"])


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_packing_and_looking_up(arch):
    weight = torch.zeros(64, 4096).bfloat16()
    packed = sb.pack(weight)
    # The first kernel does not run, so its counts are whatever memory holds.
    with compiling_for(arch) as kernels, mock.patch.object(packing, "_new_table", lambda _, data: data):
        sb.pack(weight)
        unpack(packed, torch.zeros(3, dtype=torch.int32))
    assert [kernel.name for kernel in kernels] == ["marks_kernel", "planes_kernel", "unpack_kernel"]
    assert all("ld.global.v4" in kernel.asm["ptx"] for kernel in kernels[:2])


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_rounding_a_draft_copy(arch):
    # The kernel does not run, so its codes are whatever memory holds.
    with compiling_for(arch) as kernels, mock.patch("samebits.ops.round_int4.Int4Weight"):
        round_int4(torch.zeros(64, 4096).bfloat16())
    (kernel,) = kernels
    assert "ld.global.v4" in kernel.asm["ptx"]


@pytest.mark.parametrize("arch", slow_except([89, 120], 89))
def test_the_widest_heads_fit_the_least_shared_memory(arch):
    call = Scene(Features(heads=(8, 2), d=256, dv=256, queries=8, tree=True), [300], "cpu").arguments()
    with compiling_for(arch) as kernels:
        sb.attention(**call)
    assert [kernel.name for kernel in kernels] == ["attention_kernel", "attention_kernel", "merge_kernel"]


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("rows", [8, 4096])
@pytest.mark.parametrize(
    ("form", "x_scale"), [("fp8-row", None), ("fp8-row", "token"), ("fp8-block", "group")]
)
def test_quantised_weights(form, x_scale, rows, arch):
    weight, _ = random_weight(form, 3584, 2048, "cpu")
    with compiling_for(arch) as kernels:
        sb.linear(torch.empty(rows, 2048, dtype=torch.bfloat16), weight, x_scale=x_scale, activation="swiglu")
    if arch == 90:
        (product,) = (
            kernel for kernel in kernels if kernel.name.endswith(("rows_kernel", "persistent_kernel"))
        )
        assert "wgmma" in product.asm["ptx"]
        # Weights in registers must not be left to a dot that is still running when the next step loads them.
        assert not re.search(r"wgmma.wait_group\S* ([2-9]|\d\d)", product.asm["ptx"])


def product_code(form, x_scale, rows):
    weight, _ = random_weight(form, 3584, 2048, "cpu")
    with compiling_for(90) as kernels:
        sb.linear(torch.empty(rows, 2048, dtype=torch.bfloat16), weight, x_scale=x_scale)
    return get_sass(
        next(kernel for kernel in kernels if kernel.name.endswith(("rows_kernel", "persistent_kernel"))).asm[
            "cubin"
        ]
    )


@pytest.mark.parametrize("rows", [8, 128, 4096])
def test_fp8_waits_once_for_the_four_matrix_instructions_of_a_step(rows):
    order = re.findall(r"QGMMA|WARPGROUP.DEPBAR", product_code("fp8-row", "token", rows))
    assert order[:5] == ["QGMMA"] * 4 + ["WARPGROUP.DEPBAR"]


@pytest.mark.parametrize("arch", slow_except([90, 120], 90))
@pytest.mark.parametrize("rows", [8, 512])
@pytest.mark.parametrize("form", TILED)
def test_tiled_weights_are_decoded_in_registers(form, rows, arch):
    weight, _ = random_weight(form, 1280, 2048, "cpu")
    with compiling_for(arch) as kernels:
        sb.linear(torch.empty(rows, 2048, dtype=torch.bfloat16), weight, activation="swiglu")
    if rows == 8 or arch == 90:
        product = kernels[0]
        assert product.name == ("tiled_few_rows_kernel" if rows == 8 else "persistent_kernel")
    else:
        assert kernels[0].name == "unpack_kernel"
    if arch == 90:
        assert "STL" not in get_sass(product.asm["cubin"])


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.slow
def test_three_groups_have_room_for_three_stages_of_packed_weights(gated):
    weight, _ = random_weight("packed", 19456, 256, "cpu")
    x, bias = torch.empty(128, 256, dtype=torch.bfloat16), torch.empty(19456)
    with compiling_for(90) as kernels:
        sb.linear(x, weight, bias, activation="swiglu" if gated else None)
    assert kernels[0].metadata.shared > 3 * (192 * 192 + 128 * 256)


@pytest.mark.parametrize("tree", [False, True])
@pytest.mark.parametrize("queries", [2, 4, 8])
def test_attention_with_a_block_for_each_lane_is_not_miscompiled(queries, tree):
    call = Scene(Features(heads=(8, 2), d=128, dv=128, queries=queries, tree=tree), [300], "cpu").arguments()
    with compiling_for(90) as kernels:
        sb.attention(**call)
    assert not any(stray_descriptors(kernel) for kernel in kernels)


@pytest.mark.parametrize("name", slow_except(TALL, "prefill"))
def test_the_specialised_kernel_fits_and_overlaps_its_dots(name):
    features, sms = TALL[name]
    call = Scene(features, [2100], "cpu").arguments()
    with compiling_for(90, sms) as kernels:
        sb.attention(**call, out_dtype=torch.float32, return_lse=True)
    (kernel,) = (kernel for kernel in kernels if kernel.name == "specialized_kernel")
    assert not stray_descriptors(kernel)
    # Where ptxas gives up on the overlap, it waits after every matrix instruction.
    code = get_sass(kernel.asm["cubin"])
    assert 3 * code.count("WARPGROUP.DEPBAR") <= code.count("HGMMA")


def test_the_specialised_kernel_copies_no_key_ahead_of_an_early_wait():
    features, sms = TALL["prefill"]
    with compiling_for(90, sms) as kernels:
        sb.attention(**Scene(features, [2100], "cpu").arguments(), pdl="early")
    ptx = kernels[0].asm["ptx"]
    assert "cp.async.cg" in ptx and "cp.async.cg" not in ahead_of_the_wait(ptx)


def test_a_paged_cache_is_copied_16_bytes_at_a_time():
    ptx = decode_kernels(1, 8, 8192)[0].asm["ptx"]
    assert set(re.findall(r"cp\.async\.c[ag]\S* .*\], (\w+),", ptx)) == {"0x10"}


def decode_kernels(sequences, kv_heads, capacity):
    q, cache = torch.empty(sequences, 8, 128).bfloat16(), torch.empty(1, 32, kv_heads, 128).bfloat16()
    table = torch.zeros(sequences, capacity // 32, dtype=torch.int32)
    with compiling_for(90) as kernels:
        sb.attention(q, cache, cache.clone(), table[:, 0].clone(), page_table=table)
    return kernels


def test_a_batch_is_split_only_if_it_could_hold_a_long_sequence():
    assert [len(decode_kernels(32, 8, capacity)) for capacity in (1024, 8192)] == [1, 2]


@pytest.mark.slow
def test_the_merge_of_the_most_lanes_stays_in_registers():
    _, merge = decode_kernels(1, 1, 8192)
    assert "STL" not in get_sass(merge.asm["cubin"])


@pytest.mark.parametrize("arch", [80, 90])
def test_the_gates(arch):
    heads = torch.zeros(2, 16, 2, 256).bfloat16()
    with compiling_for(arch) as kernels:
        sigmoid_gate(*heads.unbind(2), "safe")
        gelu_gate(*heads.unbind(2), "safe")
        sb.route(torch.zeros(2, 257), 8, shared_gate=True)
    assert [kernel.name for kernel in kernels] == ["gate_kernel", "gate_kernel", "routing_kernel"]


@pytest.mark.parametrize("arch", [80, 90])
def test_gemmas_fused_steps(arch):
    x = torch.zeros(2, 2816).bfloat16()
    with compiling_for(arch) as kernels:
        add_norm(x, x.clone(), sb.Norm(x[0], 1e-6), x[0, :1], "safe")
        scale_routes(torch.zeros(2, 8), torch.zeros(2, 8, dtype=torch.int32), x[0, :128], "safe", True)
    assert [kernel.name for kernel in kernels] == ["add_norm_kernel", "scaling_kernel"]


def test_the_delta_rules_long_recurrence_stays_in_registers():
    case = random_deltas(32, "cpu", QWEN)
    with compiling_for(90) as kernels:
        case()
    code = get_sass(kernels[1].asm["cubin"])
    assert kernels[1].name == "delta_kernel" and not re.search(r"STL|STS|BAR", code)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_heads_of_512_fit_or_ask_for_an_8_bit_cache(arch):
    cache = FP8 if arch in (89, 120) else None

    def call(**features):
        return sb.attention(
            **Scene(Features(heads=(16, 2), d=512, dv=512, **features), [300], "cpu").arguments()
        )

    with compiling_for(arch) as kernels:
        if cache:
            with pytest.raises(ValueError, match="use an 8-bit cache"):
                call()
        call(**{"cache": cache} if cache else {})
    assert kernels and not any("wgmma" in k.asm["ptx"] and stray_descriptors(k) for k in kernels)
