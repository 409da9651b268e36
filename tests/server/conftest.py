import pytest

import samebits as sb
from tests.support.talker import save_talker


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return save_talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="package")
def llm(folder, device):
    return sb.LLM(folder, device, max_batch=16, cache_tokens=1024, speculate=False)


@pytest.fixture(scope="package")
def server(llm):
    from tests.support.serving import serving

    with serving(llm) as address:
        yield address
