"""In training a patched model has the engine's log-probabilities, and gradients as good as transformers'."""

import copy
import os

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, DynamicCache

import samebits as sb
from samebits.checkpoint import from_model
from samebits.integrations.transformers import patch, token_logprobs
from samebits.ops.gradients import head
from tests.support.asserts import assert_near, assert_same_bits, errors
from tests.support.checkpoints import CPU, TINY, our_logits, tiny_multimodal
from tests.support.moe_checkpoints import EXPERTS, Rerouted
from tests.support.prompts import MODEL
from tests.support.training import EVERY_FAMILY, trainable, with_lora

pytestmark = [pytest.mark.large, pytest.mark.filterwarnings("ignore:gpt_oss interleaves")]

GRANITE = os.environ.get("SAMEBITS_TEST_MIXTURE", "ibm-granite/granite-3.1-1b-a400m-instruct")
# Past a page, shorter than a window, and with nothing to score.
ROWS = [
    torch.randint(TINY["vocab_size"], (n,), generator=torch.Generator().manual_seed(n))
    for n in (70, 5, 1, 33)
]
# A GPU compiles each family's kernels, so it runs one for each path through the backward pass.
ON_GPU = ("mistral", "qwen3", "gpt_oss", "deepseek_v3", "qwen3_5_moe_text")
FAMILIES_AND_DEVICES = pytest.mark.parametrize(
    ("family", "place"),
    [*((x, "cpu") for x in EVERY_FAMILY), *(pytest.param(x, "cuda", marks=pytest.mark.gpu) for x in ON_GPU)],
)


def padded(side="right", device=CPU):
    def pad(rows):
        return torch.nn.utils.rnn.pad_sequence(rows, True, 0, side).to(device)

    return pad(ROWS), pad([torch.ones_like(row) for row in ROWS])


def packed():
    return torch.cat(ROWS)[None], torch.cat([torch.arange(len(row)) for row in ROWS])[None]


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: x.grad.cpu() for name, x in model.named_parameters() if x.grad is not None}


def by_logits(logits, tokens):
    return logits[:-1].double().log_softmax(1).gather(1, tokens[1:, None])[:, 0]


def assert_equals_the_engine(model, device=CPU):
    """The model is called as a trainer calls it. Returns its log-probabilities."""
    checkpoint, (tokens, mask) = from_model(model, device), padded("left", device)
    got = token_logprobs(model, tokens, mask, temperature=0.7)
    assert got.requires_grad and got.shape == (len(ROWS), tokens.shape[1] - 1)
    for row, scores in zip(ROWS, got.detach(), strict=True):
        logits = our_logits(checkpoint, row)[:-1].to(device)
        want = sb.logprobs(logits, row[1:].to(device), temperature=0.7)
        assert_same_bits(scores, torch.cat([want.new_zeros(len(scores) - len(want)), want]))
    with torch.no_grad():
        assert_same_bits(token_logprobs(model, tokens, mask, temperature=0.7), got.detach())
    return got


def assert_gradients_near(got, want, tolerance=0.02):
    assert got.keys() == want.keys() and got
    for name in want:
        assert (got[name] - want[name]).float().norm() <= tolerance * want[name].float().norm(), name


def assert_as_accurate_as_transformers(make, device=CPU):
    """`make(dtype)` returns the model. All three versions take our routes, so no near tie can upset them."""
    model, tokens, routes = patch(make(torch.bfloat16).to(device)), ROWS[0], []
    weights = torch.randn(len(tokens) - 1)
    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(lambda _, __, out: routes.append(out.ids.long().cpu()))
    got = gradients(model, token_logprobs(model, tokens[None].to(device))[0].cpu() @ weights)

    def theirs(dtype):
        peer = make(torch.bfloat16)
        peer.set_experts_implementation("eager")
        peer = peer.double() if dtype == torch.float64 else peer
        with Rerouted(routes, EXPERTS):
            return gradients(peer, by_logits(peer(tokens[None]).logits[0], tokens) @ weights.double())

    peer, exact = theirs(torch.bfloat16), theirs(torch.float64)
    assert got.keys() == exact.keys()
    ours_rms, peer_rms = (
        torch.tensor([errors(found[name], exact[name])[0] for name in exact]) for found in (got, peer)
    )
    # A small tensor's error is noisy, so the contract's bound is on the mean over the tensors.
    ratios = ours_rms / peer_rms
    assert ratios.mean() <= 1.25 and ratios.max() <= 2, dict(zip(exact, ratios.tolist(), strict=True))


@FAMILIES_AND_DEVICES
def test_log_probabilities_equal_the_engines(family, place):
    assert_equals_the_engine(patch(trainable(family).to(place)), torch.device(place))


@FAMILIES_AND_DEVICES
def test_gradients_are_as_accurate_as_transformers(family, place):
    assert_as_accurate_as_transformers(lambda dtype: trainable(family, dtype), torch.device(place))


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_master_weights_give_what_their_rounded_copy_gives(family):
    masters = patch(trainable(family, torch.float32))
    rounded = copy.deepcopy(masters)
    for name, parameter in rounded.named_parameters():
        # The engine keeps sinks in float32.
        parameter.data = parameter.data if name.endswith("sinks") else parameter.data.bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        got = gradients(masters, assert_equals_the_engine(masters).sum())
        assert_same_bits(masters.eval()(ROWS[1][None]).logits, rounded(ROWS[1][None]).logits)
    assert {x.dtype for x in got.values()} == {torch.float32}
    assert_gradients_near(got, gradients(rounded, assert_equals_the_engine(rounded).sum()))


LORA = {
    "qwen2": {"modules_to_save": ["model.norm", "lm_head", "input_layernorm"]},
    "phi3": {"use_rslora": True, "target_modules": ["qkv_proj", "down_proj"]},
    "llama": {"target_modules": ["q_proj", "v_proj"]},
    "granitemoe": {},
    "deepseek_v3": {},
    "llama4_text": {},
    "gpt_oss": {"target_parameters": ["experts.gate_up_proj", "experts.down_proj", "router.weight"]},
}


@pytest.mark.parametrize("family", LORA)
@pytest.mark.parametrize("patch_first", [True, False])
def test_lora_equals_the_engine_and_can_be_switched_off(family, patch_first):
    def adapt(model):
        return with_lora(model, **LORA[family])

    model = adapt(patch(trainable(family))) if patch_first else patch(adapt(trainable(family)))
    got = assert_equals_the_engine(model)
    assert gradients(model, got.sum()).keys() == {n for n, x in model.named_parameters() if x.requires_grad}
    with torch.no_grad(), model.disable_adapter():
        off = token_logprobs(model, *padded())
    assert_same_bits(off, token_logprobs(patch(trainable(family)), *padded()).detach())


@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_loras_gradients_are_as_accurate_as_pefts(family):
    def make(dtype):
        return with_lora(trainable(family, dtype)).to(dtype)

    assert_as_accurate_as_transformers(make)


def test_lora_on_master_weights(device):
    model = patch(with_lora(trainable("qwen3", torch.float32)).to(device))
    with torch.autocast(device.type, torch.bfloat16):
        found = gradients(model, assert_equals_the_engine(model, device).sum())
    assert found and all(x.isfinite().all() and x.any() for x in found.values())


@pytest.mark.parametrize("family", ["mistral", "llama4_text", "deepseek_v3", "granitemoe"])
def test_padded_packed_and_accumulated_batches_agree(family):
    model, (tokens, positions) = patch(trainable(family)), packed()
    alone = [model(row[None]).logits[0] for row in ROWS]
    for logits, row in zip(alone, ROWS, strict=True):
        by_logits(logits, row).sum().backward()
    want = {name: x.grad.clone() for name, x in model.named_parameters()}

    def check(rows):
        assert_same_bits(torch.cat(rows).detach(), torch.cat(alone).detach())
        loss = sum(by_logits(logits, row).sum() for logits, row in zip(rows, ROWS, strict=True))
        assert_gradients_near(gradients(model, loss), want)

    sizes = list(map(len, ROWS))
    for side in ("left", "right"):
        ids, mask = padded(side)
        check(model(ids, attention_mask=mask).logits[mask.bool()].split(sizes))
    check(model(tokens, position_ids=positions).logits[0].split(sizes))
    check(model(tokens, cu_seq_lens_q=torch.tensor([0, *sizes]).cumsum(0)).logits[0].split(sizes))

    scores, from_rows = token_logprobs(model, tokens, None, positions), token_logprobs(model, *padded())
    assert not scores[positions[:, 1:] == 0].any()
    assert_same_bits(scores[positions[:, 1:] > 0].detach(), from_rows[padded()[1][:, 1:] > 0].detach())
    assert_gradients_near(gradients(model, scores.sum()), want)


def test_gradients_flow_through_a_cached_prefix():
    model, tokens, cache = patch(trainable("qwen3")), ROWS[0][None], DynamicCache()
    want = gradients(model, by_logits(model(tokens).logits[0], tokens[0]).sum())
    parts = [model(part, None, None, cache).logits[0] for part in tokens.split(40, 1)]
    assert_gradients_near(gradients(model, by_logits(torch.cat(parts), tokens[0]).sum()), want)


def saved_bytes(model):
    """What a forward pass keeps for its backward pass besides the weights, and its loss."""
    storages = {}

    def note(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        loss = token_logprobs(model, *padded()).sum()
    weights = {x.untyped_storage().data_ptr() for x in model.parameters()}
    return sum(size for address, size in storages.items() if address not in weights), loss


@pytest.mark.parametrize("family", ["qwen3", "granitemoe"])
@pytest.mark.parametrize("way", ["reentrant", "non-reentrant", "wrapper"])
def test_checkpointing_keeps_less_and_changes_no_gradient(family, way):
    model = patch(trainable(family))
    whole, loss = saved_bytes(model)
    want = gradients(model, loss)
    if way == "wrapper":
        model.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
        patch(model)
    else:
        model.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
    less, loss = saved_bytes(model)
    assert less < whole / 3
    for got, each in zip(gradients(model, loss).values(), want.values(), strict=True):
        assert_same_bits(got, each)


def test_no_copy_of_a_matrix_is_kept_for_lora():
    plain, adapted = patch(trainable()), patch(with_lora(trainable()))
    assert saved_bytes(adapted)[0] <= saved_bytes(plain)[0]


def test_the_logits_are_made_a_chunk_at_a_time(monkeypatch):
    model, sizes = patch(trainable()), []
    want = token_logprobs(model, *padded())
    monkeypatch.setattr(head, "CHUNK_UNIT", 16)
    monkeypatch.setattr(head, "CHUNK_LOGITS", 16 * TINY["vocab_size"])
    for name in ("logprobs", "logits_gradient"):
        run = getattr(head, name)
        monkeypatch.setattr(
            head, name, lambda x, *a, run=run, **k: sizes.append(x.numel()) or run(x, *a, **k)
        )
    got = token_logprobs(model, *padded())
    assert_same_bits(got.detach(), want.detach())
    got.sum().backward()
    assert len(sizes) > 10 and max(sizes) <= head.CHUNK_LOGITS


def test_a_batch_with_nothing_to_score_has_zero_gradients():
    model, (tokens, mask) = patch(trainable()), padded()
    scores = token_logprobs(model, tokens - 1, torch.zeros_like(mask))
    assert not scores.any() and not any(x.any() for x in gradients(model, scores.sum()).values())
    assert token_logprobs(model, tokens[:, :1]).shape == (len(ROWS), 0)


def test_the_loss_with_its_routers_part_trains_the_routers():
    model, peer = patch(trainable("mixtral")), trainable("mixtral").float()
    arguments = {"input_ids": ROWS[0][None], "labels": ROWS[0][None], "output_router_logits": True}
    got, want = model(**arguments), peer(**arguments)
    assert_near(torch.stack([got.loss, got.aux_loss]), torch.stack([want.loss, want.aux_loss]).detach(), 0.01)
    assert gradients(model, got.aux_loss)["model.layers.1.mlp.gate.weight"].any()


def test_a_reward_model_trains():
    model = AutoModelForSequenceClassification.from_config(trainable("qwen3", pad_token_id=0).config).train()
    want, model = gradients(model, model(*padded()).logits.sum()), patch(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert_gradients_near(gradients(model, model(*padded()).logits.sum()), want, 0.05)


def test_the_text_of_a_multimodal_model_trains():
    assert_equals_the_engine(patch(tiny_multimodal("gemma3_text").train()))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: trainable(attention_dropout=0.1), "attention_dropout is 0.1"),
        (lambda: trainable("phi3", resid_pdrop=0.2), "resid_attn_dropout has dropout"),
        (lambda: trainable("mixtral", router_jitter_noise=0.1), "jitter_noise is 0.1"),
        (lambda: with_lora(trainable(), lora_dropout=0.05), "lora_dropout has dropout"),
    ],
)
def test_dropout_is_refused_only_in_training(make, message):
    model = patch(make().eval())
    assert token_logprobs(model, *padded()).isfinite().all()
    with pytest.raises(ValueError, match=message):
        token_logprobs(model.train(), *padded())


def test_an_adapter_on_the_head_is_refused():
    with pytest.raises(ValueError, match="lm_head has a LoRA adapter"):
        patch(with_lora(trainable("qwen2"), target_modules=["lm_head"]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": [[1, 2]]}, "input_ids is a list"),
        ({"input_ids": ROWS[1]}, r"input_ids has shape \[5\]"),
        ({"input_ids": torch.tensor([[1, 320]])}, "input_ids holds 320"),
        ({"attention_mask": torch.ones(1, 4)}, r"attention_mask has shape \[1, 4\]"),
        ({"attention_mask": torch.tensor([[1, 0, 1, 1, 1]])}, "hole in row 0"),
        ({"position_ids": torch.zeros(1, 5)}, "position_ids has dtype"),
        ({"temperature": -1}, "temperature is -1"),
        ({"model": trainable()}, "model is not patched"),
    ],
)
def test_a_bad_argument_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        token_logprobs(**{"model": patch(trainable()), "input_ids": ROWS[1][None]} | arguments)


@pytest.mark.parametrize(
    "name", [pytest.param(MODEL, marks=pytest.mark.real_model), pytest.param(GRANITE, marks=pytest.mark.slow)]
)
def test_real_weights_train_on_their_rollouts_bits(device, name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, attention_dropout=0.0)
    model = patch(model.to(device).train())
    # Granite's experts are most of its weights, and their gradients would double the test's memory.
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.dim() < 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    params = sb.SamplingParams(n=2, max_tokens=6, temperature=0.8, tempered=True, seed=0, ignore_eos=True)

    def roll_out():
        rollouts = llm.generate("Once upon a time", params)
        tokens = torch.tensor([x.prompt_token_ids + x.token_ids for x in rollouts], device=device)
        logprobs = token_logprobs(model, tokens, temperature=0.8)[:, -params.max_tokens :]
        assert logprobs.tolist() == [x.logprobs for x in rollouts]
        return tokens, logprobs

    with sb.LLM(model, max_batch=2, cache_tokens=256, graphs=False, speculate=False) as llm:
        tokens, before = roll_out()
        (-before.sum()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        llm.update_weights(model)
        roll_out()
        after = torch.tensor(llm.score(tokens.tolist(), temperature=0.8))[:, -params.max_tokens :]
    assert after.sum() > before.sum().item()
