"""Places where the root can say where it listens. A stale entry is harmless: nobody answers to its token."""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from .._errors import BadValue


class Entry(NamedTuple):
    names: list[str]  # the root's host name, then its addresses
    port: int
    token: str


class Board(Protocol):
    def post(self, entry: Entry) -> None: ...
    def entries(self) -> list[Entry]: ...
    def withdraw(self, entry: Entry) -> None: ...


class FolderBoard:
    """One file for each root that is waiting, so that jobs can share the folder."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._prefix = f".nodewise-meeting-{hashlib.sha256(name.encode()).hexdigest()[:16]}-"

    def __str__(self) -> str:
        return f"the folder {self._folder}"

    def post(self, entry: Entry) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / (self._prefix + entry.token[:8])).write_text(json.dumps(entry))
        except OSError as error:
            raise BadValue(
                f"The ranks are to meet in {self._folder}, but it cannot be written ({error.strerror}). "
                "Set NODEWISE_RENDEZVOUS to file://FOLDER with a writable folder that all nodes share."
            ) from None

    def entries(self) -> list[Entry]:
        found = []
        with contextlib.suppress(OSError):
            os.listdir(self._folder.parent)  # NFS may have cached that the folder is missing
        with contextlib.suppress(OSError):
            for name in os.listdir(self._folder):
                if name.startswith(self._prefix):
                    with contextlib.suppress(OSError):
                        found += parse((self._folder / name).read_bytes())
        return found

    def withdraw(self, entry: Entry) -> None:
        with contextlib.suppress(OSError):
            (self._folder / (self._prefix + entry.token[:8])).unlink()


class StoreBoard:
    """The store of a torch group that the script started itself."""

    _KEY = "nodewise/meeting"

    def __init__(self, store: Any) -> None:
        self._store = store

    def __str__(self) -> str:
        return "the store of torch's process group"

    def post(self, entry: Entry) -> None:
        self._store.set(self._KEY, json.dumps(entry))

    def entries(self) -> list[Entry]:
        return parse(self._store.get(self._KEY)) if self._store.check([self._KEY]) else []

    def withdraw(self, entry: Entry) -> None:
        with contextlib.suppress(RuntimeError):  # its server may have gone with a failed rank
            self._store.set(self._KEY, "")


def parse(data: bytes) -> list[Entry]:
    """One entry, or none if it is half written or damaged."""
    with contextlib.suppress(ValueError, TypeError):
        names, port, token = json.loads(data)
        if names and isinstance(names, list) and isinstance(port, int) and 0 < port < 65536:
            return [Entry([str(name) for name in names], port, str(token))]
    return []
