"""The manual's examples run, its links and paths exist, and it names all that is public.

A page's blocks share their names.
"""

import re
from pathlib import Path

import pytest

import samebits as sb
from samebits import cli
from tests.support.prompts import MODEL
from tests.support.talker import save_talker

ROOT = Path(__file__).parent.parent
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text()
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}
CODE = {page: "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)) for page, text in PAGES.items()}
SERVER_PAGE, DOCUMENTED_MODEL = "docs/server.md", "HuggingFaceTB/SmolLM2-135M-Instruct"
OTHER_PROJECTS_FILES = {"flash_attn_interface.py"}


def run_examples(page, model=MODEL, url=""):
    assert "assert" in CODE[page]
    code = CODE[page].replace(DOCUMENTED_MODEL, model).replace("http://127.0.0.1:8000/v1", url)
    exec(compile(code, page, "exec"), {})


@pytest.mark.large
@pytest.mark.xdist_group("real model")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.real_model] if DOCUMENTED_MODEL in code else [])
        for page, code in CODE.items()
        if code and page != SERVER_PAGE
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
        run_examples(SERVER_PAGE, NAME, server.url)


def test_every_public_name_and_command_is_in_the_manual():
    manual = "\n".join(PAGES.values())
    assert [name for name in sb.__all__ if not re.search(rf"`(samebits\.)?{name}[`(]", manual)] == []
    commands = [f"samebits {command.callback.__name__}" for command in cli.app.registered_commands]
    assert commands and [name for name in commands if name not in PAGES["docs/commands.md"]] == []


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)


def anchors(path):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_every_relative_link_has_its_file_and_heading(page):
    here = ROOT / page
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(here)):
        target = here.parent / name if name else here
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_every_python_file_and_folder_that_is_named_exists():
    """A page may leave out the start of a path, such as `src/samebits/`."""
    files = [path for folder in ("src", "tests", "examples") for path in (ROOT / folder).rglob("*.py")]
    tree = "".join(f"/{path.relative_to(ROOT).as_posix()}\n" for path in files)
    spans = [span for page in PAGES for span in re.findall(r"`([^`]+)`", prose(ROOT / page))]
    names = {word for span in spans for word in span.split() if re.fullmatch(r"\w[\w/]*(\.py|/)", word)}
    assert names and {name for name in names - OTHER_PROJECTS_FILES if f"/{name}" not in tree} == set()
