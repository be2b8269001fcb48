"""The journal's bytes: one append-only file of checksummed records. See docs/journal-format.md."""

import contextlib
import json
import mmap
import os
import re
import struct
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_digest

from .._errors import NodewiseError

VERSION = 1
HEADER, RESULT, FAILURE, NODE, PROGRESS, SLOW = b"HRFNPS"
DAMAGE = 0  # not stored: the reader's name for bytes that hold no valid record

_MAGIC = b"\x89NWJ"
_FRAME = struct.Struct("<8s8sQ")  # marker, checksum of the body, size of the body
# The body of a result, before its pickle: kind, key, start, seconds, node, worker.
RESULT_FIELDS = struct.Struct("<B16sdfII")
_SYNC_SECONDS = 0.4


def paths(folder: Path) -> list[Path]:
    """The folder's journals, oldest first."""
    found = [path for path in folder.iterdir() if re.fullmatch(r"run-[0-9]+\.journal", path.name)]
    return sorted(found, key=number)


def number(path: Path) -> int:
    return int(path.stem.removeprefix("run-"))


def note(kind: int, facts: dict[str, Any]) -> bytes:
    """The body of any record but a result."""
    return bytes([kind]) + json.dumps(facts).encode()


def facts(body: bytes) -> dict[str, Any]:
    loaded: dict[str, Any] = json.loads(body[1:])
    return loaded


def records(data: bytes | mmap.mmap) -> Iterator[tuple[int, int, bytes]]:
    """Each record's kind, the offset of its body, and its body. DAMAGE comes with an offset alone.

    A last record that is cut short was being written during a crash. It is dropped without a word.
    """
    at, end = 0, len(data)
    marker = _MAGIC  # and, once it is known, this file's tag: a result may hold another journal's bytes
    damaged = None
    while 0 <= at <= end - _FRAME.size:
        found, checksum, size = _FRAME.unpack_from(data, at)
        start = at + _FRAME.size
        ours = found.startswith(marker)
        if ours and 0 < size <= end - start and xxh3_64_digest(body := data[start : start + size]) == checksum:
            if damaged is not None:
                yield DAMAGE, damaged, b""
            marker, at, damaged = found, start + size, None
            yield body[0], start, body
            continue
        following = data.find(marker, at + 1)
        torn = ours and size > end - start and following < 0
        if damaged is None and not torn:
            damaged = at
        at = following
    if damaged is not None:
        yield DAMAGE, damaged, b""


def read(path: Path) -> Iterator[tuple[int, int, bytes]]:
    try:
        with path.open("rb") as file:
            if not os.fstat(file.fileno()).st_size:
                return
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                for record in records(data):
                    if record[0] == HEADER and (version := facts(record[2])["version"]) > VERSION:
                        raise NodewiseError(
                            f"{path} has format {version}, from a newer nodewise; this one reads up to "
                            f"{VERSION}. Upgrade nodewise."
                        )
                    yield record
    except OSError as error:
        raise NodewiseError(f"Cannot read {path}: {error.strerror}.") from None


class Writer:
    """Creates the file, or raises `FileExistsError`. One process writes it, which NFS needs."""

    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        self.path = path
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        self._marker = _MAGIC + os.urandom(4)
        self._error: OSError | None = None
        self._dirty = False
        self._closed = threading.Event()
        self._syncer = threading.Thread(target=self._sync_often, name="nodewise-journal", daemon=True)
        self._syncer.start()
        try:
            # Twice, so that one damaged byte cannot hide whose results these are.
            self.append([note(HEADER, {"version": VERSION, **header})] * 2)
        except NodewiseError:
            with contextlib.suppress(NodewiseError):
                self.close()
            path.unlink(missing_ok=True)
            raise

    def append(self, bodies: list[bytes]) -> None:
        pack, marker = _FRAME.pack, self._marker
        data = memoryview(b"".join([pack(marker, xxh3_64_digest(body), len(body)) + body for body in bodies]))
        try:
            while data and not self._error:
                data = data[os.write(self._file, data) :]
                self._dirty = True
        except OSError as error:
            self._error = error
        self._check()

    def close(self) -> None:
        self._closed.set()
        self._syncer.join()
        with contextlib.suppress(OSError):  # the last sync has said all that this could
            os.close(self._file)
        self._check()

    def _sync_often(self) -> None:
        # In its own thread: a sync can take longer than thousands of tasks.
        with contextlib.suppress(OSError):  # not every filesystem can sync a folder
            folder = os.open(self.path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        last = False
        while not last:
            last = self._closed.wait(_SYNC_SECONDS)
            dirty, self._dirty = self._dirty, False
            try:
                if dirty:
                    os.fsync(self._file)
            except OSError as error:
                self._error = self._error or error

    def _check(self) -> None:
        if self._error:
            raise NodewiseError(
                f"Cannot write the journal {self.path}: {self._error.strerror}. The run has stopped, and what "
                "was recorded is intact. Make room on that disk, then run it again to go on."
            )
