"""A patched model agrees with transformers by tolerance, and with itself and `LLM` by bits."""

import copy
import functools

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, DynamicCache

import samebits as sb
from samebits.checkpoint import load, update
from samebits.integrations.transformers import patch
from tests.support.asserts import assert_as_accurate, assert_near, assert_same_bits
from tests.support.checkpoints import FAMILIES, TINY, our_logits, tiny_model, tiny_multimodal
from tests.support.moe_checkpoints import EXPERTS, MIXTURES, Rerouted
from tests.support.prompts import MODEL

pytestmark = [pytest.mark.large, pytest.mark.filterwarnings("ignore:gpt_oss interleaves")]

OPTIONS = {
    **{family: {} for family in FAMILIES},
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 8},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    **MIXTURES,
}
# Past a block of keys on either back end, about to cross into the next one, and shorter than a window.
LENGTHS, STEPS = (150, 125, 5), 6
PROMPTS = [
    torch.randint(TINY["vocab_size"], (n,), generator=torch.Generator().manual_seed(n)) for n in LENGTHS
]
every_family = pytest.mark.parametrize("family", OPTIONS)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def plain(family, **options):
    return tiny_model(family, eos_token_id=None, pad_token_id=0, **OPTIONS[family] | options)


@functools.cache
def patched(family, device):
    return patch(plain(family).to(device))


def padded(device, side="left", prompts=PROMPTS):
    def pad(rows):
        return torch.nn.utils.rnn.pad_sequence(rows, True, 0, side).to(device)

    return pad(prompts), pad([torch.ones_like(prompt) for prompt in prompts])


def logits_of(model, tokens):
    return model(tokens[None].to(model.device)).logits[0]


@functools.cache
def alone(family, device):
    return [logits_of(patched(family, device), prompt) for prompt in PROMPTS]


def generate(model, tokens, mask, **options):
    options |= {"max_new_tokens": STEPS, "output_logits": True, "return_dict_in_generate": True}
    out = model.generate(tokens, attention_mask=mask, do_sample=False, **options)
    return out.sequences[:, -STEPS:], torch.stack(out.logits, 1)


def assert_equals_the_engine(model, checkpoint, lengths):
    """From prefill with either padding, and from decode. Returns the sequences that were generated."""
    device, prompts = model.device, [prompt[:length] for prompt, length in zip(PROMPTS, lengths, strict=True)]
    new, decoded = generate(model, *padded(device, prompts=prompts))
    sequences = [torch.cat([prompt, tokens.cpu()]) for prompt, tokens in zip(prompts, new, strict=True)]
    wanted = [our_logits(checkpoint, sequence) for sequence in sequences]
    for row, want in enumerate(wanted):
        assert want.dtype == torch.float32 and want.isfinite().all()
        assert_same_bits(decoded[row].cpu(), want[-STEPS - 1 : -1], f"decode, row {row}")
    for side in ("left", "right"):
        tokens, mask = padded(device, side, sequences)
        logits = model(tokens, attention_mask=mask).logits
        for row, want in enumerate(wanted):
            assert_same_bits(logits[row, mask[row].bool()].cpu(), want, f"{side} padding, row {row}")
    return sequences


def assert_scores_equal(model, checkpoint, sequences):
    llm = sb.LLM(checkpoint, max_batch=1, cache_tokens=512, graphs=False, speculate=False)
    for sequence, want in zip(sequences, llm.score([s.tolist() for s in sequences]), strict=True):
        got = sb.logprobs(logits_of(model, sequence)[:-1], sequence[1:].to(model.device))
        assert got.tolist() == want


@every_family
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_logits_equal_the_engines(tmp_path, device, family, dtype):
    plain(family).save_pretrained(tmp_path)
    model = patch(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype).to(device))
    checkpoint = load(tmp_path, device, dtype)
    sequences = assert_equals_the_engine(model, checkpoint, LENGTHS)
    assert_scores_equal(model, checkpoint, sequences[:1])


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
        ("deepseek_v3", {"n_shared_experts": 2, "q_lora_rank": None, "rope_interleave": False}),
        ("llama4_text", {"interleave_moe_layer_step": 2}),
    ],
)
def test_logits_equal_the_engines_with_other_options(tmp_path, family, options):
    model = plain(family, **options)
    model.save_pretrained(tmp_path)
    assert_equals_the_engine(patch(model), load(tmp_path, model.device), (40, 9, 5))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(MODEL, marks=pytest.mark.real_model),
        pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", marks=pytest.mark.slow),
    ],
)
def test_real_weights_give_the_engines_logits(device, name):
    model = patch(AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device))
    model.generation_config.eos_token_id = None
    checkpoint = load(name, device)
    assert_scores_equal(model, checkpoint, assert_equals_the_engine(model, checkpoint, (9, 4, 1))[:1])


@pytest.mark.parametrize(
    "family", ["gemma3_text", "gemma4_text", "ministral3", "qwen3_5_text", "qwen3_5_moe_text"]
)
def test_the_text_of_a_multimodal_model_equals_the_engines_and_updates_it(tmp_path, family):
    model = tiny_multimodal(family, eos_token_id=None, pad_token_id=0, **MIXTURES.get(family, {}))
    model.save_pretrained(tmp_path)
    checkpoint = load(tmp_path, model.device)
    for parameter in patch(model).parameters():
        parameter.copy_(parameter.flip(-1))
    update(checkpoint, model.state_dict())
    assert_equals_the_engine(model, checkpoint, (40, 9, 5))
    with pytest.raises(ValueError, match="pixel_values is given"):
        model(PROMPTS[2][None], pixel_values=torch.ones(1, 3, 28, 28))


def test_longrope_is_refused_where_it_would_switch_its_factors():
    model = patched("phi3", torch.device("cpu"))
    assert logits_of(model, PROMPTS[0].repeat(2)[:256]).isfinite().all()
    with pytest.raises(ValueError, match="longer than 256 tokens"):
        logits_of(model, PROMPTS[0].repeat(2)[:257])


@every_family
def test_as_accurate_as_transformers(device, family):
    model, routes = patched(family, device), []
    hooks = [
        module.register_forward_hook(lambda _, __, out: routes.append(out.ids.long().cpu()))
        for module in model.modules()
        if type(module).__name__.endswith("Router")
    ]
    got = logits_of(model, PROMPTS[0]).cpu()
    for hook in hooks:
        hook.remove()

    def theirs(dtype):
        peer = plain(family).float() if dtype == torch.float32 else plain(family)
        peer.set_experts_implementation("eager")
        with Rerouted(routes, EXPERTS) as rerouted:
            return logits_of(peer, PROMPTS[0]), rerouted.agreed

    exact, agreed = theirs(torch.float32)
    assert_as_accurate(got, theirs(torch.bfloat16)[0], exact.double())
    assert bool(agreed) == (family in MIXTURES)
    assert all(same.float().mean() > 0.9 for same in agreed)


@every_family
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_no_bit_even_if_it_is_nan(device, family, side):
    model, (tokens, mask) = patched(family, device), padded(device, side)
    embeds = model.get_input_embeddings()(tokens).masked_fill(mask[..., None] == 0, torch.nan)
    own = (
        {"per_layer_inputs": model.model.get_per_layer_inputs(tokens, None)}
        if family == "gemma4_text"
        else {}
    )
    logits = model(inputs_embeds=embeds, attention_mask=mask, **own).logits
    for row, want in enumerate(alone(family, device)):
        assert want.isfinite().all()
        assert_same_bits(logits[row, mask[row].bool()], want, f"row {row}")


@every_family
def test_generate_in_a_batch_equals_generate_alone_and_rescoring(device, family):
    model = patched(family, device)
    tokens, logits = generate(model, *padded(device))
    for row, prompt in enumerate(PROMPTS):
        rescored = logits_of(model, torch.cat([prompt, tokens[row, :-1].cpu()]))
        assert_same_bits(logits[row], rescored[-STEPS:], f"row {row}")
    prompt = PROMPTS[1][None].to(device)
    assert_same_bits(generate(model, prompt, torch.ones_like(prompt))[1][0], logits[1])


@pytest.mark.parametrize("family", ["llama", "qwen2", "llama4_text"])
@pytest.mark.parametrize("cropped", [True, False])
def test_a_prompt_in_chunks(device, family, cropped):
    """The last row has no token in the first chunk."""
    model, (tokens, mask) = patched(family, device), padded(device)
    cache = DynamicCache(config=model.config if cropped else None)
    parts = [model(tokens[:, a:b], mask[:, :b], None, cache).logits for a, b in ((0, 99), (99, 150))]
    for row, want in enumerate(alone(family, device)):
        assert_same_bits(torch.cat(parts, 1)[row, -len(want) :], want, f"row {row}")


@pytest.mark.parametrize(
    "options", [{"use_cache": False}, {"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 8}], ids=str
)
def test_other_ways_to_generate(options):
    model, prompt = patched("qwen2", torch.device("cpu")), PROMPTS[2].repeat(1, 4)
    mask = torch.ones_like(prompt)
    assert_same_bits(generate(model, prompt, mask, **options)[1], generate(model, prompt, mask)[1])


def test_a_reward_model_in_float16():
    config = plain("qwen3").config
    model = patch(AutoModelForSequenceClassification.from_config(config, dtype=torch.float16).eval())
    assert_same_bits(model(*padded("cpu")).logits[2], model(PROMPTS[2][None]).logits[0])


def test_the_decoder_alone_takes_positional_arguments():
    decoder, (tokens, mask) = patch(plain("llama").model), padded("cpu")
    want = decoder(input_ids=PROMPTS[2][None]).last_hidden_state[0]
    assert_same_bits(decoder(tokens, mask).last_hidden_state[2, -len(want) :], want)


def test_given_positions_are_used():
    model, tokens = patched("llama", torch.device("cpu")), PROMPTS[2][None]
    arguments = {"attention_mask": torch.ones_like(tokens), "position_ids": 7 * torch.arange(5)[None]}
    exact = plain("llama").float()(tokens, **arguments).logits.double()
    assert_as_accurate(model(tokens, **arguments).logits, plain("llama")(tokens, **arguments).logits, exact)


@pytest.mark.parametrize("family", MIXTURES)
def test_router_logits_and_hidden_states_are_recorded(family):
    flags = {"output_router_logits": True, "output_hidden_states": True}
    got, want = (model.model(PROMPTS[2][None], **flags) for model in (patch(plain(family)), plain(family)))
    # transformers 5.17 records no router logits for Granite or DeepSeek.
    assert got.keys() == want.keys()
    for name in {"router_logits", "hidden_states"} & want.keys():
        assert [x.shape for x in got[name]] == [x.shape for x in want[name]]
        torch.testing.assert_close(got[name][0].float(), want[name][0].float(), rtol=0, atol=0.1)


def test_granite_reports_states_and_loss_at_its_own_scale():
    model, tokens = patch(plain("granitemoe")), PROMPTS[2][None]
    flags = {"labels": tokens, "output_hidden_states": True}
    got, want = model(tokens, **flags), plain("granitemoe").float()(tokens, **flags)
    for ours, theirs in zip(got.hidden_states, want.hidden_states, strict=True):
        assert_near(ours, theirs.double(), 0.02)
    assert_near(got.loss, want.loss.double(), 0.01)
    assert_same_bits(model.model(tokens, return_dict=False)[0], got.hidden_states[-1])
    assert model.config.logits_scaling == MIXTURES["granitemoe"]["logits_scaling"]


def test_the_cache_holds_the_latent_once_and_beams_reorder_it():
    model, tokens = patched("deepseek_v3", torch.device("cpu")), PROMPTS[2][None]
    cache = DynamicCache(config=model.config)
    model(tokens, None, None, cache)
    assert [(layer.keys.shape, layer.values.numel()) for layer in cache.layers] == [
        ((1, 1, 5, 64 + 16), 0)
    ] * 2
    mask = torch.ones_like(tokens)
    cached, uncached = (generate(model, tokens, mask, num_beams=3, use_cache=use)[1] for use in (True, False))
    assert_same_bits(cached, uncached)


def test_a_float32_router_and_norm_are_rounded_as_the_engine_rounds_them(tmp_path):
    model = plain("deepseek_v3")
    for module in (model.model.layers[1].mlp.gate, model.model.layers[1].input_layernorm, model.model.norm):
        module.float().weight.mul_(1.003)
    model.save_pretrained(tmp_path)
    assert_same_bits(
        logits_of(patch(model), PROMPTS[1]), our_logits(load(tmp_path, model.device), PROMPTS[1])
    )


@every_family
def test_as_from_pretrained_loads_it(tmp_path, family):
    """It chooses each parameter's type, and may leave it in the mapped file."""
    plain(family).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float16)
    want = logits_of(model, PROMPTS[2])
    assert_near(logits_of(patch(model), PROMPTS[2]), want, 0.01)


@pytest.mark.parametrize("family", ["qwen2", "granitemoe", "gpt_oss", "llama4_text", "deepseek_v3"])
def test_parameters_and_checkpoints_stay_as_they_were(tmp_path, family):
    model = plain(family)
    parameters, want = dict(model.named_parameters()), copy.deepcopy(model.state_dict())
    patch(model)
    assert all(parameter is parameters.pop(name) for name, parameter in model.named_parameters())
    assert not parameters
    storages = {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in model.parameters()}
    # Llama4's shared experts are copied behind the routed ones, which are stored transposed.
    copied = sum(p.nbytes for name, p in model.named_parameters() if ".shared_expert." in name)
    assert sum(storages.values()) == sum(p.nbytes for p in model.parameters()) + copied

    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config._attn_implementation != "samebits"
    for got in (model.state_dict(), loaded.state_dict()):
        torch.testing.assert_close(dict(got), dict(want), rtol=0, atol=0, check_dtype=False)


@every_family
def test_passes_move_no_weight_and_see_every_update(family):
    model, other = patch(plain(family)), plain(family)
    addresses = [p.data_ptr() for p in model.parameters()]
    before = logits_of(model, PROMPTS[2])
    for parameter in other.parameters():
        parameter.neg_()
    model.load_state_dict(other.state_dict())
    after = logits_of(model, PROMPTS[2])
    assert_same_bits(after, logits_of(patch(other), PROMPTS[2]))
    assert not torch.equal(before, after)
    assert addresses == [p.data_ptr() for p in model.parameters()]


@pytest.mark.parametrize("family", ["qwen2", "granitemoe", "llama4_text", "deepseek_v3"])
def test_a_copy_that_is_cast_and_patched_again_stands_alone(family):
    model = patch(plain(family))
    want, twin = logits_of(model, PROMPTS[2]), copy.deepcopy(model).float().bfloat16()
    for parameter in model.parameters():
        parameter.zero_()
    with torch.inference_mode():
        assert_same_bits(logits_of(twin, PROMPTS[2]), want)
    assert not any(parameter.is_inference() for parameter in twin.parameters())
    assert_same_bits(logits_of(patch(twin), PROMPTS[2]), want)


def test_experts_that_are_borrowed_from_a_patched_model_leave_it_untouched():
    lender, borrower = patch(plain("deepseek_v3")), patch(plain("deepseek_v3"))
    want, mlp = logits_of(lender, PROMPTS[2]), borrower.model.layers[1].mlp
    mlp.experts.load_state_dict(lender.model.layers[1].mlp.experts.state_dict(), assign=True)
    mlp.shared_experts.down_proj.weight.neg_()
    assert not torch.equal(logits_of(borrower, PROMPTS[2]), want)
    assert_same_bits(logits_of(lender, PROMPTS[2]), want)


def test_a_model_with_the_same_config_is_untouched():
    model = plain("mixtral")
    other = type(model)(model.config).eval()
    want = logits_of(other, PROMPTS[2])
    patch(model)
    assert_same_bits(logits_of(other, PROMPTS[2]), want)
