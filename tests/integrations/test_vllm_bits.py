"""For the fused families, vLLM's log-probabilities have the bits of `samebits.LLM`'s."""

import time
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec

import pytest
import torch

import samebits as sb
from tests.integrations.vllm_engine import (
    FULL_DECODE_GRAPHS,
    IN_OUR_FORMATS,
    SMALL,
    TOP,
    Engine,
    best_first,
    run,
)
from tests.support.checkpoints import CPU, TINY, save_tiny, shuffle_tensors
from tests.support.four_bit_checkpoints import FOUR_BIT, gptq, packed_int4, save_four_bit
from tests.support.fp8_checkpoints import FORMATS, save_fp8
from tests.support.moe_checkpoints import MIXTURES
from tests.support.prompts import MODEL, random_prompts

pytestmark = [pytest.mark.large, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]
GPU = torch.device("cuda")
# vLLM pads this to 320.
ODD_VOCABULARY = 300
_SCALED = {"factor": 4.0, "original_max_position_embeddings": 128}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_SCALED}
_LAST_LAYER_WINDOWED = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
FAMILIES = {
    "llama": {"rope_parameters": _LLAMA3, "tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {"rope_parameters": {"rope_type": "yarn", **_SCALED}},
    "mistral": {"sliding_window": 40},
    "mixtral": MIXTURES["mixtral"],
    "qwen3_moe": MIXTURES["qwen3_moe"],
}
# These options take other kernels, which cost nothing to compile on the CPU.
FURTHER_OPTIONS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": _LAST_LAYER_WINDOWED,
    "qwen3": _LAST_LAYER_WINDOWED,
    "qwen3_moe": {"mlp_only_layers": [0], "norm_topk_prob": False},
}
# vLLM stacks FP8 modules only if each is a whole number of blocks tall.
WIDE_HEADS = {"head_dim": 64}
# vLLM takes only symmetric GPTQ, and only groups that divide a row.
INT4_FORMATS = {
    "gptq": FOUR_BIT["gptq"]._replace(config=gptq(sym=True)),
    "awq": FOUR_BIT["awq"],
    "compressed zeros": FOUR_BIT["compressed zeros"]._replace(
        config=packed_int4(symmetric=False), write=partial(FOUR_BIT["compressed zeros"].write, size=128)
    ),
}
PROJECTIONS = 4 * TINY["num_hidden_layers"]
UNQUANTISED = ["embed_tokens", "lm_head"]
# With packing forced, the matrices in our formats, and the modules whose matrices stay plain.
PACKED = {
    "llama": ({"PackedWeight": PROJECTIONS}, ["embed_tokens"]),
    "qwen3_moe": ({"PackedWeight": PROJECTIONS + 1}, ["embed_tokens", "gate"]),
}
# These prompts are also run alone, so that steps of many sizes are padded.
ALONE = [[0], [1], [2], [3]]
# By default, vLLM has piecewise graphs for up to twice as many tokens as it runs sequences.
GRAPH_MODES = {
    "default": {"max_num_batched_tokens": 2 * SMALL["max_num_seqs"]},
    "full decode graphs": {"compilation_config": FULL_DECODE_GRAPHS},
}


def reference(model, device):
    """It runs one text at a time, which takes the fewest kernels."""
    return sb.LLM(
        model, device, max_batch=1, cache_tokens=SMALL["max_model_len"], graphs=False, speculate=False
    )


def difference(name, got, want):
    """Nothing if two lists of each text's values are equal, and otherwise how and where they differ."""
    pairs = {
        (text, place): pair
        for text, rows in enumerate(zip(got, want, strict=True))
        for place, pair in enumerate(zip(*rows, strict=True))
    }
    wrong = [at for at, (a, b) in pairs.items() if a != b]
    if not wrong:
        return ""
    firsts = dict(reversed(wrong))
    examples = "".join(f"  {at}: got {pairs[at][0]}, want {pairs[at][1]}\n" for at in wrong[:3] + wrong[-2:])
    return f"{name}: {len(wrong)} of {len(pairs)} differ. By text, the first is at {firsts}\n{examples}"


def assert_same_logprobs(result, llm):
    params = sb.SamplingParams(max_tokens=0, prompt_logprobs=True, top_logprobs=TOP)
    done = llm.generate(result["texts"], params)
    scores = [each.prompt_logprobs for each in done]
    top = [[best_first(at) for at in each.prompt_top_logprobs] for each in done]
    sampled = [[logprob for _, logprob in answer] for answer in result["together"]]

    def answered(rows):
        return [row[-len(answer) :] for row, answer in zip(rows, sampled, strict=True)]

    report = (
        difference("Prompt tokens", result["scores"], scores)
        + difference("Top tokens in prompts", result["prompt_top"], top)
        + difference("Sampled tokens", sampled, answered(scores))
        + difference("Top tokens in answers", result["top"], answered(top))
        + difference(
            "Prompts run alone", [only for (only,) in result["apart"]], result["together"][: len(ALONE)]
        )
    )
    if report:
        lengths = [len(text) for text in result["texts"]]
        pytest.fail(f"{report}Lengths of the texts: {lengths}\nvLLM ran as {result['setup']}", pytrace=False)


def check_on_cpu(folder, family, **options):
    settings = FAMILIES[family] | FURTHER_OPTIONS.get(family, {})
    model = save_tiny(folder, family, vocab_size=ODD_VOCABULARY, **settings)
    result = run(model, CPU, random_prompts(4, ODD_VOCABULARY, 90), 6, ALONE, **options)
    assert_same_logprobs(result, reference(model, CPU))
    return result


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_on_the_cpu(tmp_path, family):
    """The CPU's sums do not depend on a weight's rows, as a GPU's do, so the head's are checked apart."""
    assert check_on_cpu(tmp_path, family)["head_rows"] == ODD_VOCABULARY


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_compiled_in_pieces_on_the_cpu(tmp_path, family):
    result = check_on_cpu(tmp_path, family, compilation_config={"mode": 3, "compile_sizes": []})
    assert result["setup"]["compile"] == "VLLM_COMPILE"
    assert result["calls"]["linear"] == 1, "only the head is outside the compiled code"


@pytest.mark.slow
def test_a_pipeline_of_two_stages_on_the_cpu(tmp_path):
    check_on_cpu(tmp_path, "qwen3", pipeline_parallel_size=2)


def save_pair(folder, family, form=None):
    """Two checkpoints that differ in every tensor, quantised if `form` names a format."""
    pair = []
    for name in ("first", "second"):
        model = save_tiny(folder / name, family, **FAMILIES[family], **(WIDE_HEADS if form else {}))
        if name == "second":
            shuffle_tensors(model)
        if form in FORMATS:
            model = save_fp8(model, folder / f"{name}-quantised", FORMATS[form])
        elif form:
            model = save_four_bit(model, folder / f"{name}-quantised", INT4_FORMATS[form])
        pair.append(str(model))
    return pair


def assert_encoded(result, formats, plain):
    for rank in result["ranks"]:
        assert (rank["formats"], rank["plain"]) == (formats, plain)
        assert "call the worker's reload_weights" in rank["refusal"]


def check_reloaded(folder, family, form=None, **options):
    """The engine starts on one checkpoint and reloads another, whose bits it must then have."""
    first, second = save_pair(folder, family, form)
    prompts = random_prompts(4, ODD_VOCABULARY, 40)
    result = run(first, CPU, prompts, 4, ALONE, reload=second, **IN_OUR_FORMATS, **options)
    assert_same_logprobs(result, reference(second, CPU))
    return result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"compilation_config": {"mode": 3, "compile_sizes": []}}), ("qwen3_moe", {})],
    ids=["tied and compiled", "experts"],
)
def test_packed_weights_are_reloaded_on_the_cpu(tmp_path, family, options):
    assert_encoded(check_reloaded(tmp_path, family, packed=True, **options), *PACKED[family])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "form", "kind", "options"),
    [
        ("qwen3", "fine-grained", "Fp8Weight", {}),
        ("qwen2", "compressed static", "Fp8Weight", {"compilation_config": {"mode": 3, "compile_sizes": []}}),
        ("qwen3", "compressed dynamic", "Fp8Weight", {"load_format": "dummy"}),
        ("qwen2", "gptq", "Int4Weight", {}),
        ("qwen3", "awq", "Int4Weight", {}),
        ("mistral", "compressed zeros", "Int4Weight", {}),
    ],
)
def test_quantised_weights_are_reloaded_on_the_cpu(tmp_path, family, form, kind, options):
    result = check_reloaded(tmp_path, family, form, **options)
    assert_encoded(result, {kind: PROJECTIONS}, UNQUANTISED)


@pytest.mark.slow
def test_packing_changes_no_bit_across_two_ranks_on_the_cpu(tmp_path):
    first, second = save_pair(tmp_path, "qwen3_moe")
    job = CPU, random_prompts(3, ODD_VOCABULARY, 20), 4
    packed = run(first, *job, packed=True, reload=second, tensor_parallel_size=2, **IN_OUR_FORMATS)
    plain = run(second, *job, packed=True, tensor_parallel_size=2)
    assert [rank["formats"] for rank in plain["ranks"]] == [{}, {}]
    assert_encoded(packed, *PACKED["qwen3_moe"])
    assert (packed["together"], packed["scores"]) == (plain["together"], plain["scores"])


@pytest.mark.gpu
@pytest.mark.real_model
@pytest.mark.xdist_group("vllm")
class TestOnAGpu:
    """The real model stands for the Llama family. All the engines start together."""

    CASES = (
        *((name, "default") for name in FAMILIES),
        ("llama", "full decode graphs"),
        ("qwen3_moe", "full decode graphs"),
    )
    # Each of these starts on one checkpoint and reloads another. The first is packed.
    RELOADED = (("qwen3_moe", None), ("qwen3", "awq"))
    SECONDS = 420

    @pytest.fixture(scope="class")
    def models(self, tmp_path_factory):
        tiny = {name: options for name, options in FAMILIES.items() if name != "llama"}
        return {"llama": MODEL} | {n: save_tiny(tmp_path_factory.mktemp(n), n, **o) for n, o in tiny.items()}

    @pytest.fixture(scope="class")
    def pairs(self, tmp_path_factory):
        return {case: save_pair(tmp_path_factory.mktemp("pair"), *case) for case in self.RELOADED}

    @pytest.fixture(scope="class")
    def engines(self, models, pairs):
        """There are more prompts than vLLM runs at once, and the longest are cut into chunks."""
        prompts = random_prompts(20, ODD_VOCABULARY, 150)
        options = GRAPH_MODES["full decode graphs"] | IN_OUR_FORMATS
        with ExitStack() as stack:
            yield {
                (name, mode): stack.enter_context(
                    Engine(models[name], GPU, prompts, 12, ALONE, **GRAPH_MODES[mode])
                )
                for name, mode in self.CASES
            } | {
                (name, form): stack.enter_context(
                    Engine(first, GPU, prompts, 12, ALONE, packed=not form, reload=second, **options)
                )
                for (name, form), (first, second) in pairs.items()
            }

    @pytest.fixture(scope="class")
    def deadline(self, engines):
        return time.monotonic() + self.SECONDS

    @pytest.fixture(scope="class")
    def references(self, models, deadline):
        """Their kernels compile while the engines start."""
        return {name: reference(model, GPU) for name, model in models.items()}

    @pytest.mark.parametrize(("name", "mode"), CASES)
    def test_the_bits_are_the_same(self, engines, references, deadline, name, mode):
        result = engines[name, mode].result(max(deadline - time.monotonic(), 1))
        print(result["setup"])
        assert_same_logprobs(result, references[name])
        steps = result["setup"]["steps"]
        assert steps.get("FULL") and steps.get("PIECEWISE" if mode == "default" else "NONE"), steps

    @pytest.mark.parametrize(("name", "form"), RELOADED)
    def test_captured_graphs_read_reloaded_weights_in_our_formats(self, engines, pairs, deadline, name, form):
        llm = reference(pairs[name, form][1], GPU)
        result = engines[name, form].result(max(deadline - time.monotonic(), 1))
        assert_encoded(result, *(({"Int4Weight": PROJECTIONS}, UNQUANTISED) if form else PACKED[name]))
        assert_same_logprobs(result, llm)
        assert result["setup"]["steps"].get("FULL")
