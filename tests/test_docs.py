"""The manual's examples run. A page's blocks share their names."""

import re
from pathlib import Path

import pytest

from tests.support.prompts import MODEL

ROOT = Path(__file__).parent.parent


@pytest.mark.large
@pytest.mark.xdist_group("real model")
@pytest.mark.parametrize(
    "page",
    [
        "docs/ops.md",
        "docs/attention.md",
        "docs/experts.md",
        *(pytest.param(p, marks=pytest.mark.real_model) for p in ("README.md", "docs/engine.md")),
    ],
)
def test_examples(page):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    assert "assert" in code
    exec(compile(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", MODEL), page, "exec"), {})
