"""EAGLE-3 and DFlash: the logits that the engine drafts from, and the checkpoints that it refuses."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

import samebits as sb
from samebits.engine.draft_policy import MODEL, PLAIN, DraftShape
from samebits.engine.drafters.chain import Chain
from tests.oracle import drafters as oracle
from tests.support.checkpoints import read_tensors
from tests.support.drafters import TAPS, drafter_config, drafter_tensors, save_as_authors, save_drafter
from tests.support.engines import VOCABULARY, save_model

pytestmark = pytest.mark.large
LAYERS, FULL, SLIDING = 6, "full_attention", "sliding_attention"
CONFIGS = {
    "eagle3": drafter_config("eagle3", "llama", taps=None, draft_vocab_size=200),
    "eagle3 in two layers": drafter_config(
        "eagle3", layer_types=[FULL] * 2, taps=(1, 4), norm_before_residual=True, norm_before_fc=True
    ),
    "eagle3.1": drafter_config("eagle3", taps=(0, 2, 5), fc_norm=True, norm_output=True),
    "dflash": drafter_config("dflash", layer_types=[FULL, SLIDING], taps=(1, 3, 5)),
    "dflash from its anchor": drafter_config(
        "dflash", "llama", block_size=3, sample_from_anchor=True, draft_vocab_size=200
    ),
}
PROMPT = random.Random(0).choices(range(VOCABULARY), k=62)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=LAYERS)
    return SimpleNamespace(
        folder=folder, theirs=AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    )


def rounds(llm, prompt, monkeypatch):
    """Each round's known tokens, its three drafts and their logits. Every third step has no drafts."""
    forms, picks, extend = itertools.cycle([*[DraftShape(3, source=MODEL)] * 2, PLAIN]), [], Chain.extend

    def noting(chain, rows, logits):
        extend(chain, rows, logits)
        picks.append((int(rows.field("length")), int(chain.ends(rows).field("token")), logits[0].clone()))

    with monkeypatch.context() as patch:
        patch.setattr(Chain, "extend", noting)
        patch.setattr(llm.engine.scheduler.policy, "choose", lambda batch: next(forms))
        # The noise is so strong that drafts are often right.
        (done,) = llm.generate([prompt], sb.SamplingParams(max_tokens=10, temperature=3, seed=0))
    for first in range(0, len(picks), 3):
        lengths, drafts, logits = zip(*picks[first : first + 3], strict=True)
        yield (prompt + done.token_ids)[: lengths[0] + 1], list(drafts), torch.stack(logits)


@torch.no_grad()
def assert_drafts_follow(reference, model, folder, config, monkeypatch):
    """After one token, a prefill in chunks, a prefix hit, and one that parts just after a cached page."""
    llm = sb.LLM(model.folder, "cpu", speculate=folder, max_batch=1)
    llm.engine.scheduler.chunk_tokens = 25
    taps = config[TAPS[config["speculators_model_type"]]] or [2, LAYERS // 2, LAYERS - 3]
    kept = drafter_tensors(config).get("t2d", torch.ones(VOCABULARY, dtype=torch.bool))
    for prompt in (PROMPT[:1], PROMPT, PROMPT[:33], [*PROMPT[:32], 7, 8]):
        for tokens, drafts, logits in rounds(llm, prompt, monkeypatch):
            hidden = model.theirs(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
            want = reference(torch.stack([hidden[index][0] for index in taps], 1), tokens, drafts)
            assert (logits[:, kept] - want).norm() < 0.03 * want.norm()
            assert (logits[:, ~kept] == -torch.inf).all()
    # EAGLE-3's last entry in a page depends on the next token, so the last prompt cannot share that page.
    hits = 1 if config["speculators_model_type"] == "eagle3" else 2
    assert llm.stats().accepted_tokens > 0 and llm.stats().cached_tokens == 32 * hits


def with_shared(config, model):
    """A drafter's tensors, and those that it takes from its model."""
    own = read_tensors(model.folder)
    shared = {
        "embed_tokens.weight": own["model.embed_tokens.weight"],
        "lm_head.weight": own["lm_head.weight"],
    }
    return shared | drafter_tensors(config)


@pytest.mark.parametrize(
    ("name", "authors"), [*((name, False) for name in CONFIGS), ("eagle3", True), ("dflash", True)]
)
def test_logits_against_the_definition(model, tmp_path, monkeypatch, name, authors):
    config = CONFIGS[name]
    folder = save_as_authors(tmp_path, config, LAYERS) if authors else save_drafter(tmp_path, config)
    defined, tensors = getattr(oracle, config["speculators_model_type"]), with_shared(config, model)
    assert_drafts_follow(lambda *x: defined(tensors, config, *x), model, folder, config, monkeypatch)


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_against_the_speculators_library(model, tmp_path, monkeypatch, name):
    """The library also writes the checkpoint. Its passes are made for training, so they read padding too."""
    library, config = pytest.importorskip("speculators"), CONFIGS[name]
    parsed = library.SpeculatorModelConfig.from_dict(config)
    parsed.transformer_layer_config._attn_implementation = "eager"
    theirs = library.SpeculatorModel.registered_model_class_from_config(parsed)(parsed).eval()
    missing, unexpected = theirs.load_state_dict(with_shared(config, model), strict=False)
    assert not unexpected and all(name.startswith("verifier_") for name in missing)
    theirs.save_pretrained(tmp_path)
    heard = []
    theirs.lm_head.register_forward_hook(lambda module, inputs, logits: heard.append(logits[0]))

    def reference(states, tokens, drafts):
        known, ids = len(states), torch.tensor([tokens + drafts + [0] * 4])
        if config["speculators_model_type"] == "eagle3":
            ids = ids[:, 1:]
        states = torch.nn.functional.pad(states.flatten(1), (0, 0, 0, ids.shape[1] - known))[None]
        if config["speculators_model_type"] == "eagle3":
            theirs(states, ids, ids * 0, ttt_steps=3)
            return torch.stack([logits[known - 1] for logits in heard[-3:]])
        anchors = torch.arange(ids.shape[1])[None] == known
        theirs._backbone_forward(states, ids, anchors, states[..., :128], ids * 0, max_anchors=1)
        return heard[-1][-3:]

    assert_drafts_follow(reference, model, tmp_path, config, monkeypatch)


def with_layers(config, **changes):
    return config | {"transformer_layer_config": config["transformer_layer_config"] | changes}


EAGLE, DFLASH = drafter_config("eagle3", draft_vocab_size=200), drafter_config("dflash")


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (with_layers(EAGLE, hidden_size=256), "a hidden size of 256, but this model has 128"),
        (EAGLE | {"target_hidden_size": 64}, "a hidden size of 64, but this model has 128"),
        (with_layers(DFLASH, vocab_size=999), "a vocabulary of 999, but this model has 320"),
        (DFLASH | {"num_target_layers": 36}, "a depth of 36, but this model has 2"),
        (EAGLE | {TAPS["eagle3"]: [2, 16, 29]}, r"layers \[2, 16, 29\], but this model has 2 layers"),
        (DFLASH | {TAPS["dflash"]: None}, "aux_hidden_state_layer_ids is None"),
        (DFLASH | {"mask_token_id": 320}, "mask_token_id is 320"),
        (DFLASH | {"block_size": "16"}, "block_size is '16'"),
        (DFLASH | {"speculators_model_type": "dspark"}, "speculators_model_type is 'dspark'"),
        (with_layers(EAGLE, model_type="gpt_oss"), "model_type is 'gpt_oss'"),
        (EAGLE | {"transformer_layer_config": 3}, "transformer_layer_config is 3"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_before_any_weight_is_read(folder, tmp_path, config, reason):
    (save_drafter(tmp_path, config, {"x": torch.zeros(1)}) / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=f"the drafter .* cannot be used: .*{reason}"):
        sb.LLM(folder, "cpu", speculate=tmp_path)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"fc.weight": torch.zeros(128, 256)}, r"fc.weight has shape \[128, 256\]"),
        ({"norm.weight": None}, "no tensor norm.weight"),
        ({"d2t": torch.full([200], 200)}, "d2t does not name 200 different tokens"),
        ({"markov.weight": torch.zeros(1)}, "eagle3 has no place for: markov.weight"),
    ],
)
def test_tensors_that_do_not_fit_are_named(folder, tmp_path, changes, reason):
    tensors = {
        name: tensor for name, tensor in (drafter_tensors(EAGLE) | changes).items() if tensor is not None
    }
    with pytest.raises(ValueError, match=reason):
        sb.LLM(folder, "cpu", speculate=save_drafter(tmp_path, EAGLE, tensors))


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut short", SimpleNamespace(), [1]])
def test_a_pickle_of_anything_but_tensors_is_refused(model, tmp_path, content):
    path = save_as_authors(tmp_path, CONFIGS["eagle3"], LAYERS) / "pytorch_model.bin"
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    with pytest.raises(ValueError, match=r"pytorch_model\.bin of .* is (truncated|not a dict)"):
        sb.LLM(model.folder, "cpu", speculate=tmp_path)
