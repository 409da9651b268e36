"""`samebits verify`."""

import math
import re
from unittest import mock

import pytest
import torch

import samebits as sb
from samebits.verify import Verifier
from tests.support.engines import packing_everything
from tests.support.moe_checkpoints import save_mixture

pytestmark = pytest.mark.large


def verdicts(table):
    return dict(re.findall(r"│ (\S.*?) +│ (pass|fail|skip) ", table))


def test_verify_passes(samebits, folder, device):
    status, printed = samebits(
        "verify", "--model", folder, "--device", device, "--requests", 6, "--speculate", folder
    )
    results = verdicts(printed.out)
    assert results.pop("Without CUDA graphs") == ("pass" if device.type == "cuda" else "skip")
    assert results.pop("Packed weights: ops") == results.pop("Packed weights: model") == "skip"
    assert results.pop("Speculation: lookup") == results.pop("Speculation: self") == "skip"
    assert status == 0 and len(results) >= 10 and set(results.values()) == {"pass"}, printed.out


@pytest.mark.parametrize(("speculate", "used"), [("auto", "lookup"), ("self", "self")])
def test_verify_checks_the_drafters_at_hand(folder, speculate, used):
    checks = Verifier(folder, "cpu", speculate=speculate, requests=4).checks()
    results = {name: check().result for name, check in checks.items() if name.startswith("Speculation")}
    assert results.pop(f"Speculation: {used}") == "pass" and list(results.values()) == ["skip"] * 2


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


def test_verify_compares_packed_weights_with_plain_ones(folder, device):
    with packing_everything():
        checks = Verifier(folder, str(device), requests=4).checks()
        assert checks["Packed weights: ops"]().result == checks["Packed weights: model"]().result == "pass"


def test_verify_notices_a_packer_that_loses_bits(tmp_path):
    def lossy(weight):
        return sb.pack((weight.view(torch.int16) & -2).view(weight.dtype))

    with packing_everything(), mock.patch("samebits.checkpoint.packing.pack", lossy):
        checks = Verifier(save_mixture(tmp_path, "mixtral"), "cpu", requests=4).checks()
    assert checks["Packed weights: ops"]().result == "pass"
    with mock.patch("samebits.verify.pack", lossy):
        assert checks["Packed weights: ops"]().result == checks["Packed weights: model"]().result == "fail"


def test_verify_shows_the_revision_beside_the_fingerprint(samebits):
    verifier = mock.Mock(fingerprint="sm90", revision="c0ffee", checks=dict)
    with mock.patch("samebits.cli.verify.Verifier", return_value=verifier) as made:
        status, printed = samebits("verify", "--model", "x", "--revision", "v2")
    assert status == 0 and "x, sm90, revision c0ffee" in " ".join(printed.out.split())
    assert made.call_args.kwargs["revision"] == "v2"
