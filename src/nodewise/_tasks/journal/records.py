"""The journal's bytes: one append-only file of checksummed records. See docs/developers/journal-format.md."""

import contextlib
import io
import json
import os
import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from xxhash import xxh3_64, xxh3_64_digest

from ..._base import files
from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from ..._base.own_folders import refuse_foreign
from ..._base.text import printable

VERSION = 3
HEADER, TASK, REUSED, FAILURE, NODE, PROGRESS, SLOW, WORKING, CHANGED = b"HTUFNPSWC"
USES, SHARED, ACCEPTED, ITEMS, LISTED, GROWN, TRIED = b"IMAELGY"  # These are new in format 3.
RESULT = ord("R")  # Format 1 has this in place of TASK.
DAMAGE = 0  # It is never stored. The reader gives this kind to bytes that hold no valid record.

KEY_SIZE = 16
KEY = slice(1, 1 + KEY_SIZE)  # A result's body has its key here.

MAGIC = b"\x89NWJ"
# Each record begins with the marker, the checksum of its body and the size of its body.
FRAME = struct.Struct("<8s8sQ")
# The body of a result begins with its kind, key, start, seconds, node and worker.
RESULT_FIELDS = struct.Struct("<B16sdfII")
# Format 2 adds the index, the peak memory, and the sizes of the alias and the details that precede the pickle.
TASK_FIELDS = struct.Struct("<B16sdfIIQQBI")
# An entry of REUSED has the index of an item, and the run and the offset of its result.
REUSED_FIELDS = struct.Struct("<QIQ")
_INDEX = slice(RESULT_FIELDS.size, RESULT_FIELDS.size + 8)
EXTRA_SIZES = slice(TASK_FIELDS.size - 5, TASK_FIELDS.size)
_NO_EXTRAS = bytes(5)
_HEAD_SIZES = {RESULT: RESULT_FIELDS.size, TASK: TASK_FIELDS.size, ACCEPTED: TASK_FIELDS.size}
_CHUNK = 1 << 20
_LARGEST_NOTE = 64 << 20  # Any record but a result is read whole, so a larger one counts as damage.
_TAIL = 4096  # A run's last record lies within this many bytes of the end.
_RUN_BITS = 30
_RUN_MASK = (1 << _RUN_BITS) - 1
# The end of a frame and the head of a task, of which only the three sizes are taken.
_SIZE_AND_HEAD = struct.Struct(f"<Q{TASK_FIELDS.size - 5}xBI")
_MOST_OPEN = 32

Record = tuple[int, int, bytes]
Place = int  # It holds a run and an offset in that run's journal, as one number because there are millions.


class ResultHead(NamedTuple):
    """The fields with which the body of a result begins."""

    kind: int
    key: bytes
    start: float
    seconds: float
    node: int
    worker: int
    # Format 1 lacks the rest.
    index: int | None = None  # type: ignore[assignment]
    peak_memory: int = 0
    alias_size: int = 0
    details_size: int = 0

    @property
    def pickle_offset(self) -> int:
        return _HEAD_SIZES[self.kind] + self.alias_size + self.details_size


def head_of(body: bytes) -> ResultHead:
    fields = RESULT_FIELDS if body[0] == RESULT else TASK_FIELDS
    return ResultHead(*fields.unpack_from(body))


def place(run: int, offset: int) -> Place:
    return offset << _RUN_BITS | run


def run_of(place: Place) -> int:
    return place & _RUN_MASK


def offset_of(place: Place) -> int:
    return place >> _RUN_BITS


def reused_entries(places: list[Place]) -> list[bytes]:
    """The entries of REUSED for a list whose items all have these results."""
    runs = map(_RUN_MASK.__and__, places)
    offsets = map(_RUN_BITS.__rrshift__, places)
    return list(map(REUSED_FIELDS.pack, range(len(places)), runs, offsets))


def index_of(body: bytes) -> int:
    """The index of a result's item, in a record of the kind TASK."""
    return int.from_bytes(body[_INDEX], "little")


def has_extras(body: bytes) -> bool:
    """Whether a result has an alias or details."""
    return body[0] != RESULT and body[EXTRA_SIZES] != _NO_EXTRAS


def alias(body: bytes) -> bytes:
    """A result's second key, which is the one that `key=` alone gives. It is empty if there is none."""
    return body[TASK_FIELDS.size : TASK_FIELDS.size + head_of(body).alias_size]


def paths(folder: Path) -> list[Path]:
    """The folder's journals, oldest first. Every reader starts here, so this refuses those of a stranger."""
    refuse_foreign(folder)
    found = [path for path in folder.iterdir() if re.fullmatch(r"run-[0-9]{1,9}\.journal", path.name)]
    for path in found:
        refuse_foreign(path)  # The folder may itself be a place where everyone can write.
        if path.exists() and not path.is_file():
            raise NodewiseError(
                printable(f"{path} has a journal's name, but is not a file. Move it, or use another folder.")
            )
    return sorted(found, key=number)


def path_of(folder: Path, run: int) -> Path:
    return folder / f"run-{run:04}.journal"


def cancel_mark(journal: Path) -> Path:
    """A file with this name ends the run that writes that journal."""
    return journal.with_suffix(".cancel")


def number(path: Path) -> int:
    return int(path.stem.removeprefix("run-"))


def note(kind: int, facts: dict[str, Any]) -> bytes:
    """The body of any record but a result."""
    return bytes([kind]) + json.dumps(facts).encode()


def facts(body: bytes) -> dict[str, Any]:
    """What a note says. Reading a fact that it lacks gives None."""
    said = {}
    if body[1:2] == b"{":
        with swallow(ValueError, RecursionError):
            said = json.loads(body[1:])
    return defaultdict(lambda: None, said)


def records(data: bytes | IO[bytes], at: int = 0, marker: bytes = MAGIC) -> Iterator[Record]:
    """Each record's kind, the offset of its body, and its body. DAMAGE comes with an offset alone.

    Of a very large result only the beginning is given, so that memory stays bounded.
    A last record that is cut short was being written during a crash. It is dropped without a word.
    Once a record is found, `marker` includes the file's tag, because a result may hold another journal's bytes.
    """
    file = io.BytesIO(data) if isinstance(data, bytes) else data
    end = file.seek(0, os.SEEK_END)
    damaged_at = None
    file.seek(at)
    while 0 <= at <= end - FRAME.size:
        frame = file.read(FRAME.size)
        if len(frame) < FRAME.size:
            break
        found, checksum, size = FRAME.unpack(frame)
        start = at + FRAME.size
        is_marked = found.startswith(marker)
        fits = size <= end - start
        if is_marked and size <= _CHUNK:  # Nearly every record is, so this spares it a call.
            body = file.read(size)
            if xxh3_64_digest(body) != checksum:
                body = b""
        else:
            body = _body(file, size, checksum) if is_marked and fits else b""
        if body and size > _HEAD_SIZES.get(body[0], 0):
            if damaged_at is not None:
                yield DAMAGE, damaged_at, b""
                damaged_at = None
            marker = found
            at = start + size
            yield body[0], start, body
            continue
        following = _seek_to(marker, file, at + 1)
        is_torn = is_marked and not fits and following < 0
        if damaged_at is None and not is_torn:
            damaged_at = at
        at = following
    if damaged_at is not None:
        yield DAMAGE, damaged_at, b""


def _body(file: IO[bytes], size: int, checksum: bytes) -> bytes:
    """Empty unless it has this checksum. Of a large result it is only the beginning."""
    if size <= _CHUNK:
        body = file.read(size)
        return body if xxh3_64_digest(body) == checksum else b""
    beginning = file.read(_CHUNK)
    is_result = beginning[0] in _HEAD_SIZES
    if size > _LARGEST_NOTE and not is_result:
        return b""
    digest = xxh3_64(beginning)
    for done in range(_CHUNK, size, _CHUNK):
        digest.update(file.read(min(_CHUNK, size - done)))
    if digest.digest() != checksum:
        return b""
    if is_result:
        return beginning
    file.seek(-size, os.SEEK_CUR)
    return file.read(size)


def _seek_to(marker: bytes, file: IO[bytes], at: int) -> int:
    """The marker's next offset, or -1."""
    while True:
        file.seek(at)
        chunk = file.read(1 << 16)
        if len(chunk) < len(marker):
            return -1
        found = chunk.find(marker)
        if found >= 0:
            return file.seek(at + found)
        # The chunks overlap, because a marker may lie across the end of one.
        at += len(chunk) - len(marker) + 1


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    files.exists(path.absolute())  # Another node may have just made it, or added to it.
    try:
        with path.open("rb", buffering=1 << 16) as file:
            yield file
    except OSError as error:
        raise NodewiseError(f"Cannot read {path}: {error.strerror}.") from None


def read(path: Path) -> Iterator[Record]:
    with _opened(path) as file:
        for record in records(file):
            kind, _, body = record
            if kind == HEADER:
                _check_version(path, facts(body)["version"])
            yield record


def _check_version(path: Path, version: object) -> None:
    if version not in (1, 2, VERSION):
        raise NodewiseError(
            f"{path} has format {version!r}, from a newer nodewise; this one reads up to format "
            f"{VERSION}. Upgrade nodewise."
        )


def glance(path: Path) -> tuple[dict[str, Any] | None, bool, int]:
    """The header, whether the run has ended, and the file's size, without reading it all."""
    header, end, size = _glance(path)
    return header, bool(end), size


def end_of(path: Path) -> str | None:
    """The word for how the run has ended, if it lived to say so."""
    return _glance(path)[1]


def _glance(path: Path) -> tuple[dict[str, Any] | None, str | None, int]:
    with _opened(path) as file:
        size = file.seek(0, os.SEEK_END)
        for kind, offset, body in islice(records(file), 3):
            if kind == HEADER:
                file.seek(offset - FRAME.size)
                marker, _, _ = FRAME.unpack(file.read(FRAME.size))
                return facts(body), _end(file, size, marker), size
        return None, None, size


def _end(file: IO[bytes], size: int, marker: bytes) -> str | None:
    tail = records(file, max(0, size - _TAIL), marker)
    return next(filter(None, (facts(body)["end"] for kind, _, body in tail if kind == PROGRESS)), None)


class JournalReader:
    """Reads single results from a folder's journals."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[int, IO[bytes]] = {}

    def details(self, place: Place) -> tuple[float, bytes | None]:
        """The seconds that its task took, and the details of what it used, which format 1 lacks."""
        file = self._at(place, 0)
        head = head_of(file.read(TASK_FIELDS.size))
        if head.kind == RESULT:
            return head.seconds, None
        extras = file.read(min(head.alias_size + head.details_size, _LARGEST_NOTE))
        return head.seconds, extras[head.alias_size :]

    def head(self, place: Place) -> ResultHead:
        return head_of(self._at(place, 0).read(TASK_FIELDS.size))

    def note(self, place: Place) -> dict[str, Any]:
        """What a note says that `read` has found there."""
        file = self._at(place, FRAME.size)
        _, _, size = FRAME.unpack(file.read(FRAME.size))
        return facts(file.read(min(size, _LARGEST_NOTE)))

    def result(self, place: Place) -> bytes:
        """Its pickle."""
        file = self._at(place, FRAME.size)
        frame = file.read(FRAME.size).ljust(FRAME.size)  # The file may have been cut.
        marker, checksum, size = FRAME.unpack(frame)
        # A damaged size must not be believed, so a large body is checked in pieces before it is read whole.
        is_possible = size <= _CHUNK or size <= os.fstat(file.fileno()).st_size - offset_of(place)
        body = _body(file, size, checksum) if marker.startswith(MAGIC) and is_possible else b""
        if not body or body[0] not in _HEAD_SIZES:
            raise NodewiseError(f"{file.name} is damaged at byte {offset_of(place)}")
        if len(body) < size:
            body = self._at(place, 0).read(size)
        if has_extras(body):
            return body[head_of(body).pickle_offset :]
        return body[_HEAD_SIZES[body[0]] :]

    def results(self, places: Iterable[Place]) -> Iterator[bytes]:
        """`result` for each, in half the time. These places come from `read`, which has just checked their records."""
        run = None
        for place in places:
            if place & _RUN_MASK != run:
                run = place & _RUN_MASK
                file = self._at(place, 0)
            file.seek((place >> _RUN_BITS) - _SIZE_AND_HEAD.size + TASK_FIELDS.size)
            head = file.read(_SIZE_AND_HEAD.size)
            if head[8] == TASK:
                size, alias_size, details_size = _SIZE_AND_HEAD.unpack(head)
                yield file.read(size - TASK_FIELDS.size)[alias_size + details_size :]
            else:
                yield self.result(place)

    def original(self, accepted: Place) -> Place:
        """Where the result lies to which a record of the kind ACCEPTED points."""
        _, run, offset = REUSED_FIELDS.unpack(self.result(accepted))
        return place(run, offset)

    def close(self) -> None:
        for file in self._files.values():
            file.close()
        self._files.clear()

    def _at(self, place: Place, before: int) -> IO[bytes]:
        """The open journal, positioned this many bytes before the body of that result."""
        run = run_of(place)
        if run not in self._files:
            if len(self._files) == _MOST_OPEN:
                self.close()
            self._files[run] = path_of(self._folder, run).open("rb")
        file = self._files[run]
        file.seek(offset_of(place) - before)
        return file
