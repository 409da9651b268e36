"""`samebits serve`."""

import os
import re
import signal
import socket
import subprocess
import sys

import pytest

from tests.support.commands import PARAMS

pytestmark = pytest.mark.large


def test_serve_answers_on_loopback_and_stops_when_interrupted(folder, llm):
    from tests.support.serving import COMPLETIONS, Address

    command = [sys.executable, "-m", "samebits", "serve", "--model", folder, "--device", "cpu", "--port", "0"]
    environment = os.environ | {"SAMEBITS_API_KEY": "other secret"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            ready = next(line for line in process.stderr if line.startswith("Serving"))
            assert f"fingerprint {llm.fingerprint}, revision unknown" in ready
            server = Address(int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", ready)[1]))
            asked = {"model": str(folder), "prompt": "the", "max_tokens": 5, "seed": 2}
            assert server.call(COMPLETIONS, asked).status == 401
            answer = server.call(COMPLETIONS, asked, {"Authorization": "Bearer secret"}).json
            assert answer["choices"][0]["text"] == llm.generate(["the"], PARAMS)[0].text
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()


def test_serve_finds_mistakes_before_it_loads_a_model(samebits, monkeypatch):
    pytest.importorskip("tests.support.serving")
    words = ("serve", "--model", "./no/such/folder")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen on 127.0.0.1" in samebits(*words, "--port", taken.getsockname()[1])[0]
    assert "not empty" in samebits(*words, "--api-key", "")[0]
    assert "max_queue is 0" in samebits(*words, "--max-queue", 0)[0]
    assert "without spaces" in samebits(*words, "--api-key", "a b", "--api-key", "c")[0]
    assert "no scheme or port" in samebits(*words, "--allowed-host", "http://llm.example")[0]
    monkeypatch.setenv("SAMEBITS_API_KEY", " ")
    assert "not empty" in samebits(*words)[0]


def test_only_serve_needs_the_extra():
    code = "import sys; sys.modules.update(fastapi=None, uvicorn=None, prometheus_client=None)\n"
    code += "import samebits; assert 'samebits.server' not in sys.modules\n"
    code += "from samebits.cli import main; main()"
    ended = subprocess.run(
        [sys.executable, "-c", code, "serve", "--model", "x"], capture_output=True, text=True
    )
    assert ended.stderr == "samebits: serve needs fastapi, which pip install 'samebits[server]' adds\n"
