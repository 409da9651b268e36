"""Training on two ranks, which talk over gloo on the loopback interface."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.talker import save_talker

pytestmark = pytest.mark.large


def run_ranks(check, folder):
    shared = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    # accelerate wants an address, though the ranks have met through a file by then.
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    ranks, logs = [], [folder / f"rank{rank}.log" for rank in range(2)]
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, "-m", "tests.integrations.ranks", check, str(folder), str(rank)]
            environment = os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            with log.open("w") as file:
                root = Path(__file__).parents[2]
                ranks.append(subprocess.Popen(command, cwd=root, env=environment, stdout=file, stderr=file))
        codes = [rank.wait(600) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert codes == [0, 0], "\n".join(log.read_text()[-4000:] for log in logs)


def test_ddp_and_fsdp2_keep_the_bits_and_average_the_gradients(tmp_path):
    pytest.importorskip("peft")
    run_ranks("wrappers", tmp_path)


@pytest.mark.slow
def test_grpo_with_fsdp2(tmp_path):
    pytest.importorskip("trl")
    save_talker(tmp_path / "model")
    run_ranks("grpo", tmp_path)
