"""`samebits verify`."""

import math
import re
from unittest import mock

import pytest

import samebits as sb

pytestmark = pytest.mark.large


def verdicts(table):
    return dict(re.findall(r"│ (\S.*?) +│ (pass|fail|skip) ", table))


def test_verify_passes(samebits, folder, device):
    status, printed = samebits(
        "verify", "--model", folder, "--device", device, "--requests", 6, "--speculate", folder
    )
    results = verdicts(printed.out)
    assert results.pop("Without CUDA graphs") == ("pass" if device.type == "cuda" else "skip")
    assert status == 0 and len(results) >= 10 and set(results.values()) == {"pass"}, printed.out


def test_verify_fails_on_one_changed_bit(tiny, monkeypatch):
    score = sb.LLM.score

    def off_by_a_bit(*arguments):
        scores = score(*arguments)
        scores[2][-1] = math.nextafter(scores[2][-1], 0)
        return scores

    monkeypatch.setattr(sb.LLM, "score", off_by_a_bit)
    status, printed = tiny("verify", "--requests", 4, "--speculate", "off")
    assert status.startswith("samebits: 2 of ") and "request 2, token 47" in printed.out
    failed = [name for name, result in verdicts(printed.out).items() if result == "fail"]
    assert failed == ["Rescoring", "Beam search"]


def test_verify_shows_the_revision_beside_the_fingerprint(samebits):
    verifier = mock.Mock(fingerprint="sm90", revision="c0ffee", checks=dict)
    with mock.patch("samebits.cli.verify.Verifier", return_value=verifier) as made:
        status, printed = samebits("verify", "--model", "x", "--revision", "v2")
    assert status == 0 and "x, sm90, revision c0ffee" in " ".join(printed.out.split())
    assert made.call_args.kwargs["revision"] == "v2"
