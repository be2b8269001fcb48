"""The journal's bytes: one append-only file of checksummed records. See docs/journal-format.md."""

import contextlib
import io
import json
import os
import re
import struct
import threading
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice, repeat
from pathlib import Path
from typing import IO, Any

from xxhash import xxh3_64, xxh3_64_digest

from ..._base import files
from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from ..._base.own_folders import file_mode, refuse_foreign
from ..._base.text import printable

VERSION = 2
HEADER, TASK, REUSED, FAILURE, NODE, PROGRESS, SLOW, WORKING, CHANGED = b"HTUFNPSWC"
RESULT = ord("R")  # what format 1 has in place of TASK
DAMAGE = 0  # not stored: the reader's name for bytes that hold no valid record

_MAGIC = b"\x89NWJ"
_FRAME = struct.Struct("<8s8sQ")  # marker, checksum of the body, size of the body
# The body of a result begins with its kind, key, start, seconds, node and worker.
RESULT_FIELDS = struct.Struct("<B16sdfII")
# Format 2 adds the index, the peak memory, and the sizes of the alias and the details that precede the pickle.
TASK_FIELDS = struct.Struct("<B16sdfIIQQBI")
REUSED_FIELDS = struct.Struct("<QIQ")  # the index of an item, and the run and offset of its result
_EXTRAS, _NO_EXTRAS = slice(TASK_FIELDS.size - 5, TASK_FIELDS.size), bytes(5)  # those two sizes
_SHORTEST = {RESULT: RESULT_FIELDS.size, TASK: TASK_FIELDS.size}
_SYNC_SECONDS = 0.4
_CHUNK = 1 << 20
_LARGEST_NOTE = 64 << 20  # any record but a result is read whole, so a larger one counts as damage
_RUN_BITS = 30
_MOST_OPEN = 32

Record = tuple[int, int, bytes]
Place = int  # a run and an offset in its journal, as one number because there are millions


def place(run: int, offset: int) -> Place:
    return offset << _RUN_BITS | run


def run_of(place: Place) -> int:
    return place & ((1 << _RUN_BITS) - 1)


def offset_of(place: Place) -> int:
    return place >> _RUN_BITS


def has_extras(body: bytes) -> bool:
    """Whether a result has an alias or details."""
    return body[0] == TASK and body[_EXTRAS] != _NO_EXTRAS


def alias(body: bytes) -> bytes:
    """A result's second key, which is the one that `key=` alone gives. It is empty if there is none."""
    return body[TASK_FIELDS.size :][:16] if body[0] == TASK and body[_EXTRAS.start] else b""


def paths(folder: Path) -> list[Path]:
    """The folder's journals, oldest first. Every reader starts here, so this refuses those of a stranger."""
    refuse_foreign(folder)
    found = [path for path in folder.iterdir() if re.fullmatch(r"run-[0-9]{1,9}\.journal", path.name)]
    for path in found:
        refuse_foreign(path)  # the folder may itself be a place where everyone can write
        if path.exists() and not path.is_file():
            raise NodewiseError(
                printable(f"{path} has a journal's name, but is not a file. Move it, or use another folder.")
            )
    return sorted(found, key=number)


def path_of(folder: Path, run: int) -> Path:
    return folder / f"run-{run:04}.journal"


def number(path: Path) -> int:
    return int(path.stem.removeprefix("run-"))


def note(kind: int, facts: dict[str, Any]) -> bytes:
    """The body of any record but a result."""
    return bytes([kind]) + json.dumps(facts).encode()


def facts(body: bytes) -> dict[str, Any]:
    """What a note says. Reading a fact that it lacks gives None."""
    with swallow(ValueError, RecursionError):
        return defaultdict(lambda: None, json.loads(body[1:]) if body[1:2] == b"{" else {})
    return defaultdict(lambda: None)


def records(data: bytes | IO[bytes], at: int = 0, marker: bytes = _MAGIC) -> Iterator[Record]:
    """Each record's kind, the offset of its body, and its body. DAMAGE comes with an offset alone.

    Of a very large result only the beginning is given, so that memory stays bounded.
    A last record that is cut short was being written during a crash. It is dropped without a word.
    Once a record is found, `marker` includes the file's tag, because a result may hold another journal's bytes.
    """
    file = io.BytesIO(data) if isinstance(data, bytes) else data
    end, damaged = file.seek(0, os.SEEK_END), None
    file.seek(at)
    while 0 <= at <= end - _FRAME.size and len(frame := file.read(_FRAME.size)) == _FRAME.size:
        found, checksum, size = _FRAME.unpack(frame)
        start = at + _FRAME.size
        ours = found.startswith(marker)
        body = _body(file, size, checksum) if ours and size <= end - start else b""
        if body and size > _SHORTEST.get(body[0], 0):
            if damaged is not None:
                yield DAMAGE, damaged, b""
            marker, at, damaged = found, start + size, None
            yield body[0], start, body
            continue
        following = _seek_to(marker, file, at + 1)
        torn = ours and size > end - start and following < 0
        if damaged is None and not torn:
            damaged = at
        at = following
    if damaged is not None:
        yield DAMAGE, damaged, b""


def _body(file: IO[bytes], size: int, checksum: bytes) -> bytes:
    """Empty unless it has this checksum."""
    if size <= _CHUNK:
        return body if xxh3_64_digest(body := file.read(size)) == checksum else b""
    digest = xxh3_64(head := file.read(_CHUNK))
    if size > _LARGEST_NOTE and head[0] not in _SHORTEST:
        return b""
    for done in range(_CHUNK, size, _CHUNK):
        digest.update(file.read(min(_CHUNK, size - done)))
    if digest.digest() != checksum:
        return b""
    if head[0] in _SHORTEST:
        return head
    file.seek(-size, os.SEEK_CUR)
    return file.read(size)


def _seek_to(marker: bytes, file: IO[bytes], at: int) -> int:
    """The marker's next offset, or -1."""
    while file.seek(at) >= 0 and len(chunk := file.read(1 << 16)) >= len(marker):
        if (found := chunk.find(marker)) >= 0:
            return file.seek(at + found)
        at += len(chunk) - len(marker) + 1
    return -1


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    files.exists(path.absolute())  # another node may have just made it, or added to it
    try:
        with path.open("rb", buffering=1 << 16) as file:
            yield file
    except OSError as error:
        raise NodewiseError(f"Cannot read {path}: {error.strerror}.") from None


def read(path: Path) -> Iterator[Record]:
    with _opened(path) as file:
        for record in records(file):
            if record[0] == HEADER and (version := facts(record[2])["version"]) not in (1, VERSION):
                raise NodewiseError(
                    f"{path} has format {version!r}, from a newer nodewise; this one reads up to format "
                    f"{VERSION}. Upgrade nodewise."
                )
            yield record


def glance(path: Path) -> tuple[dict[str, Any] | None, bool, int]:
    """The header, whether the run has ended, and the file's size, without reading it all."""
    with _opened(path) as file:
        size = file.seek(0, os.SEEK_END)
        first = next((record for record in islice(records(file), 3) if record[0] == HEADER), None)
        if not first:
            return None, False, size
        file.seek(first[1] - _FRAME.size)
        tail = records(file, max(0, size - 4096), _FRAME.unpack(file.read(_FRAME.size))[0])
        return facts(first[2]), any(kind == PROGRESS and facts(body)["end"] for kind, _, body in tail), size


class Reader:
    """Reads single results from a folder's journals."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[int, IO[bytes]] = {}

    def details(self, place: Place) -> tuple[float, bytes | None]:
        """The seconds that its task took, and the JSON about its files, which format 1 lacks."""
        file = self._at(place, 0)
        head = file.read(TASK_FIELDS.size)
        if head[0] == RESULT:
            return RESULT_FIELDS.unpack_from(head)[3], None
        fields = TASK_FIELDS.unpack(head)
        return fields[3], file.read(min(fields[8] + fields[9], _LARGEST_NOTE))[fields[8] :]

    def result(self, place: Place) -> bytes:
        """Its pickle."""
        file = self._at(place, _FRAME.size)
        marker, checksum, size = _FRAME.unpack(file.read(_FRAME.size))
        # A damaged size must not be believed, so a large body is checked in pieces before it is read whole.
        is_possible = size <= _CHUNK or size <= os.fstat(file.fileno()).st_size - offset_of(place)
        body = _body(file, size, checksum) if marker.startswith(_MAGIC) and is_possible else b""
        if not body or body[0] not in _SHORTEST:
            raise NodewiseError(f"{file.name} is damaged at byte {offset_of(place)}")
        if len(body) < size:
            body = self._at(place, 0).read(size)
        extras = sum(TASK_FIELDS.unpack_from(body)[8:]) if has_extras(body) else 0
        return body[_SHORTEST[body[0]] + extras :]

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def _at(self, place: Place, before: int) -> IO[bytes]:
        if not (file := self._files.get(run := run_of(place))):
            if len(self._files) == _MOST_OPEN:
                self.close()
            file = self._files[run] = path_of(self._folder, run).open("rb")
        file.seek(offset_of(place) - before)
        return file


class Writer:
    """Creates the file, or raises `FileExistsError`. One process writes it, which NFS needs."""

    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        self.path, self.header = path, note(HEADER, {"version": VERSION, **header})
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, file_mode(path.parent))
        self._marker = _MAGIC + os.urandom(4)
        self._error: OSError | None = None
        self._dirty = False
        self._closed = threading.Event()
        self._syncer = threading.Thread(target=self._sync_often, name="nodewise-journal", daemon=True)
        self._syncer.start()
        try:
            # Twice, so that one damaged byte cannot hide whose results these are.
            self.append([self.header] * 2)
        except NodewiseError:
            with swallow(NodewiseError):
                self.close()
            path.unlink(missing_ok=True)  # O_EXCL has proved that we made it
            raise

    def append(self, bodies: list[bytes]) -> None:
        frames = map(_FRAME.pack, repeat(self._marker), map(xxh3_64_digest, bodies), map(len, bodies))
        data = memoryview(b"".join(chain.from_iterable(zip(frames, bodies, strict=True))))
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
        with swallow(OSError):  # the last sync has said all that this could
            os.close(self._file)
        self._check()

    def _sync_often(self) -> None:
        # In its own thread: a sync can take longer than thousands of tasks.
        with swallow(OSError):
            files.sync(self.path.parent)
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
