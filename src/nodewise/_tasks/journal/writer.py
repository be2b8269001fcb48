"""Appends records to one journal, and has them synced in the background."""

import os
import threading
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_digest

from ..._base import files
from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from ..._base.own_folders import file_mode
from .records import FRAME, HEADER, MAGIC, VERSION, note

_SYNC_SECONDS = 0.4


class JournalWriter:
    """Creates the file, or raises `FileExistsError`. One process writes it, which NFS needs."""

    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        self.path = path
        self.header = note(HEADER, {"version": VERSION, **header})
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, file_mode(path.parent))
        self._marker = MAGIC + os.urandom(4)
        self._error: OSError | None = None
        self._dirty = False
        self._closed = threading.Event()
        self._syncer = threading.Thread(target=self._sync_often, name="nodewise-journal", daemon=True)
        self._syncer.start()
        try:
            # It is written twice, so that one damaged byte cannot hide whose results these are.
            self.append([self.header] * 2)
        except NodewiseError:
            with swallow(NodewiseError):
                self.close()
            path.unlink(missing_ok=True)  # O_EXCL has proved that we made it.
            raise

    def append(self, bodies: list[bytes]) -> None:
        # Every task comes through here, so the loops are left to C.
        frames = map(FRAME.pack, repeat(self._marker), map(xxh3_64_digest, bodies), map(len, bodies))
        data = memoryview(b"".join(chain.from_iterable(zip(frames, bodies, strict=True))))
        try:
            while data and not self._error:
                written = os.write(self._file, data)
                data = data[written:]
                self._dirty = True
        except OSError as error:
            self._error = error
        self._check()

    def close(self) -> None:
        self._closed.set()
        self._syncer.join()
        with swallow(OSError):  # The last sync has reported any error that this could.
            os.close(self._file)
        self._check()

    def _sync_often(self) -> None:
        """It has a thread of its own, because a sync can take longer than thousands of tasks."""
        with swallow(OSError):
            files.sync(self.path.parent)
        last = False
        while not last:
            last = self._closed.wait(_SYNC_SECONDS)
            if not self._dirty:
                continue
            self._dirty = False
            try:
                os.fsync(self._file)
            except OSError as error:
                self._error = self._error or error

    def _check(self) -> None:
        if self._error:
            raise NodewiseError(
                f"Cannot write the journal {self.path}: {self._error.strerror}. The run has stopped, and what "
                "was recorded is intact. Make room on that disk, then run it again to go on."
            )
