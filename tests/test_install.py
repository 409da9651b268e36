"""A wheel and a git clone install in a fresh environment, and run the main jobs outside the checkout."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import samebits as sb
from samebits.bench import report
from tests.support.talker import save_talker

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
EXTRAS = ",".join(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"])
# The Makefile's version for a machine without a GPU.
TORCH = "torch==2.13.0"
PROMPT, TOKENS = "the quick brown fox", 8
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
ENVIRONMENT["CUDA_VISIBLE_DEVICES"] = ""


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def served_tokens(samebits, model, cwd):
    from tests.support.serving import COMPLETIONS, Address

    command = [samebits, "serve", "--model", model, "--port", "0"]
    asked = {"prompt": PROMPT, "max_tokens": TOKENS, "temperature": 0, "return_token_ids": True}
    with subprocess.Popen(command, cwd=cwd, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while not (ready := re.search(r"http://127\.0\.0\.1:(\d+)/v1", said)):
                line = process.stderr.readline()
                assert line, said
                said += line
            return Address(int(ready[1])).call(COMPLETIONS, asked).json["choices"][0]["token_ids"]
        finally:
            process.kill()


@pytest.mark.parametrize(("source", "extras"), [("wheel", ""), ("wheel", EXTRAS), ("git", EXTRAS)])
def test_a_fresh_install_has_every_file_and_runs_the_main_jobs(tmp_path, source, extras):
    """Each installs the last commit, so that nothing untracked or built earlier can stand in for a file."""
    clone, scripts = tmp_path / "clone", tmp_path / "venv" / "bin"
    run("git", "clone", "-q", ROOT, clone, cwd=tmp_path)
    run(sys.executable, "-m", "venv", scripts.parent, cwd=tmp_path)
    # The pip that comes with Python 3.11 refuses a git URL with no host after a name.
    url = clone.as_uri().replace("file://", "git+file://localhost")
    if source == "wheel":
        run(scripts / "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, clone, cwd=tmp_path)
        (wheel,) = tmp_path.glob("samebits-*-py3-none-any.whl")
        url = wheel.as_uri()
    run(scripts / "pip", "install", "-q", "--no-compile", TORCH, f"samebits[{extras}] @ {url}", cwd=tmp_path)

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
    if not extras:
        return

    assert served_tokens(scripts / "samebits", model, tmp_path) == want.token_ids
    run(scripts / "python", "-c", "from samebits.integrations.trl import GRPOTrainer", cwd=tmp_path)
    saved = report.as_json([report.Measurement("model", "tiny, step at batch 1", 1230)], None)
    (tmp_path / "saved.json").write_text(json.dumps(saved | {"card": "H200"}))
    run(scripts / "samebits", "bench", "--from", "saved.json", "--chart", "chart.svg", cwd=tmp_path)
    assert "<!-- 1.23 -->" in (tmp_path / "chart.svg").read_text()
