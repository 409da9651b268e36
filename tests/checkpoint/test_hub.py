"""Loading by Hub id, from a folder that stands in for the Hub and from the Hub itself."""

import shutil
from unittest import mock

import pytest
import torch
from huggingface_hub import constants, errors
from huggingface_hub.utils import filter_repo_objects

import samebits as sb
from samebits.checkpoint import files, load
from tests.support.asserts import assert_as_accurate
from tests.support.checkpoints import CPU, edited_json, our_logits, their_logits, tiny_model
from tests.support.prompts import MODEL

TEXT = (
    "Most countries have one capital, where the government sits and laws are made. It is often the largest "
    "city, though not always. Rome is the capital of Italy. The capital of France is"
)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A repository's files, and the snapshot that downloads of them go to."""
    remote, snapshot = tmp_path / "remote", tmp_path / "c0ffee"
    tiny_model().save_pretrained(remote, max_shard_size="400KB")
    snapshot.mkdir()

    def download_file(repo, name, revision, tqdm_class):
        assert revision == snapshot.name
        if not (remote / name).exists():
            raise errors.RemoteEntryNotFoundError("404", response=mock.MagicMock())
        shutil.copy(remote / name, snapshot)

    def download_snapshot(repo, revision, allow_patterns, tqdm_class, local_files_only):
        if revision not in (None, "v1"):
            raise errors.RevisionNotFoundError("404", response=mock.MagicMock())
        for name in filter_repo_objects(
            [path.name for path in remote.iterdir()], allow_patterns=allow_patterns
        ):
            shutil.copy(remote / name, snapshot)
        return str(snapshot)

    monkeypatch.setattr(files, "hf_hub_download", download_file)
    monkeypatch.setattr(files, "snapshot_download", download_snapshot)
    return remote, snapshot


def test_only_needed_files_are_downloaded(hub):
    remote, snapshot = hub
    needed = {path.name for path in remote.iterdir()}
    for name in ("consolidated.safetensors", "pytorch_model.bin", "modeling.py", "trainer_state.json"):
        (remote / name).touch()
    load("someone/tiny", CPU)
    assert {path.name for path in snapshot.iterdir()} == needed


def test_a_revision_is_pinned_and_its_commit_is_reported_until_the_weights_change(hub):
    remote, snapshot = hub
    llm = sb.LLM("someone/tiny", "cpu", revision="v1")
    assert llm.revision == snapshot.name and sb.LLM(remote, "cpu").revision is None
    llm.update_weights({"model.norm.weight": torch.ones(llm.spec.hidden)})
    assert llm.revision is None
    with pytest.raises(FileNotFoundError, match="no branch, tag or commit 'v2'"):
        sb.LLM("someone/tiny", "cpu", revision="v2")
    with pytest.raises(ValueError, match="is a folder and not a Hub id"):
        sb.LLM(remote, "cpu", revision="v1")


def test_offline_a_cached_commit_loads_without_the_hubs_list_of_its_files(tmp_path, monkeypatch):
    commit = "c0ffee" * 6 + "0000"
    tiny_model().save_pretrained(tmp_path / "models--someone--tiny" / "snapshots" / commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load("someone/tiny", CPU, revision=commit).state.revision == commit
    with pytest.raises(FileNotFoundError, match=r"is not a folder or a cached model.*HF_HUB_OFFLINE is set"):
        load("someone/other", CPU)


def test_a_refused_config_downloads_no_weights(hub):
    remote, snapshot = hub
    with edited_json(remote / "config.json") as config:
        config["quantization_config"] = {"quant_method": "bitsandbytes"}
    with pytest.raises(ValueError, match="bitsandbytes"):
        load("someone/tiny", CPU)
    assert not list(snapshot.glob("*.safetensors"))


def test_a_repository_without_safetensors_is_refused(hub):
    (hub[0] / files.INDEX).unlink()
    with pytest.raises(FileNotFoundError, match=r"someone/tiny has no model\.safetensors"):
        load("someone/tiny", CPU)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.RepositoryNotFoundError("401\nmore", response=mock.MagicMock()), "or a model on the Hub"),
        (errors.GatedRepoError("403\nmore", response=mock.MagicMock()), "is gated"),
        (errors.LocalEntryNotFoundError("no\nconnection"), "did not serve it: no connection"),
    ],
)
def test_hub_errors_are_one_line(monkeypatch, error, message):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(files, "snapshot_download", mock.Mock(side_effect=error))
    with pytest.raises(OSError, match=f"^someone/tiny .*{message}.*$"):
        load("someone/tiny", CPU)


@pytest.mark.real_model
@pytest.mark.large
def test_smollm2_loads_and_is_as_accurate_as_transformers():
    checkpoint = load(MODEL, CPU)
    assert checkpoint.stop_tokens == {checkpoint.tokenizer.convert_tokens_to_ids("<|im_end|>")}
    tokens = torch.tensor(checkpoint.tokenizer.encode(TEXT))
    # Raw logits carry an offset for each token, which rounding moves freely and which changes nothing.
    got = our_logits(checkpoint, tokens).log_softmax(-1)
    assert checkpoint.tokenizer.decode(got[-1].argmax()) == " Paris"
    peer, exact = (
        their_logits(MODEL, dtype, tokens).double().log_softmax(-1)
        for dtype in (torch.bfloat16, torch.float32)
    )
    assert_as_accurate(got, peer, exact)
