"""What a command prints: in memory while it is small, and otherwise in a file that the caller can read.

Workers import this, so what only the caller needs is imported late.
"""

import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from ..._base import files
from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from ..._base.text import byte_size, printable

Printed = bytes | Path

IN_MEMORY = 8 << 20
MOST = 2 << 30
# From a node that cannot see the caller's folder, the output travels as a message, and so must be smaller.
MOST_UNSHARED = 256 << 20
_END = 4000
_FOR_THIS_RUN = ".partial"  # A file that no journal names has this ending.
_RUN = r"(?P<table>[0-9a-f]{12})-(?P<pid>[0-9]{1,7})-[0-9a-f]{12}"
_OWN_FOLDER = re.compile(rf"\.nodewise-{_RUN}-\w+")
_OWN_FILE = re.compile(rf"{_RUN}-[0-9a-f]{{12}}\.partial")
# After this many seconds with no change, a run that we cannot see is taken to be over.
_ABANDONED = 30 * 86400
_ADVICE = "Have it write to a file instead, as with --output and > {out}."


class Spill(NamedTuple):
    """Where one run's large outputs go. The caller makes `top`, so a worker that sees it shares it."""

    top: Path
    is_recorded: bool  # If true, `top` is the resume folder.
    run: str  # This run's names begin with it.

    @classmethod
    def make(cls, resume: Path | None, on_many_nodes: bool) -> "Spill":
        import tempfile

        run = f"{_process_table()}-{os.getpid()}-{os.urandom(6).hex()}"
        if resume:
            for file in [] if _has_lasting_jobs(resume) else _left_behind(resume / "printed", _OWN_FILE):
                with swallow(OSError):
                    file.unlink()
            return cls(resume, True, run)
        # Other nodes share the working folder, and seldom the temporary one.
        parent = os.getcwd() if on_many_nodes and os.access(".", os.W_OK) else None
        try:
            top = Path(tempfile.mkdtemp(prefix=f".nodewise-{run}-", dir=parent))
        except OSError:
            # A run that prints little needs no disk, so it gets a folder that no worker will find.
            return cls(Path(os.devnull, run), False, run)
        for folder in _left_behind(top.parent, _OWN_FOLDER):
            if folder != top:
                shutil.rmtree(folder, ignore_errors=True)
        return cls(top, False, run)

    @property
    def folder(self) -> Path:
        return self.top / "printed"

    def clear(self) -> None:
        """Removes this run's files, but for those that are recorded results."""
        if not self.is_recorded:
            shutil.rmtree(self.top, ignore_errors=True)
            return
        if _has_lasting_jobs(self.top):
            return
        for name in files.names_in(self.folder):
            if name.startswith(self.run) and name.endswith(_FOR_THIS_RUN):
                with swallow(OSError):
                    os.unlink(self.folder / name)


def _has_lasting_jobs(resume: Path) -> bool:
    """Their commands may be printing, though the process that started them is gone."""
    from ..journal import driver_folder

    return os.path.exists(driver_folder.place(resume) / driver_folder.WORKERS)


def _process_table() -> str:
    """The same for processes that see each other's ids."""
    import hashlib

    try:
        facts = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return os.urandom(6).hex()
    return hashlib.sha256(facts.encode()).hexdigest()[:12]


def _left_behind(parent: Path, pattern: re.Pattern[str]) -> list[Path]:
    """What this user's killed runs did not remove."""
    found = []
    with swallow(OSError):
        for run in filter(None, map(pattern.fullmatch, os.listdir(parent))):
            with swallow(OSError):
                path = parent / run[0]
                if path.lstat().st_uid == os.geteuid() and _is_over(run, path):
                    found.append(path)
    return found


def _is_over(run: re.Match[str], path: Path) -> bool:
    if run["table"] == _process_table():
        return not os.path.exists(f"/proc/{run['pid']}")
    last_change = max(part.lstat().st_mtime for part in (path, *path.glob("printed")))
    return time.time() - last_change > _ABANDONED


class Capture:
    """One command's standard output. Closing removes its file, unless that was kept or lent."""

    def __init__(self, spill: Spill | None) -> None:
        self.end = b""
        self._spill = spill
        self._held = bytearray()
        self._size = 0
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
        path = Path(self._file.name)
        self._file = None
        return path

    def close(self) -> None:
        if self._file:
            with swallow(OSError):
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
    files.exists(path)  # Another node may have just made it.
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
