"""The parts of the vLLM plugin that need no vLLM."""

import tomllib
from importlib import metadata
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace as Fields

import pytest
import torch

import samebits as sb
from samebits.integrations.vllm.logprobs import token_logprobs
from samebits.integrations.vllm.packed_parameter import PackedParameter, with_spare_table
from samebits.integrations.vllm.paged import Step, attend
from samebits.integrations.vllm.refusals import OUR_FORMATS, check_settings, wants_our_formats
from tests.support.asserts import assert_near, assert_same_bits
from tests.support.caches import ints, plain_attention, random_sequence

PAGE, KV_HEADS, D = 16, 2, 64


def test_the_entry_point_leaves_other_releases_alone(monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (target,) = project["entry-points"]["vllm.general_plugins"].values()
    register, added = metadata.EntryPoint("samebits", target, "").load(), []
    monkeypatch.setattr(
        "samebits.integrations.vllm.backend_member", lambda: added.append(metadata.version(""))
    )
    for version in ("0.26.0", "0.36.1+cu130", "0.360.0", "1.36"):
        monkeypatch.setattr(metadata, "version", lambda name, version=version: version)
        register()
    assert added == ["0.36.1+cu130"]


def settings(method=None, offload=0, group=0, rope="default", length=4096, version="0.36.0", invariant=True):
    text = Fields(rope_parameters={"rope_type": rope}, max_position_embeddings=2048)
    config = Fields(
        speculative_config=method and Fields(method=method),
        offload_config=Fields(uva=Fields(cpu_offload_gb=offload), prefetch=Fields(offload_group_size=group)),
        model_config=Fields(hf_text_config=text, max_model_len=length),
    )
    return config, version, invariant


@pytest.mark.parametrize(
    ("served", "refused", "message"),
    [
        ({}, {"invariant": False}, "VLLM_BATCH_INVARIANT=1"),
        ({"version": "0.36.2"}, {"version": "0.37.0"}, "0.37.0"),
        ({"method": "ngram"}, {"method": "eagle3"}, "eagle3"),
        ({}, {"offload": 4}, "cpu_offload_gb"),
        ({}, {"group": 2}, "offload_group_size"),
        ({"rope": "dynamic", "length": 2048}, {"rope": "dynamic", "length": 2049}, "at most 2048"),
    ],
)
def test_refusals_name_the_setting(served, refused, message):
    check_settings(*settings(**served))
    with pytest.raises((ValueError, RuntimeError), match=message):
        check_settings(*settings(**refused))


@pytest.mark.parametrize(
    ("part", "field", "value", "name"),
    [
        (None, "lora_config", Fields(), "enable_lora"),
        (None, "weight_transfer_config", Fields(), "weight_transfer_config"),
        ("model_config", "enable_sleep_mode", True, "enable_sleep_mode"),
        ("parallel_config", "worker_extension_cls", "trainer.Extension", "worker_extension_cls"),
        ("parallel_config", "distributed_executor_backend", "external_launcher", "external_launcher"),
        ("load_config", "load_format", "ipc_cache", "ipc_cache"),
    ],
)
def test_our_formats_are_refused_where_other_code_writes_the_weights(part, field, value, name):
    config = Fields(
        lora_config=None,
        weight_transfer_config=None,
        model_share_config=None,
        additional_config={OUR_FORMATS: True},
        model_config=Fields(enable_sleep_mode=False, enable_cumem_allocator=False),
        load_config=Fields(load_format="auto"),
        parallel_config=Fields(
            worker_extension_cls="",
            distributed_executor_backend="mp",
            enable_expert_parallel=False,
            data_parallel_size=1,
        ),
    )
    assert wants_our_formats(config, "auto")
    with pytest.raises(ValueError, match="VLLM_RELOAD_MODE=direct"):
        wants_our_formats(config, "direct")
    setattr(getattr(config, part) if part else config, field, value)
    with pytest.raises(ValueError, match=name):
        wants_our_formats(config, "auto")


def test_weights_keep_vllms_layout_unless_our_formats_are_asked_for():
    assert not wants_our_formats(Fields(additional_config={}), "auto")
    with pytest.raises(ValueError, match="samebits_formats is 'false'"):
        wants_our_formats(Fields(additional_config={OUR_FORMATS: "false"}), "auto")


class TestPackedParameter:
    @pytest.fixture
    def values(self, device):
        """None of these needs the table."""
        return (1 + torch.rand(128, 1024, device=device)).bfloat16()

    @pytest.fixture
    def module(self, values):
        module = torch.nn.Module()
        module.register_parameter("weight", PackedParameter(with_spare_table(sb.pack(values))))
        return module

    def test_new_values_land_in_the_memory_that_graphs_read(self, module, values):
        """They need a longer table than `pack` gave the old ones."""
        before, new = module.weight.packed.parts(), values.roll(1)
        new[:40, 0] = 0
        assert len(sb.pack(new).parts().table) > len(sb.pack(values).parts().table)
        module.weight.data.copy_(new)
        assert module.weight.packed.parts() is before
        assert_same_bits(module.weight.packed.unpack(), new)

    def test_values_that_do_not_fit_change_nothing(self, module, values):
        with pytest.raises(RuntimeError, match="too many zeros or outliers"):
            module.weight.copy_((values - 1.5).relu())
        with pytest.raises(ValueError, match=r"has shape \[8, 1024\]"):
            module.weight.copy_(values[:8])
        assert_same_bits(module.weight.packed.unpack(), values)

    @pytest.mark.parametrize(
        "use",
        [
            lambda module: module.weight.data.mul_(2),
            lambda module: module.weight.data.narrow(0, 0, 8),
            lambda module: setattr(module.weight, "data", torch.ones(1)),
            lambda module: module.state_dict(),
        ],
    )
    def test_any_other_use_says_how_to_turn_packing_off(self, module, use):
        with pytest.raises(RuntimeError, match=OUR_FORMATS):
            use(module)


def new_cache(device, dtype=torch.bfloat16, by_token=True):
    """Six pages of NaN in vLLM's shape, stored with a token's heads together or with a head's tokens."""
    cache = torch.full((6, KV_HEADS, PAGE, 2 * D), torch.nan, device=device).to(dtype)
    cache = cache.view(torch.uint8) if dtype.itemsize == 1 else cache
    return cache.transpose(1, 2).contiguous().transpose(1, 2) if by_token else cache


def take_step(cache, work, spare_sequences=0, spare_rows=0, rope=None):
    """`work` is a (sequence, pages, first position, end) for each request. Spare rows come back too."""
    device, counts = cache.device, [end - first for *_, first, end in work]
    q, k, v = (torch.cat([getattr(s, x)[a:b] for s, _, a, b in work]) for x in "qkv")
    q, k, v = (torch.cat([x, x.new_full((spare_rows, *x.shape[1:]), torch.nan)]) for x in (q, k, v))
    step = Step(
        sum(counts) + spare_sequences,
        ints([end for *_, end in work] + [0] * spare_sequences, device),
        ints([pages for _, pages, *_ in work] + [[0, 0, 0]] * spare_sequences, device),
        ints([0, *accumulate(counts + [0] * spare_sequences)], device),
        max(counts),
        3 * PAGE,
    )
    out, scales = torch.ones_like(q), torch.tensor([0.02, 0.05], device=device).unbind()
    attend(step, q, (k, v), cache, scales, rope, out)
    return out


@pytest.mark.parametrize("by_token", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.01), (torch.float8_e4m3fn, 0.1)])
def test_a_padded_decode_equals_a_padded_prefill(device, dtype, tolerance, by_token):
    a, b = (random_sequence(n, device) for n in (40, 7))
    cache, work = new_cache(device, dtype, by_token), [(a, [4, 1, 5], 0, 40), (b, [2, 0, 0], 0, 7)]
    prefill = take_step(cache, work, spare_rows=3)
    assert_near(prefill[:40], plain_attention(a, 40, torch.float64)[0], tolerance)
    assert (prefill[47:] == 1).all()
    untouched = cache[[0, 3]].clone()
    decode = take_step(cache, [(s, pages, end - 1, end) for s, pages, _, end in work], 2, 2)
    assert_same_bits(decode[:2], prefill[[39, 46]])
    assert (decode[2:] == 0).all()
    assert_same_bits(cache[[0, 3]], untouched)


def test_keys_are_stored_ahead_of_values(device):
    a, cache = random_sequence(20, device), new_cache(device)
    take_step(cache, [(a, [4, 1, 0], 0, 20)])
    assert_same_bits(cache[1, :, 3], torch.cat([a.k[19], a.v[19]], -1))


def test_a_request_reads_a_prefix_that_another_stores_in_the_same_step(device):
    a = random_sequence(17, device)
    rope = sb.Rope(sb.Rope.make_table(1e4 ** -(torch.arange(32, device=device) / 32), 48))
    want = take_step(new_cache(device), [(a, [1, 2, 0], 0, 17)], rope=rope)
    cache = new_cache(device)
    take_step(cache, [(a, [1, 0, 0], 0, 15)], rope=rope)
    got = take_step(cache, [(a, [1, 2, 0], 16, 17), (a, [1, 0, 0], 15, 16)], rope=rope)
    assert_same_bits(got, want[[16, 15]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_column_of_token_logprobs_has_the_bits_of_the_op(device, dtype):
    """One row has masked tokens, one a tie for the top, and one a token that is certain."""
    logits = (4 * torch.randn(5, 320, device=device)).to(dtype)[:, :300]
    logits[0, ::2], logits[1, [7, 90]], logits[2, 11] = -torch.inf, 20, 200
    every_token = torch.arange(300, device=device).expand(5, -1)
    want = sb.logprobs(logits.repeat_interleave(300, 0), every_token.flatten()).view(5, 300)
    assert_same_bits(token_logprobs(logits, every_token), want)
    unused = torch.tensor([[-1, 3, 300]], device=device).expand(5, -1)
    assert_same_bits(token_logprobs(logits, unused)[:, 1], want[:, 3])
