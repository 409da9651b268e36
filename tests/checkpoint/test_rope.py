"""RoPE's frequencies have the same bits on every host, and the context is one that they serve."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.models.phi3.modeling_phi3 import Phi3RotaryEmbedding

from samebits.checkpoint.config import read_spec
from samebits.integrations.transformers import patch
from tests.support.asserts import assert_same_bits
from tests.support.checkpoints import CPU, TOKENS, tiny_config, tiny_model

ORIGINAL = {"original_max_position_embeddings": 64}
KINDS = {
    "default": {},
    "linear": {"factor": 3.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    "yarn": {"factor": 4.0, **ORIGINAL},
}


def rope(kind):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5e5, **KINDS[kind]}}


class OtherHost(TorchDispatchMode):
    """A host whose maths library gives each power, exponential and logarithm another last bit."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.overloadpacket in (torch.ops.aten.pow, torch.ops.aten.exp, torch.ops.aten.log):
            return result.nextafter(2 * result)
        return result


@pytest.mark.parametrize("head_dim", [64, 80, 128])
@pytest.mark.parametrize("kind", KINDS)
def test_frequencies_are_transformers_without_the_hosts_last_bit(kind, head_dim):
    config = tiny_config(head_dim=head_dim, **rope(kind))
    spec, theirs = read_spec(config), LlamaRotaryEmbedding(AutoConfig.for_model(**config))
    with OtherHost():
        assert read_spec(config) == spec
        assert not torch.equal(LlamaRotaryEmbedding(theirs.config).inv_freq, theirs.inv_freq)
    eps = torch.finfo(torch.float32).eps
    ours = spec.layers[0].mixer.rope
    torch.testing.assert_close(torch.tensor(ours.frequencies), theirs.inv_freq, rtol=2 * eps, atol=0)
    assert ours.factor == torch.tensor(theirs.attention_scaling, dtype=torch.float32).item()


@pytest.mark.large
@pytest.mark.parametrize("kind", ["default", "yarn"])
@torch.no_grad()
def test_a_patched_model_does_not_use_the_frequencies_that_transformers_computed(kind):
    model = patch(tiny_model(**rope(kind)))
    want = model(TOKENS[None]).logits
    model.model.rotary_emb.inv_freq *= 1.01
    assert_same_bits(model(TOKENS[None]).logits, want)


@pytest.mark.parametrize(
    ("chunked", "context"),
    [
        ({"chunk_size": 262144, "local_size": 8192, "original_max_position_embeddings": 262144}, 262144),
        ({"chunk_size": 262144, "local_size": 8192, "original_max_position_embeddings": 131072}, 131072),
        ({"chunk_size": 131072, "local_size": 4096}, 131072),
        ({"chunk_size": 2**21}, 1010000),
        (None, 1010000),
    ],
)
def test_dual_chunk_attention_leaves_the_context_that_plain_rope_serves(chunked, context):
    config = tiny_config("qwen2", max_position_embeddings=1010000, dual_chunk_attention_config=chunked)
    assert read_spec(config).context == context


@pytest.mark.parametrize("chunked", [True, {"local_size": 8}, {"chunk_size": "long"}])
def test_dual_chunk_attention_without_a_length_is_refused(chunked):
    with pytest.raises(ValueError, match="the config's dual_chunk_attention_config"):
        read_spec(tiny_config("qwen2", dual_chunk_attention_config=chunked))


def test_scaled_queries_leave_the_context_before_the_scaling_starts():
    options = rope("yarn")
    options["rope_parameters"]["llama_4_scaling_beta"] = 0.1
    assert read_spec(tiny_config("mistral", **options)).context == 64
    assert read_spec(tiny_config("ministral3", **options)).context == 512


def test_longrope_serves_only_the_lengths_at_which_its_factors_stay_the_same():
    config = tiny_config("phi3")
    short, scaling = read_spec(config), config["rope_scaling"]
    scaling["short_factor"] = scaling["long_factor"]
    long = read_spec(config)
    assert (short.context, long.context) == (256, 512)
    theirs = Phi3RotaryEmbedding(AutoConfig.for_model(**tiny_config("phi3")))
    for spec in (short, long):
        positions = torch.arange(spec.context)[None]
        want = torch.cat([half[0, :, :12] for half in theirs(torch.ones(1), positions)], 1)
        torch.testing.assert_close(
            spec.layers[0].mixer.rope.table(spec.context, CPU), want, rtol=0, atol=1e-4
        )
