"""A wheel, and an install from git, each run `samebits generate` in a fresh environment."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import samebits as sb
from tests.support.talker import save_talker

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
# The Makefile's version for a machine without a GPU.
TORCH = "torch==2.13.0"
PROMPT, TOKENS = "the quick brown fox", 8


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_install_has_every_file_and_generates_the_same_tokens(tmp_path, source):
    """Both install the last commit, so that nothing untracked or built earlier can stand in for a file."""
    clone, scripts = tmp_path / "clone", tmp_path / "venv" / "bin"
    run("git", "clone", "-q", ROOT, clone, cwd=tmp_path)
    run(sys.executable, "-m", "venv", scripts.parent, cwd=tmp_path)
    target = f"git+{clone.as_uri()}"
    if source == "wheel":
        run(scripts / "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, clone, cwd=tmp_path)
        (target,) = tmp_path.glob("samebits-*-py3-none-any.whl")
    run(scripts / "pip", "install", "-q", "--no-compile", TORCH, target, cwd=tmp_path)

    code = "import samebits.integrations.transformers; print(samebits.__file__)"
    package = Path(run(scripts / "python", "-c", code, cwd=tmp_path).strip()).parent
    assert package.is_relative_to(scripts.parent)
    # Some files, such as the tuner's table, are read only on a GPU.
    tracked = run("git", "ls-files", cwd=clone / "src" / "samebits").split()
    assert tracked and not [name for name in tracked if not (package / name).is_file()]

    model, results = save_talker(tmp_path / "model"), tmp_path / "results.jsonl"
    options = ["--model", model, "--raw", "--temperature", 0, "--max-tokens", TOKENS, "--output", results]
    run(scripts / "samebits", "generate", *options, PROMPT, cwd=tmp_path)
    (want,) = sb.LLM(model, "cpu").generate([PROMPT], sb.SamplingParams(max_tokens=TOKENS))
    assert json.loads(results.read_text())["token_ids"] == want.token_ids
