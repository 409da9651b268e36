import pytest
import torch

from samebits.bench import host
from tests.support.offline import listing_variants

pytestmark = pytest.mark.large


def test_every_case_reaches_a_kernel():
    for name, call in host.cases(torch.device("cpu")).items():
        with listing_variants(90) as variants:
            call()
        assert variants, name


@pytest.mark.gpu
def test_a_profiler_hears_of_every_launch():
    call = host.cases(torch.device("cuda"))["attention"]
    assert [host.count_kernels(call) for _ in range(3)] == [2, 2, 2]
