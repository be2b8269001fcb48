"""A place that holds checkpoints, and how to read one. `disk` and `remote` are the two kinds."""

import abc
import errno
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from io import RawIOBase
from typing import TypeVar

import xxhash

from .catalog import Catalog, Found
from .manifest import (
    DATA_FILE,
    MANIFEST,
    MAX_MANIFEST_BYTES,
    UNFINISHED_FILE,
    Damaged,
    FileEntry,
    Manifest,
    Name,
    NewerFormat,
    decode,
    parse_name,
)

T = TypeVar("T")
Chunks = Iterable[bytes | memoryview]

PIECE = 1 << 20  # read or sent at a time
_PASSING = errno.EIO, errno.ESTALE  # what Lustre gives after an eviction, and NFS after its server's restart
_PAUSES = 0.1, 0.5, 2.0  # seconds before each further try
_EMPTY = Found("unfinished", "its folder is empty")


class Unreadable(Damaged):
    """The disk would not give a file, which may well be whole."""


class Store(abc.ABC):
    """Paths are relative to it, and `str` of it is for messages."""

    piece = PIECE

    @abc.abstractmethod
    def address(self) -> str:
        """The same for all the spellings that we can tell to be of one place. It holds no secret."""

    @abc.abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """What a folder holds; nothing if it is absent."""

    @abc.abstractmethod
    def sizes(self, name: Name) -> dict[str, int]:
        """The size of each file that a checkpoint has here."""

    @abc.abstractmethod
    def open(self, path: str, patience: float = 0) -> RawIOBase:
        """With `patience`, another node has seen the file, and it may take that long to show here."""

    @abc.abstractmethod
    def put(self, path: str, data: bytes, *, new: bool) -> None:
        """Write a small file: one that must be `new`, or else over one of the same length."""

    @abc.abstractmethod
    def delete(self, path: str) -> None: ...

    @abc.abstractmethod
    def begin(self, name: Name) -> None:
        """Mark a checkpoint as unfinished, unless it is committed. Many ranks may, at once."""

    @abc.abstractmethod
    def write(self, name: Name, file: str, chunks: Chunks, expected: FileEntry) -> None:
        """Raises Damaged if the bytes are not those `expected`."""

    @abc.abstractmethod
    def commit(self, manifest: Manifest) -> None: ...

    @abc.abstractmethod
    def remove(self, name: Name) -> None:
        """Delete a checkpoint's own files. If this is cut short, what is left counts as unfinished."""

    def get(self, path: str, most: int) -> bytes:
        with self.open(path) as file:
            size = file.seek(0, 2)
            file.seek(0)
            return file.read(min(size, most)) or b""

    def survey(self, manifests: dict[Name, Manifest] | None = None, known: Catalog | None = None) -> Catalog:
        """Every checkpoint, newest first. The manifests that it reads are added to `manifests`.

        One that is `known` is not read again, and counts as long as its folder is listed.
        """
        known = known or {}
        catalog: Catalog = {}
        for name in sorted(filter(None, map(parse_name, self.names())), reverse=True):
            if found := known.get(name) or self._inspect(name, manifests):
                catalog[name] = found
        # A crash leaves at most one empty folder. Several are what the purge of a scratch filesystem leaves.
        empty = [name for name, found in catalog.items() if found is _EMPTY]
        if len(empty) > 1:
            catalog.update(dict.fromkeys(empty, Found("damaged", _EMPTY.problem)))
        return catalog

    def _inspect(self, name: Name, manifests: dict[Name, Manifest] | None) -> Found | None:
        try:
            files = retried(partial(self.names, str(name)))
        except NotADirectoryError:
            return None
        if not files:
            return _EMPTY
        if MANIFEST not in files:
            if UNFINISHED_FILE in files:
                return Found("unfinished")
            has_data = any(map(DATA_FILE.fullmatch, files))
            return Found("damaged", f"{MANIFEST} is missing") if has_data else None
        try:
            manifest = self.manifest(name)
        except NewerFormat as error:
            return Found("newer", str(error))
        except Unreadable as error:
            return Found("unreadable", str(error))
        except Damaged as error:  # a store that cannot rename may show a manifest that is half written
            return Found("unfinished") if UNFINISHED_FILE in files else Found("damaged", str(error))
        if manifests is not None:
            manifests[name] = manifest
        return Found.of(manifest)

    def manifest(self, name: Name) -> Manifest:
        try:
            manifest = decode(retried(partial(self.get, f"{name}/{MANIFEST}", MAX_MANIFEST_BYTES + 1)))
        except OSError as error:
            raise Unreadable(f"{MANIFEST} cannot be read ({error.strerror})") from None
        if manifest.name != name:
            raise Damaged(f"{MANIFEST} belongs to {manifest.name}")
        return manifest

    def missing_or_cut(self, manifest: Manifest) -> list[str]:
        """A checkpoint's files that are absent here, or of the wrong size."""
        sizes = self.sizes(manifest.name)
        return [file for file, entry in manifest.files.items() if sizes.get(file) != entry.size]

    def chunks(self, name: Name, file: str) -> Generator[memoryview, None, None]:
        with self.open(f"{name}/{file}") as opened:
            yield from pieces_of(opened, self.piece)


def retried(read: Callable[[], T]) -> T:
    """One passing error must not make a checkpoint count as damaged. `read` has to open its file afresh."""
    for pause in _PAUSES:
        try:
            return read()
        except OSError as error:
            if error.errno not in _PASSING:
                raise
        time.sleep(pause)
    return read()


def pieces_of(file: RawIOBase, size: int = PIECE) -> Iterator[memoryview]:
    """The rest of a file. Each piece is valid until the next is asked for."""
    buffer = memoryview(bytearray(size))
    while count := file.readinto(buffer):
        yield buffer[:count]


class Checksum:
    """Iterate over it for the chunks, and it adds them up."""

    def __init__(self, chunks: Chunks) -> None:
        self.size = 0
        self._chunks = chunks
        self._digest = xxhash.xxh3_128()

    def __iter__(self) -> Iterator[bytes | memoryview]:
        for chunk in self._chunks:
            self._digest.update(chunk)
            yield chunk
            self.size += len(chunk)

    def entry(self, file: str = "", expected: FileEntry | None = None) -> FileEntry:
        entry = FileEntry(self.size, self._digest.hexdigest())
        if expected not in (None, entry):
            raise Damaged(f"{file} arrived cut short or with the wrong checksum")
        return entry
