"""A checkpoint's files, in a folder or on the Hub."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import tqdm

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
PICKLED_WEIGHTS = "pytorch_model.bin"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_ALL_BUT_WEIGHTS = [
    CONFIG,
    GENERATION_CONFIG,
    MODELOPT_CONFIG,
    INDEX,
    *VOCABULARIES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def _download_all_but_weights(repo: str, revision: str | None) -> Path:
    try:
        folder = snapshot_download(
            repo,
            revision=revision,
            allow_patterns=_ALL_BUT_WEIGHTS,
            tqdm_class=_NoBar,
            # Even in offline mode, huggingface_hub 1.33 would ask the Hub for the files of a given commit.
            local_files_only=constants.HF_HUB_OFFLINE,
        )
        return Path(folder)
    except HFValidationError as error:
        raise FileNotFoundError(f"{repo} is not a folder, and does not have the form of a Hub id") from error
    except GatedRepoError as error:
        raise PermissionError(f"{repo} is gated: ask for access on the Hub, then `hf auth login`") from error
    except RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"{repo} is not a folder or a model on the Hub; a private model needs `hf auth login`"
        ) from error
    except RevisionNotFoundError as error:
        raise FileNotFoundError(f"{repo} has no branch, tag or commit {revision!r}") from error
    except LocalEntryNotFoundError as error:
        cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else error.__cause__ or error
        reason = " ".join(str(cause).split())
        raise FileNotFoundError(
            f"{repo} is not a folder or a cached model, and the Hub did not serve it: {reason}"
        ) from error


def _special_float(content: dict[str, Any]) -> Any:
    """JSON has no infinity or NaN, so transformers writes each as an object."""
    name = content.get("__float__")
    return float(name) if name in ("Infinity", "-Infinity", "NaN") else content


class Files:
    """The folder of a checkpoint. From the Hub, the weights arrive only when `shards` asks for them."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(source)
        self.folder = Path(os.path.expanduser(self.name))
        self._on_hub = isinstance(source, str) and not self.folder.exists()
        if revision is not None and not (isinstance(revision, str) and revision):
            raise ValueError(f"revision is {revision!r}; it must name a branch, tag or commit")
        if self._on_hub:
            self.folder = _download_all_but_weights(self.name, revision)
        elif not self.folder.exists():
            raise FileNotFoundError(f"the folder {self.name} does not exist")
        elif not self.folder.is_dir():
            raise NotADirectoryError(f"{self.name} is a file; a model is a folder with a {CONFIG}")
        # In the Hub's cache, a snapshot's folder is named after its commit.
        in_cache = self.folder.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", self.folder.name)
        self.commit = self.folder.name if self._on_hub or in_cache else None
        if not self._on_hub and revision not in (None, self.commit):
            raise ValueError(f"revision is {revision!r}, but {self.name} is a folder and not a Hub id")
        if not self.has(CONFIG):
            raise FileNotFoundError(f"{self.name} has no {CONFIG}")

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, which is empty if there is no such file."""
        if not self.has(name):
            return {}
        try:
            content = json.loads((self.folder / name).read_bytes(), object_hook=_special_float)
        except ValueError as error:
            raise ValueError(f"{name} of {self.name} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise ValueError(f"{name} of {self.name} holds a {type(content).__name__}; it must be an object")
        return content

    def shards(self, progress: bool) -> list[Path]:
        """The safetensors files that hold the weights."""
        if self.has(WEIGHTS) or not self.has(INDEX):
            lack = f"no {WEIGHTS} or {INDEX}; .bin, .pt and GGUF weights are not read"
            return [self._fetch(WEIGHTS, lack, progress)]
        places = self.json(INDEX).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
            raise ValueError(f"{INDEX} of {self.name} has no weight_map from tensor names to file names")
        names = sorted(set(places.values()))
        return [self._fetch(name, f"no {name}, which {INDEX} lists", progress) for name in names]

    def pickled_weights(self, progress: bool) -> Path:
        return self._fetch(
            PICKLED_WEIGHTS, f"no whole set of safetensors files, and no {PICKLED_WEIGHTS}", progress
        )

    def _fetch(self, name: str, lack: str, progress: bool) -> Path:
        if self._on_hub:
            # The weights must be those of the commit whose config was checked.
            with suppress(RemoteEntryNotFoundError):
                hf_hub_download(
                    self.name, name, revision=self.commit, tqdm_class=None if progress else _NoBar
                )
        if not self.has(name):
            raise FileNotFoundError(f"{self.name} has {lack}")
        return self.folder / name
