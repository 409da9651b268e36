"""Each test that takes `device` runs on the CPU back end and, if there is one, on the GPU.

Under TRITON_INTERPRET=1 the CPU run goes through the kernels instead, in Triton's interpreter.
"""

import os
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

from samebits.formats import packing
from samebits.ops.attention import rule as attention_rule
from samebits.ops.launch import Launch, Target
from tests.support import interpreter
from tests.support.backends import routed_to

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=20,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))))


def pytest_addoption(parser):
    parser.addoption("--rewrite-digests", action="store_true", help="Store the digests in tests/golden.")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and (INTERPRETING or not torch.cuda.is_available()):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        elif INTERPRETING and item.get_closest_marker("large"):
            item.add_marker(pytest.mark.skip(reason="not for the interpreter"))


@pytest.fixture(scope="session", autouse=True)
def _interpreter():
    if not INTERPRETING:
        yield
        return
    interpreter.install()
    # sm_80 is the target with no PDL and no FP8 instructions, neither of which the interpreter has.
    with (
        routed_to(Target(80, 8, 166912)),
        mock.patch.object(Launch, "start", interpreter.start),
        # With few lanes, a sequence short enough to interpret comes round to each of them again.
        mock.patch.object(attention_rule, "count_lanes", lambda problem: 8),
        # The packing kernels have a block for each row, which is slow here. Their own tests undo this.
        mock.patch.object(packing, "_survey_by_kernel", lambda bits, target: packing._survey_on_cpu(bits)),
    ):
        yield


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def on_kernels(device):
    """Whether ops on `device` run the kernels, which flag a bad value with NaN where the CPU raises."""
    return INTERPRETING or device.type == "cuda"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
