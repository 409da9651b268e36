"""`LLM` on a tiny random checkpoint."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import triton

import samebits as sb
from samebits.bench.shapes import SHAPES
from samebits.checkpoint import load, random_checkpoint
from tests.support.checkpoints import save_tiny, their_logits
from tests.support.engines import VOCABULARY, assert_rescoring_agrees
from tests.support.prompts import mixed_params, random_prompts

pytestmark = [pytest.mark.large, pytest.mark.xdist_group("tiny model")]


def up_to(tokens, **more):
    return sb.SamplingParams(max_tokens=tokens, **more)


def test_greedy_tokens_are_the_likeliest_under_transformers(llm, folder):
    (done,) = llm.generate([[5, 6, 7]], up_to(40))
    logits = their_logits(folder, tokens=torch.tensor(done.prompt_token_ids + done.token_ids))
    want = logits[2:-1].log_softmax(-1)
    assert (done.finish_reason, done.text, len(done.token_ids)) == ("length", "", 40)
    torch.testing.assert_close(torch.tensor(done.logprobs), want.amax(-1), rtol=0, atol=0.1)
    torch.testing.assert_close(want[range(40), done.token_ids], want.amax(-1), rtol=0, atol=0.1)


def test_a_tight_cache_small_chunks_and_few_rows_change_no_bit(llm, folder, device):
    prompts, params = random_prompts(12, VOCABULARY, 130), mixed_params(12, 30)
    tight = sb.LLM(folder, device, max_batch=3, cache_tokens=256, graphs=False, speculate=False)
    tight.engine.scheduler.chunk_tokens = 17
    assert tight.generate(prompts, params) == llm.generate(prompts, params)
    assert tight.score(prompts) == llm.score(prompts)


@pytest.mark.xdist_group("quantised")
@pytest.mark.parametrize(
    ("quantize", "kv_dtype"), [("fp8", None), ("fp8-weights", None), (None, "fp8"), (None, "int8")]
)
def test_a_quantised_model_keeps_the_contract(folder, device, quantize, kv_dtype):
    llm = sb.LLM(folder, device, kv_dtype=kv_dtype, quantize=quantize, max_batch=20, speculate=False)
    prompts, params = random_prompts(20, VOCABULARY, 100), mixed_params(20, 12)
    together = llm.generate(prompts, params)
    assert together[:4] == [
        llm.generate([prompt], p)[0] for prompt, p in zip(prompts[:4], params, strict=False)
    ]
    assert_rescoring_agrees(llm, together)


@pytest.mark.parametrize(("kv_dtype", "tolerance"), [("fp8", 0.1), ("int8", 0.03)])
def test_an_8_bit_cache_is_small_and_close(llm, folder, device, kv_dtype, tolerance):
    small, prompts = (
        sb.LLM(folder, device, kv_dtype=kv_dtype, max_batch=32, speculate=False),
        random_prompts(3, VOCABULARY, 200),
    )
    width = llm.spec.layers[0].mixer.head_dim
    assert small.engine.cache_bytes * 2 * width == llm.engine.cache_bytes * (width + 4)
    got, want = (
        torch.tensor([x for scores in model.score(prompts) for x in scores]) for model in (small, llm)
    )
    assert 0 < (got - want).square().mean().sqrt() < tolerance


def test_bad_options_are_named(folder):
    with pytest.raises(ValueError, match="kv_dtype is 'int4'"):
        sb.LLM(folder, kv_dtype="int4")
    with pytest.raises(ValueError, match="already loaded"):
        sb.LLM(load(folder, torch.device("cpu")), quantize="fp8")


def test_a_stop_token_ends_one_request_only(llm):
    (free,) = llm.generate([[9]], up_to(20, temperature=1.0, seed=1))
    stop = free.token_ids[6]
    params = [up_to(20, temperature=1.0, seed=1, stop_token_ids=stops) for stops in ([stop], [])]
    stopped, other = llm.generate([[9], [9]], params)
    assert (stopped.token_ids, stopped.finish_reason) == (
        free.token_ids[: free.token_ids.index(stop) + 1],
        "stop",
    )
    assert other == free


def test_the_drawn_seed_repeats_the_result(llm):
    first, second = llm.generate([[3, 4]] * 2, up_to(20, temperature=1.0))
    assert first.seed != second.seed and first.token_ids != second.token_ids
    assert llm.generate([3, 4], up_to(20, temperature=1.0, seed=first.seed)) == [first]


def test_prompts_under_one_seed_have_independent_noise(llm):
    """At this temperature the noise alone picks the token. The prompts have one length and one last token."""
    done = llm.generate([[i, 9, 9] for i in range(20)], up_to(2, temperature=1e6, seed=0))
    assert all(len({d.token_ids[place] for d in done}) >= 17 for place in range(2))


def test_scoring_a_model_that_overflows_fails_as_generating_does(folder, device):
    llm = sb.LLM(folder, device, "float16", max_batch=1, graphs=False, speculate=False)
    llm.update_weights({"model.layers.0.mlp.down_proj.weight": torch.full((128, 256), 6e4)})
    for params in (up_to(2), up_to(0, prompt_logprobs=True)):
        (done,) = llm.generate([[1, 2, 3]], params)
        assert (done.finish_reason, done.logprobs, done.prompt_logprobs) == ("error", [], [])
    with pytest.raises(FloatingPointError, match=r"token_id_lists\[0\].*float16 overflows"):
        llm.score([[1, 2, 3]])


def test_a_progress_bar_counts_the_samples(llm, capsys):
    params = up_to(3, n=2, seed=0)
    assert llm.generate([[1], [2]], params, progress=True) == llm.generate([[1], [2]], params)
    assert capsys.readouterr().err.count("4/4") == 1


def test_pages_are_shared_only_within_a_cache_scope(llm):
    scopes = ["a", 0, "a", None, 0]
    done = [llm.submit([77] * 40, up_to(1), cache_scope=scope).result()[0] for scope in scopes]
    assert [d.cached_tokens for d in done] == [0, 0, 32, 0, 32]
    with pytest.raises(TypeError, match="cache_scope"):
        llm.submit([1], cache_scope=[])


def test_the_authors_sampling_settings_are_offered_and_not_applied(tmp_path):
    given = {"temperature": 0.6, "top_k": -1, "top_p": 0.9, "do_sample": True, "repetition_penalty": 1.05}
    (save_tiny(tmp_path) / "generation_config.json").write_text(json.dumps(given))
    llm = sb.LLM(tmp_path, "cpu")
    assert llm.sampling_defaults == {"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.05}
    assert len({tuple(done.token_ids) for done in llm.generate([[1]], up_to(5, n=4))}) == 1


def test_tempered_log_probabilities(llm):
    raw, tempered = llm.generate(
        [[8]] * 2, [up_to(9, temperature=0.5, seed=2, tempered=t) for t in (False, True)]
    )
    assert raw.token_ids == tempered.token_ids and raw.logprobs != tempered.logprobs
    assert llm.score([[8, *raw.token_ids]]) == [raw.logprobs]
    assert llm.score([[8, *raw.token_ids]], temperature=0.5) == [tempered.logprobs]


def test_the_context_ends_a_generation(llm):
    (done,) = llm.generate([[1] * 509], up_to(100))
    assert (len(done.token_ids), done.finish_reason) == (3, "length")
    assert llm.score([done.prompt_token_ids + done.token_ids])[0][-3:] == done.logprobs


def test_no_prompts_or_one_token_to_score_give_empty_results(llm):
    assert llm.generate([]) == []
    assert llm.score([[4], [4, 5]])[0] == []


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        ([[1], []], None, r"prompts\[1\] has 0 tokens"),
        ([[1] * 512], None, "has 512 tokens; it must have from 1 to 511"),
        ([[1, VOCABULARY]], None, f"token id {VOCABULARY}"),
        ([[-1]], None, "token id -1"),
        ([[1.5]], None, "integer token ids"),
        ([b"text"], None, "is bytes"),
        (["text"], None, "no tokenizer"),
        (None, None, "prompts is a NoneType"),
        ([[1], [2]], [sb.SamplingParams()], "one for each of 2 prompts"),
        ([[1]], {"max_tokens": 3}, "SamplingParams"),
    ],
)
def test_bad_input_is_named(llm, prompts, params, message):
    with pytest.raises((TypeError, ValueError), match=message):
        llm.generate(prompts, params)


@pytest.mark.parametrize(
    "wrong",
    [
        {"max_tokens": 0},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": 1.5},
        {"seed": 2**63},
        {"stop_token_ids": 3},
        {"stop": [""]},
        {"n": 0},
        {"top_logprobs": 21},
        {"prompt_logprobs": 1},
        {"ignore_eos": "false"},
    ],
)
def test_bad_settings_are_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        sb.SamplingParams(**wrong)


@pytest.mark.parametrize("name", ["graphs", "prefix_cache"])
def test_a_switch_of_the_engine_must_be_a_bool(folder, name):
    with pytest.raises(ValueError, match=f"{name} is 'no'"):
        sb.LLM(folder, **{name: "no"})


def test_an_interrupted_call_leaves_nothing_behind(llm):
    prompts, params = random_prompts(40, VOCABULARY, 40), mixed_params(40, 6)
    want, free = llm.generate(prompts, params), llm.engine.scheduler.pool.free
    with (
        mock.patch.object(llm.engine.runner, "decode", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        llm.generate(prompts, params)
    assert llm.engine.scheduler.pool.free == free
    assert llm.generate(prompts, params) == want


def test_threads_share_the_engine(llm):
    prompts, params = random_prompts(6, VOCABULARY, 40), mixed_params(6, 10)
    with ThreadPoolExecutor(3) as pool:
        apart = [done for (done,) in pool.map(llm.generate, prompts, params)]
    assert apart == llm.generate(prompts, params)


@pytest.mark.gpu
@pytest.mark.xdist_group("start-up")
@pytest.mark.parametrize(("graphs", "speculate"), [(True, False), (False, False), (False, "auto")])
def test_no_compile_and_no_host_sync_after_start_up(tmp_path, graphs, speculate):
    """A geometry of its own, so that no other test has compiled its kernels."""
    llm = sb.LLM(
        save_tiny(tmp_path, hidden_size=192 + 64 * graphs, max_position_embeddings=4096),
        "cuda",
        speculate=speculate,
        max_batch=40,
        graphs=graphs,
        prefix_cache=False,
    )
    compiles = []
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = lambda **about: compiles.append(about["repr"])
        torch.cuda.set_sync_debug_mode("error")
        try:
            llm.engine.scheduler.chunk_tokens = 2048
            for count in (1, 2, 15, 16, 17, 40):
                for prompts in (
                    [[1] * (count * 16)],
                    [[1] * (2040 + count * 16), [2]],
                    [[1]] * count,
                    random_prompts(count, VOCABULARY, 600),
                ):
                    assert len(llm.generate(prompts, mixed_params(len(prompts), 20))) == len(
                        llm.score(prompts)
                    )
                ranked = up_to(40, n=count, temperature=0.5, top_logprobs=3, prompt_logprobs=True)
                assert len(list(llm.stream([1] * count, ranked))) >= count
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert not compiles


@pytest.mark.gpu
@pytest.mark.xdist_group("memory")
def test_memory_is_the_weights_the_cache_and_little_more():
    """Llama-3.1-8B's widths. Torch's share is held to 1.3 GB, which leaves 0.7 GB for the CUDA context."""
    config = {**SHAPES["llama-3.1-8b"], "num_hidden_layers": 2}
    checkpoint = random_checkpoint(config, torch.device("cuda"))
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    llm = sb.LLM(checkpoint, cache_tokens=1 << 16, prefix_cache=False, speculate=False)
    for length in (*range(500, 9000, 700), 20000):
        llm.generate([[1] * length], up_to(2))
        llm.score([[1] * length])
    llm.generate(random_prompts(300, VOCABULARY, 100), mixed_params(300, 8))
    assert torch.cuda.memory_reserved() - before - llm.engine.cache_bytes < 1.3e9


def test_importing_the_package_leaves_transformers_and_numba_alone():
    code = "import sys, samebits; assert not {'transformers', 'numba', 'llvmlite'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
