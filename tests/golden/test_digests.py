"""The bits of every op and family, pinned for each fingerprint. `make digests` stores this machine's.

The invariance tests compare paths with each other, so they would pass a change that moved all paths alike.
"""

import fcntl
import hashlib
import json
import re
from pathlib import Path

import pytest
import torch

import samebits as sb
from samebits.checkpoint import load
from tests.golden.inputs import Draw, refill
from tests.golden.op_cases import OPS
from tests.support.checkpoints import FAMILIES, our_logits, save_tiny
from tests.support.engines import VOCABULARY, save_model, tiny_llm
from tests.support.fp8_checkpoints import FORMATS, save_fp8
from tests.support.moe_checkpoints import MIXTURES, save_mixture, save_mxfp4
from tests.support.prompts import STYLES

pytestmark = pytest.mark.large
DIGESTS = Path(__file__).with_name("digests.json")
CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"
TOKENS = Draw("tokens", "cpu").ints(0, VOCABULARY, 48, dtype=torch.int64)


def released_versions():
    """The numerics versions that the changelog's numbered releases name."""
    releases = re.split(r"^## ", CHANGELOG.read_text(), flags=re.MULTILINE)
    return {
        int(n) for text in releases if text[0].isdigit() for n in re.findall(r"umerics version (\d+)", text)
    }


def store(fingerprint, name, digest):
    with DIGESTS.open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        stored = {
            key: value for key, value in json.load(file).items() if key.endswith(f"-n{sb.NUMERICS_VERSION}")
        }
        changes = stored.setdefault(fingerprint, {}).get(name, digest) != digest
        assert not (changes and sb.NUMERICS_VERSION in released_versions()), "raise NUMERICS_VERSION first"
        stored[fingerprint][name] = digest
        file.seek(0)
        file.write(json.dumps(stored, indent=1, sort_keys=True) + "\n")
        file.truncate()


@pytest.fixture
def pinned(request, device):
    """Checks that tensors have the bits that are stored under a name."""
    fingerprint, rewrite = sb.fingerprint(device), request.config.getoption("--rewrite-digests")
    stored = {} if rewrite else json.loads(DIGESTS.read_text()).get(fingerprint)
    if stored is None:
        pytest.skip(f"{fingerprint} has no digests; make digests stores them")

    def check(name, tensors):
        assert all(x.float().isfinite().all() and x.float().any() for x in tensors)
        data = (x.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes() for x in tensors)
        digest = hashlib.sha256(b"".join(data)).hexdigest()[:16]
        if rewrite:
            store(fingerprint, name, digest)
        else:
            assert digest == stored.get(name), f"the bits of {name} have changed under {fingerprint}"

    return check


def test_this_numerics_version_has_every_digest_for_a_cpu_and_for_hopper(request):
    if request.config.getoption("--rewrite-digests"):
        pytest.skip("they are being written")
    stored = json.loads(DIGESTS.read_text())
    assert all(key.endswith(f"-n{sb.NUMERICS_VERSION}") for key in stored)
    assert {key.partition("-")[0] for key in stored} >= {"cpu", "sm90"}
    assert len({frozenset(digests) for digests in stored.values()}) == 1


@pytest.mark.parametrize("name", OPS)
def test_ops(name, device, pinned):
    pinned(name, OPS[name](Draw(name, device)))


@pytest.mark.parametrize("family", [*FAMILIES, *MIXTURES])
def test_families(family, tmp_path, device, pinned):
    folder = refill((save_mixture if family in MIXTURES else save_tiny)(tmp_path, family))
    pinned(f"model {family}", [our_logits(load(folder, device), TOKENS)])


@pytest.mark.parametrize("how", ["float16", "fp8", "fp8-weights", "fine-grained", "modelopt", "mxfp4"])
def test_number_formats(how, tmp_path, device, pinned):
    folder, options = tmp_path / "stored", {}
    if how == "mxfp4":
        save_mxfp4(save_mixture(tmp_path / "plain", "gpt_oss"), folder)
    elif how in FORMATS:
        save_fp8(save_tiny(tmp_path / "plain"), folder, FORMATS[how])
    else:
        save_tiny(folder)
        options = {"dtype" if how == "float16" else "quantize": how}
    pinned(f"model {how}", [our_logits(load(refill(folder), device, **options), TOKENS)])


@pytest.mark.xdist_group("tiny model")
def test_the_engine(tmp_path, device, pinned):
    with tiny_llm(refill(save_model(tmp_path)), device) as llm:
        params = [sb.SamplingParams(max_tokens=20, seed=i, n=2, **style) for i, style in enumerate(STYLES)]
        done = llm.generate([TOKENS[: 1 + 9 * i].tolist() for i in range(len(params))], params)
        done += llm.beam_search(TOKENS.tolist(), 3, 20)
    pinned("engine", [torch.tensor([getattr(d, field) for d in done]) for field in ("token_ids", "logprobs")])
