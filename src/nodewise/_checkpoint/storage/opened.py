"""One checkpoint's files in one store, each opened once for both its check and its reading."""

import os
import resource
from io import RawIOBase

from ..._base.debug import swallow
from .manifest import Damaged, Manifest
from .store import Checksum, Store, pieces_of, retried


class OpenCheckpoint:
    """Close it when done. With `checks`, a file's data is checked before its first use."""

    def __init__(self, store: Store, manifest: Manifest, *, checks: bool = False) -> None:
        self.store = store
        self.manifest = manifest
        self._unchecked = set(manifest.files if checks else ())
        self._open: dict[str, RawIOBase] = {}
        self._most = max(8, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)

    def __str__(self) -> str:
        return f"{self.store}/{self.manifest.name}"

    def file(self, file: str, patience: float = 0) -> RawIOBase:
        if file not in self._open:
            if len(self._open) >= self._most:  # a rank that joins the shards of thousands
                self._open.popitem()[1].close()
            try:
                self._open[file] = self.store.open(f"{self.manifest.name}/{file}", patience)
            except FileNotFoundError:
                raise Damaged(f"{file} is missing") from None
        return self._open[file]

    def check(self, file: str) -> None:
        if file in self._unchecked and (flaw := self.flaw(file)):
            raise Damaged(f"{file} {flaw}")

    def flaw(self, file: str, patience: float = 0) -> str | None:
        """What is wrong with a data file, if anything."""
        try:
            flaw = retried(lambda: self._read_through(file, patience))
        except (Damaged, FileNotFoundError):
            flaw = "is missing"
        except OSError as error:
            flaw = f"cannot be read ({error.strerror})"
        if not flaw:
            self._unchecked.discard(file)
        elif file in self._open:  # a peer's copy may take its place
            self._open.pop(file).close()
        return flaw

    def _read_through(self, file: str, patience: float) -> str | None:
        opened = self.file(file, patience)
        try:
            return self._compare(file, opened)
        except OSError:
            with swallow(OSError):  # a stale descriptor stays stale
                self._open.pop(file).close()
            raise

    def _compare(self, file: str, opened: RawIOBase) -> str | None:
        entry = self.manifest.files[file]
        size = opened.seek(0, os.SEEK_END)
        if size != entry.size:
            return f"has {size} bytes, not {entry.size}"
        opened.seek(0)
        checksum = Checksum(pieces_of(opened, self.store.piece))
        for _ in checksum:
            pass
        return None if checksum.entry() == entry else "has the wrong checksum"

    def close(self) -> None:
        while self._open:
            with swallow(OSError):
                self._open.popitem()[1].close()
