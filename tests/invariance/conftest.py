"""The tiny model on which the engine's bits are compared."""

import pytest

from tests.support.engines import save_model, tiny_llm


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def plain(folder, device):
    return tiny_llm(folder, device, prefix_cache=False)
