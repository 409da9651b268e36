"""Where result lines go: a file that one run writes at a time, and that only ever gains whole lines."""

import contextlib
import fcntl
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal

Mode = Literal["create", "overwrite", "resume"]


class Output:
    """The file at `path`, or standard output. Nothing on disk changes before `start`."""

    def __init__(self, path: Path | None, mode: Mode = "create") -> None:
        self.name = str(path or "standard output")
        self._path, self._mode = path, mode
        self._file: BinaryIO | None = None
        self._size = 0
        if path is None:
            return
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"--output is {path}; it must be a file in a folder that exists")
        if not path.exists():
            return
        if mode == "create":
            raise ValueError(f"{path} exists; choose another --output, or pass --resume or --overwrite")
        if mode == "resume" and not path.is_file():
            raise ValueError(f"{path} is not a regular file, so it cannot be resumed")
        self._file = self._open(path, "ab")
        self._size = os.fstat(self._file.fileno()).st_size

    def earlier_lines(self) -> Iterator[bytes]:
        """The lines of the run that is being resumed, if any."""
        if self._mode == "resume" and self._path and self._file:
            with self._path.open("rb") as file:
                yield from file

    def start(self, keep: int = 0) -> None:
        """Get ready to write after the first `keep` bytes of the file."""
        if self._path is None:
            sys.stdout.flush()
            # A buffer would hold on to the rest of a line whose write failed.
            self._file = getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)
        elif self._file is None:
            try:
                self._file = self._open(self._path, "xb")
            except FileExistsError:
                raise ValueError(f"{self.name} was created by another run while this one started") from None
        elif self._path.is_file():
            # Version 0.4.0 takes no lock, so only the file's growth shows that it is still running.
            if os.fstat(self._file.fileno()).st_size != self._size:
                raise ValueError(f"{self.name} is being written by another run; wait for it, or stop it")
            self._file.truncate(keep)

    def write(self, line: bytes) -> None:
        """If the line cannot be written whole, whatever part of it reached a file is removed."""
        assert self._file is not None
        start = self._file.seek(0, os.SEEK_END) if self._file.seekable() else None
        try:
            rest = memoryview(line)
            while rest:
                rest = rest[self._file.write(rest) :]
        except BaseException as error:
            if start is not None:
                # A device such as /dev/full can seek, but cannot be truncated.
                with contextlib.suppress(OSError):
                    self._file.truncate(start)
                    self._file.seek(start)
            if not isinstance(error, OSError) or isinstance(error, BrokenPipeError):
                raise
            advice = "; the lines so far are whole, and --resume adds the rest" if self._path else ""
            raise OSError(f"cannot write to {self.name}: {error.strerror}{advice}") from error

    def is_terminal(self) -> bool:
        return self._file is not None and self._file.isatty()

    def close(self) -> None:
        if self._path and self._file:
            self._file.close()

    def _open(self, path: Path, flags: Literal["ab", "xb"]) -> BinaryIO:
        """The lock lasts until the file is closed, or the process ends in any way."""
        file = path.open(flags, buffering=0)
        try:
            if path.is_file():
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise ValueError(f"{path} is being written by another run; wait for it, or stop it") from None
        except OSError:
            # Some network file systems have no locks. There `start` still notices a file that grows.
            pass
        return file
