"""The manual's examples run. A page's blocks share their names."""

import re
from pathlib import Path

import pytest

import samebits as sb
from tests.support.prompts import MODEL
from tests.support.talker import save_talker

ROOT = Path(__file__).parent.parent


@pytest.mark.large
@pytest.mark.xdist_group("real model")
@pytest.mark.parametrize(
    "page",
    [
        "docs/ops.md",
        "docs/attention.md",
        "docs/experts.md",
        "docs/porting.md",
        *(
            pytest.param(page, marks=pytest.mark.real_model)
            for page in ("README.md", "docs/engine.md", "docs/transformers.md")
        ),
    ],
)
def test_examples(page):
    run_examples(page)


@pytest.mark.large
@pytest.mark.xdist_group("server")
def test_the_servers_example(tmp_path, monkeypatch):
    from tests.support.serving import NAME, serving

    pytest.importorskip("openai")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with serving(sb.LLM(save_talker(tmp_path), "cpu")) as server:
        run_examples("docs/server.md", NAME, server.url)


def run_examples(page, model=MODEL, url=""):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    assert "assert" in code
    code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model).replace("http://127.0.0.1:8000/v1", url)
    exec(compile(code, page, "exec"), {})
