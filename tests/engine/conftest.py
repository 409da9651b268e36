import pytest

from tests.support.engines import save_model, tiny_llm


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def llm(folder, device):
    return tiny_llm(folder, device)
