"""vLLM's engine with the plugin. The runs on the CPU are slow, and stand in for none of those on a GPU."""

import json
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from samebits.integrations.vllm import BACKEND
from tests.integrations.vllm_engine import FULL_DECODE_GRAPHS, IN_OUR_FORMATS, run
from tests.support.checkpoints import CPU, TINY, edited_tensors, save_tiny
from tests.support.four_bit_checkpoints import FOUR_BIT, save_four_bit
from tests.support.moe_checkpoints import MIXTURES
from tests.support.prompts import MODEL, random_prompts

pytestmark = [pytest.mark.large, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]
LAYERS = TINY["num_hidden_layers"]
ATTENTION = {"append_kv": LAYERS, "attention": LAYERS}
DENSE = {"linear": 4 * LAYERS + 1, "fused norms": 2 * LAYERS, "rms_norm": 1, **ATTENTION}
ROUTED = {
    "linear": 3 * LAYERS + 1,
    "fused norms": LAYERS,
    "rms_norm": LAYERS + 1,
    "route": LAYERS,
    "experts": LAYERS,
    **ATTENTION,
}


@pytest.fixture(
    scope="module",
    params=[pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def device(request):
    return torch.device(request.param)


def batches_of(count):
    """Each prompt alone, then batches of several sizes in another order."""
    return [[i] for i in range(count)] + [list(range(size))[::-1] for size in range(2, count, 3)]


def assert_any_batch_agrees(result):
    together = result["together"]
    for batch, answers in zip(batches_of(len(together)), result["apart"], strict=True):
        assert answers == [together[i] for i in batch], batch


def assert_rescoring_agrees(result):
    for answer, scores in zip(result["together"], result["scores"], strict=True):
        assert scores[-len(answer) :] == [logprob for _, logprob in answer]


@torch.no_grad()
def their_scores(folder, dtype, text):
    logits = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, use_kernels=False)(text[None]).logits
    return logits[0, :-1].float().log_softmax(-1).gather(1, text[1:, None])[:, 0]


def serve(model, device, prompts, tokens, **options):
    """With only decode steps in graphs, a prefill's calls can be counted."""
    graphs = {"compilation_config": FULL_DECODE_GRAPHS} if device.type == "cuda" else {}
    return run(model, device, prompts, tokens, batches_of(len(prompts)), **graphs | options)


def check_tiny(folder, device, calls, slack=2, like=None, **options):
    """Compare with transformers' results for this model, or for the one that it should be `like`.

    A near tie in a router may upset a few tokens, so the errors compared are not the largest.
    """
    prompts = random_prompts(20 if device.type == "cuda" else 6, TINY["vocab_size"], 90)
    result = serve(folder, device, prompts, 8, **options)
    assert result["calls"] == calls
    assert_any_batch_agrees(result)
    text = torch.tensor(max(result["texts"], key=len))
    exact, peer = (their_scores(like or folder, dtype, text) for dtype in (torch.float32, torch.bfloat16))
    ours = torch.tensor(max(result["scores"], key=len))
    assert (ours - exact).abs().quantile(0.8) < slack * (peer - exact).abs().quantile(0.8)
    return result


@pytest.mark.real_model
@pytest.mark.xdist_group("vllm")
class TestRealModel:
    @pytest.fixture(scope="class")
    def result(self, device):
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        chat = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=False)
        count, longest, tokens = (20, 150, 24) if device.type == "cuda" else (3, 6, 8)
        prompts = [chat, *random_prompts(count - 1, len(tokenizer), longest)]
        result = serve(MODEL, device, prompts, tokens)
        return result | {"answer": tokenizer.decode([token for token, _ in result["together"][0]])}

    def test_it_answers_sensibly(self, result):
        assert "Paris" in result["answer"]

    def test_any_batch_gives_the_same_tokens_and_bits(self, result):
        assert_any_batch_agrees(result)

    def test_rescoring_gives_the_same_bits(self, result):
        assert_rescoring_agrees(result)

    def test_every_layer_runs_on_our_ops(self, result):
        assert result["calls"] == {
            "linear": 121,
            "fused norms": 60,
            "rms_norm": 1,
            "append_kv": 30,
            "attention": 30,
        }


def test_a_mixture_of_experts(tmp_path, device):
    """This one names the backend, which only the entry point can have made known by then."""
    folder = save_tiny(tmp_path, "qwen3_moe", **MIXTURES["qwen3_moe"])
    check_tiny(folder, device, ROUTED, attention_backend=BACKEND)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "calls"),
    [
        ("qwen2", {}, DENSE),
        ("qwen3", {}, DENSE),
        ("mistral", {"sliding_window": 40}, DENSE),
        ("mixtral", MIXTURES["mixtral"], ROUTED),
        # Not fused, since `LLM` lacks this RoPE.
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
            {"linear": DENSE["linear"], "rms_norm": 2 * LAYERS + 1, **ATTENTION},
        ),
        # Not fused, and with norms that are left to vLLM.
        (
            "gemma2",
            {"head_dim": 32, "sliding_window": 40, "attn_logit_softcapping": 1.0},
            {"linear": DENSE["linear"], **ATTENTION},
        ),
    ],
)
def test_each_family_matches_transformers_and_keeps_its_bits(tmp_path, family, settings, calls):
    assert_rescoring_agrees(check_tiny(save_tiny(tmp_path, family, **settings), CPU, calls))


@pytest.mark.slow
def test_an_fp8_cache(tmp_path, device):
    assert_rescoring_agrees(check_tiny(save_tiny(tmp_path), device, DENSE, 10, kv_cache_dtype="fp8"))


@pytest.mark.slow
def test_a_compiled_model_that_is_not_fused(tmp_path):
    """Only the head is outside the compiled code."""
    folder = save_tiny(tmp_path, rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    check_tiny(folder, CPU, {"linear": 1, **ATTENTION}, compilation_config={"mode": 3, "compile_sizes": []})


@pytest.mark.slow
def test_a_lora_adapter_reaches_every_projection(tmp_path):
    folder, merged, adapter = (tmp_path / name for name in ("model", "merged", "adapter"))
    save_tiny(folder, "qwen3")
    factors = {}
    with edited_tensors(save_tiny(merged, "qwen3")) as tensors:
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            rows, columns = tensors[name].shape
            a, b = (torch.randn(shape).bfloat16() / 8 for shape in ((8, columns), (rows, 8)))
            tensors[name] += b @ a
            module = f"base_model.model.{name.removesuffix('.weight')}"
            factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    adapter.mkdir()
    save_file(factors, adapter / "adapter_model.safetensors")
    targets = sorted({name.split(".")[-3] for name in factors})
    (adapter / "adapter_config.json").write_text(
        json.dumps({"r": 8, "lora_alpha": 8, "target_modules": targets})
    )
    calls = {"linear": DENSE["linear"], "rms_norm": 2 * LAYERS + 1, **ATTENTION}
    check_tiny(folder, CPU, calls, like=merged, enable_lora=True, adapter=str(adapter))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_tensor_parallelism_across_two_processes(tmp_path, family):
    """The ops run in the workers, so none is counted here."""
    check_tiny(save_tiny(tmp_path, family, **MIXTURES.get(family, {})), CPU, {}, tensor_parallel_size=2)


@pytest.mark.slow
def test_int4_weights_across_two_processes(tmp_path):
    plain = save_tiny(tmp_path / "plain", "qwen3")
    folder = save_four_bit(plain, tmp_path / "int4", FOUR_BIT["awq"])
    result = check_tiny(folder, CPU, {}, like=plain, tensor_parallel_size=2, **IN_OUR_FORMATS)
    assert [rank["formats"] for rank in result["ranks"]] == [{"Int4Weight": 4 * LAYERS}] * 2
