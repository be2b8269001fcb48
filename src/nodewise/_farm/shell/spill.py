"""What a command prints: in memory while it is small, and otherwise in a file that the caller can read."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from ..._base import files
from ..._base.errors import NodewiseError
from ..._base.text import byte_size, printable

Printed = bytes | Path

IN_MEMORY, MOST = 8 << 20, 2 << 30
MOST_UNSHARED = 256 << 20  # on a node that cannot see the caller's folder, from which it travels as a message
_END = 4000
_FOR_THIS_RUN = ".partial"  # the ending of a file that no journal names
_ADVICE = "Have it write to a file instead, as with --output and > {out}."


class Spill(NamedTuple):
    """Where one run's large outputs go. The caller makes `top`, so a worker that sees it shares it."""

    top: Path
    is_recorded: bool  # `top` is the resume folder
    run: str  # the beginning of this run's names

    @classmethod
    def make(cls, resume: Path | None, on_many_nodes: bool) -> "Spill":
        import tempfile

        run = os.urandom(6).hex()
        if resume:
            return cls(resume, True, run)
        # Other nodes share the working folder, and seldom the temporary one.
        parent = os.getcwd() if on_many_nodes and os.access(".", os.W_OK) else None
        try:
            return cls(Path(tempfile.mkdtemp(prefix=".nodewise-", dir=parent)), False, run)
        except OSError:  # no worker will find this folder, so a run that prints little needs no disk
            return cls(Path(os.devnull, run), False, run)

    @property
    def folder(self) -> Path:
        return self.top / "printed"

    def clear(self) -> None:
        """Removes this run's files, but for those that are recorded results."""
        if not self.is_recorded:
            shutil.rmtree(self.top, ignore_errors=True)
            return
        for name in files.names_in(self.folder):
            if name.startswith(self.run) and name.endswith(_FOR_THIS_RUN):
                with contextlib.suppress(OSError):
                    os.unlink(self.folder / name)


class Capture:
    """One command's standard output. Closing removes its file, unless that was kept or lent."""

    def __init__(self, spill: Spill | None) -> None:
        self.end = b""
        self._spill, self._held, self._size = spill, bytearray(), 0
        self._file: IO[bytes] | None = None
        self._most = MOST

    def add(self, data: bytes) -> None:
        was_small = self._size <= IN_MEMORY
        self._size += len(data)
        self.end = (self.end + data[-_END:])[-_END:]
        if self._size > self._most:
            where = "" if self._file else " on a node that shares no folder with the caller"
            raise NodewiseError(
                f"the command printed over {byte_size(self._most)}, which is the limit{where}, and was ended. {_ADVICE}"
            )
        self._held += data
        try:
            if was_small and self._size > IN_MEMORY:
                self._open()
            if self._file:
                self._file.write(self._held)
                self._held.clear()
        except OSError as error:
            raise self._cannot_write(error) from None

    def keep(self) -> Printed:
        """For a command that has succeeded."""
        if not self._file or not self._spill or not self._spill.is_recorded:
            return self.lend()
        draft = Path(self._file.name)
        self.lend()
        files.sync(draft)
        return draft.rename(draft.with_suffix(".out"))

    def lend(self) -> Printed:
        """The output, to be printed once."""
        if not self._file:
            return bytes(self._held)
        try:
            self._file.close()
        except OSError as error:
            raise self._cannot_write(error) from None
        path, self._file = Path(self._file.name), None
        return path

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()
            Path(self._file.name).unlink(missing_ok=True)

    def _open(self) -> None:
        spill = self._spill
        if not spill or not files.exists(spill.top):
            self._most = MOST_UNSHARED
            return
        files.make_folder(spill.folder)
        self._file = (spill.folder / f"{spill.run}-{os.urandom(6).hex()}{_FOR_THIS_RUN}").open("xb")

    def _cannot_write(self, error: OSError) -> NodewiseError:
        assert self._spill
        return NodewiseError(
            printable(
                f"cannot keep what the command prints in {self._spill.top}: {error.strerror}. {_ADVICE}"
            )
        )


def read_back(path: Path) -> Iterator[bytes]:
    """The file's contents, in pieces. It is then removed, unless it is a recorded result."""
    files.exists(path)  # another node may have just made it
    try:
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                yield chunk
    except OSError as error:
        raise NodewiseError(
            printable(f"Cannot read what a command printed, in {path}: {error.strerror}. Run the map again.")
        ) from None
    if path.suffix == _FOR_THIS_RUN:
        path.unlink(missing_ok=True)
