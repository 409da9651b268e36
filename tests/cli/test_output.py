"""The output file only ever gains whole lines, from one run at a time."""

import contextlib
import os
import resource
import sys
from pathlib import Path

import pytest

from samebits.cli.output import Output

LINE = b"x" * 99 + b"\n"


@contextlib.contextmanager
def files_limited_to(size):
    """As on a full disk, a write that passes the size is cut short, and the next one fails."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.parametrize("redirected", [False, True])
def test_a_failed_write_leaves_whole_lines(tmp_path, monkeypatch, redirected):
    path = tmp_path / "out"
    with contextlib.ExitStack() as stack:
        if redirected:
            monkeypatch.setattr(sys, "stdout", stack.enter_context(path.open("w")))
        output = stack.enter_context(contextlib.closing(Output(None if redirected else path)))
        output.start()
        with pytest.raises(OSError, match=r"cannot write to .*: File too large"), files_limited_to(250):
            for _ in range(3):
                output.write(LINE)
    assert path.read_bytes() == 2 * LINE


@pytest.mark.parametrize("mode", ["overwrite", "resume"])
def test_a_file_that_another_run_writes_is_refused_until_it_ends(tmp_path, mode):
    with contextlib.closing(Output(path := tmp_path / "out")) as first:
        first.start()
        first.write(LINE)
        with pytest.raises(ValueError, match="being written by another run"):
            Output(path, mode)
    Output(path, mode).close()
    assert path.read_bytes() == LINE


def test_a_writer_that_takes_no_lock_is_noticed(tmp_path):
    (path := tmp_path / "out").write_bytes(LINE)
    with contextlib.closing(Output(path, "resume")) as output:
        path.write_bytes(2 * LINE)
        with pytest.raises(ValueError, match="being written by another run"):
            output.start(keep=len(LINE))
    assert path.read_bytes() == 2 * LINE


def test_a_file_that_appears_while_the_model_loads_is_kept(tmp_path):
    output = Output(path := tmp_path / "out", "resume")
    path.write_bytes(LINE)
    with pytest.raises(ValueError, match="created by another run"):
        output.start()
    assert path.read_bytes() == LINE


def test_a_pipe_can_be_written_but_not_resumed():
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe, open(writing):
        path = Path(f"/dev/fd/{writing}")
        with contextlib.closing(Output(path, "overwrite")) as output:
            output.start()
            output.write(LINE)
        assert pipe.readline() == LINE
        with pytest.raises(ValueError, match="not a regular file"):
            Output(path, "resume")
