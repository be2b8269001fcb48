"""Checkpoints at an fsspec URL, such as an S3 bucket. It has the layout of a folder, and needs no renames."""

import contextlib
import errno
import functools
import os
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from io import RawIOBase
from typing import Any

from ..._base.arguments import require, user_path
from ..._base.debug import swallow
from ..._base.errors import BadValue, NodewiseError
from ..._base.text import error_line, printable
from ..._base.waiting import polling
from . import credentials
from .disk import Disk
from .manifest import DATA_FILE, MANIFEST, UNFINISHED_FILE, FileEntry, Manifest, Name, encode, parse_name
from .store import Checksum, Chunks, Store

_PART = 32 << 20
_MOST_PARTS = 9000  # S3 takes 10,000 for one file
_LISTING_LAG = 10.0  # seconds in which a store must list a new file
# S3's codes for a conditional write that has lost, and for a server or a botocore that has no such writes.
_TAKEN = "PreconditionFailed", "ConditionalRequestConflict", "412"
_UNCONDITIONAL = "NotImplemented", "501", "ParamValidationError"


class Unreachable(NodewiseError):
    """A mirror did not answer, or refused. It is no OSError, so that it is never taken for one bad file."""


class NoBucket(Unreachable, BadValue):
    """Trying again will not mend it."""


def is_url(location: object) -> bool:
    return isinstance(location, str | os.PathLike) and bool(re.match(r"[\w+-]+://", os.fsdecode(location)))


def locate(location: Any, caller: str, *, was_literal: bool = True) -> Store:
    """The store that a user means by a path or a URL."""
    store: Store
    if not is_url(location):
        store = Disk(user_path(location, caller, was_literal=was_literal))
    elif os.fsdecode(location).startswith("file://"):
        path = os.fsdecode(location).removeprefix("file://")
        store = Disk(user_path(path, caller, was_literal=was_literal))
    else:
        store = Remote(os.fsdecode(location), caller)
    parent, _, last = str(store).rpartition("/")
    if parse_name(last):
        raise BadValue(f"{caller} was given {store}, which is one checkpoint. Give its folder, {parent}.")
    return store


class Remote(Store):
    piece = 16 << 20

    def __init__(self, url: str, caller: str) -> None:
        self._url = url.rstrip("/")
        self._protocol = url.partition("://")[0]
        self._is_s3 = self._protocol in ("s3", "s3a")
        if self._is_s3:
            if credentials.has_login(url):
                raise BadValue(
                    printable(
                        f"{caller} was given the URL {self} with a user or a password, which S3 does not take. "
                    )
                    + "Put them in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
                )
            # s3fs writes a key that begins with a slash, but never lists it.
            self._url = re.sub(r"^(s3a?://)/*([^/]+)/+", r"\1\2/", self._url)
        self._fsspec = require("fsspec", "s3", f"The URL {self}")
        if self._is_s3:
            require("s3fs", "s3", f"The URL {self}")
        try:
            if not url.partition("://")[2].strip("/"):
                raise ValueError("it has no path")
            kind = self._fsspec.get_filesystem_class(self._protocol)
        except (ValueError, ImportError) as error:
            raise BadValue(
                f"{caller} cannot use the URL {printable(credentials.shown(url))}: {error}. Give a folder, or a "
                "URL that fsspec can open, such as s3://bucket/run."
            ) from None
        self._options = {"loop": _event_loop(os.getpid())} if kind.async_impl else {}
        self._connection: tuple[Any, str] | None = None

    def __str__(self) -> str:
        return credentials.shown(self._url)

    def address(self) -> str:
        return re.sub("^s3a:", "s3:", str(self)).rstrip("/")

    def reconnect(self) -> None:
        self._connection = None

    @contextlib.contextmanager
    def _at(self, path: object) -> Iterator[tuple[Any, str]]:
        """The filesystem, and a path in it. What its library raises in this block becomes ours."""
        try:
            connection = self._connection or self._fsspec.core.url_to_fs(
                self._url, skip_instance_cache=True, use_listings_cache=False, **self._options
            )
            self._connection = connection
            filesystem, root = connection
            yield filesystem, f"{root}/{path}".rstrip("/")
        except NodewiseError:
            raise
        except Exception as error:
            ours = self._translated(error, path)
            try:
                raise ours from None
            finally:
                # The library's error may quote a secret, and journals store whole chains.
                ours.__context__ = None

    def _translated(self, error: Exception, path: object) -> Exception:
        if _code(error) == "NoSuchBucket":  # s3fs raises the same for it as for a run that has saved nothing
            return NoBucket(
                printable(f"The bucket of {self} does not exist. Check its spelling, or make it.")
            )
        if isinstance(error, FileExistsError) or _code(error) in _TAKEN:
            return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), f"{self}/{path}")
        if isinstance(error, FileNotFoundError):
            return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), f"{self}/{path}")
        self.reconnect()
        said = credentials.hidden(error_line(error), self._url, self._fsspec.config.conf)
        return Unreachable(
            f"Cannot use the mirror {self}: {printable(said[:500]).rstrip('.')}. Check its address, and the "
            "credentials on this node."
        )

    def _listing(self, folder: object) -> dict[str, int]:
        with swallow(FileNotFoundError), self._at(folder) as (filesystem, path):
            entries = {entry["name"].rstrip("/"): entry["size"] for entry in filesystem.ls(path, detail=True)}
            return {entry.rpartition("/")[2]: size for entry, size in entries.items() if entry != path}
        return {}

    def names(self, folder: str = "") -> list[str]:
        return list(self._listing(folder))

    def sizes(self, name: Name) -> dict[str, int]:
        return self._listing(name)

    def open(self, path: str, patience: float = 0) -> RawIOBase:
        def fetch(start: int, end: int) -> bytes:
            with self._at(path) as (filesystem, full):
                return bytes(filesystem.cat_file(full, start=start, end=end))

        with self._at(path) as (filesystem, full):
            return _RangeReader(filesystem.size(full), fetch)

    def put(self, path: str, data: bytes, *, new: bool) -> None:
        if not new:
            with self._at(path) as (filesystem, full):
                filesystem.pipe_file(full, data, mode="overwrite")
            return
        self._make_folder("")
        if not self._create(path, data):
            self._create_by_looking(path, data)
        # An owner that never found its own file would claim the store again and again.
        if not any(path in self.names() for _ in polling(_LISTING_LAG, 0.5)):
            raise Unreachable(
                f"Cannot use the mirror {self}: it does not list what is put there. Check its address."
            )

    def _create(self, path: str, data: bytes) -> bool:
        """Returns False if the store cannot write on the condition that a file is new."""
        with self._at(path) as (filesystem, full):
            try:
                filesystem.pipe_file(full, data, mode="create")
            except Exception as error:
                if isinstance(error, NotImplementedError) or _code(error) in _UNCONDITIONAL:
                    return False
                raise
        return True

    def _create_by_looking(self, path: str, data: bytes) -> None:
        """Two may both succeed here. But an owner reads its file again before each pass, and the loser then stops."""
        if path not in self.names():
            self.put(path, data, new=False)
            if self.get(path, len(data) + 1) == data:
                return
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), f"{self}/{path}")

    def delete(self, path: str) -> None:
        with swallow(FileNotFoundError), self._at(path) as (filesystem, full):
            filesystem.rm_file(full)

    def _make_folder(self, folder: object) -> None:
        if not self._is_s3:  # it has no folders, and s3fs would make a bucket whose name is misspelt
            with self._at(folder) as (filesystem, path):
                filesystem.makedirs(path, exist_ok=True)

    def begin(self, name: Name) -> None:
        self._make_folder(name)
        self.put(f"{name}/{UNFINISHED_FILE}", b"", new=False)

    def write(self, name: Name, file: str, chunks: Chunks, expected: FileEntry) -> None:
        with self._at(f"{name}/{file}") as (filesystem, path):
            opened = filesystem.open(path, "wb", block_size=max(_PART, expected.size // _MOST_PARTS))
            try:
                checksum = Checksum(chunks)
                for chunk in checksum:
                    opened.write(chunk)
                checksum.entry(file, expected)
                opened.close()
            except BaseException:
                with swallow(Exception):
                    opened.discard()
                with swallow(Exception):
                    opened.closed = True  # or collecting it would upload what it has
                raise

    def commit(self, manifest: Manifest) -> None:
        self.put(f"{manifest.name}/{MANIFEST}", encode(manifest), new=False)
        self.delete(f"{manifest.name}/{UNFINISHED_FILE}")

    def remove(self, name: Name) -> None:
        files = self.names(str(name))
        self.begin(name)
        for file in [MANIFEST, *filter(DATA_FILE.fullmatch, files), UNFINISHED_FILE]:
            self.delete(f"{name}/{file}")
        if not self._is_s3:
            with swallow(Exception), self._at(name) as (filesystem, path):
                filesystem.rmdir(path)


def _code(error: Exception) -> str:
    """The server's code in the error that s3fs has wrapped, or else that error's class."""
    cause = error.__cause__ or error
    response = getattr(cause, "response", None)
    if isinstance(response, dict):
        return str(response.get("Error", {}).get("Code"))
    return type(cause).__name__


class _RangeReader(RawIOBase):
    """Asks for exactly what is read. Unlike fsspec's own files, it raises our errors."""

    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._size = size
        self._fetch = fetch
        self._position = 0

    def seek(self, offset: int, whence: int = 0, /) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        end = min(self._size, self._position + min(len(buffer), 4 * Remote.piece))
        data = self._fetch(self._position, end) if end > self._position else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class _Inline(ThreadPoolExecutor):
    """Python refuses work for thread pools once it begins to exit, which is when the last copy is made."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(fn(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


@functools.cache
def _event_loop(pid: int) -> object:
    """One for each process, since a fork has no threads."""
    import asyncio

    loop = asyncio.new_event_loop()
    loop.set_default_executor(_Inline())
    threading.Thread(target=loop.run_forever, name="nodewise-remote", daemon=True).start()
    return loop
