"""Lets one live job at a time write to a store. The others may read.

The owner is whoever made the highest `.owner-N` file. It locks that file, and changes a count in it, as signs of life.
One that was wrongly given up finds its successor's file before its next write, and stops.
"""

import functools
import json
import os
import re
import secrets
import threading
import time
import weakref
from pathlib import Path
from typing import Any

from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from ..._base.exit_hooks import at_exit
from ..._base.presence import Presence
from ..._base.sockets import lost_after
from ..._base.text import printable, warn
from ..._base.waiting import polling
from ..._schedulers.slurm import owner
from .disk import Disk
from .store import Store

_FILE = re.compile(r"\.owner-([0-9]{1,18})")
_MOST_BYTES = 4096

_claims: "weakref.WeakValueDictionary[tuple[int, str], Claim]" = weakref.WeakValueDictionary()


class InUse(NodewiseError):
    """Another job that is still going saves there."""


def claim_on(store: Store) -> "Claim":
    """This process's one claim on a store. It is released at exit, or when nothing refers to it any more."""
    _release_at_exit(os.getpid())
    place = os.path.realpath(store.folder) if isinstance(store, Disk) else str(store)
    return _claims.setdefault((os.getpid(), place), Claim(store))


@functools.cache
def _release_at_exit(pid: int) -> None:
    def release() -> None:
        for claim in list(_claims.values()):
            claim.release()

    at_exit(release)


class Claim:
    def __init__(self, store: Store) -> None:
        self._store, self._pid, self._token = store, os.getpid(), secrets.token_hex(8)
        self._number: int | None = None
        self._presence: Presence | None = None
        self._lock = threading.RLock()
        self._beats, self._is_beating, self._is_reachable = 0, False, True

    def hold(self) -> None:
        """Make sure that this process is the owner. Raises InUse if it cannot be."""
        with self._lock:
            while True:
                numbers = [int(found[1]) for found in map(_FILE.fullmatch, self._store.names()) if found]
                last = max(numbers, default=0)
                if last == self._number and self._read(last).get("token") == self._token:
                    return
                self._number = None
                self._end_presence()
                if numbers and (who := self._live_owner(last)):
                    raise InUse(
                        printable(f"{self._store} is in use by a job that is still going ({who}). ")
                        + "Wait for it or end it, or save to another place."
                    )
                with swallow(FileExistsError):  # another job was quicker, so look again
                    self._store.put(f".owner-{last + 1}", self._record(), new=True)
                    self._number, self._is_reachable = last + 1, True
                    if file := self._file(last + 1):
                        self._presence = Presence(file)
                    for number in numbers:
                        self._store.delete(f".owner-{number}")
                    self._start_beating()

    def release(self) -> None:
        number, self._number = self._number, None
        if not number or self._pid != os.getpid():  # in this order: `os` may be gone when `__del__` runs
            return
        # A beat that is stuck on a dead mount holds the lock, and must not keep the process from ending.
        if self._is_reachable and self._lock.acquire(timeout=lost_after()):
            try:
                self._end_presence()
                with swallow(OSError, NodewiseError):
                    if self._read(number).get("token") == self._token:
                        self._store.delete(f".owner-{number}")
            finally:
                self._lock.release()
        elif not self._is_reachable:
            self._end_presence()

    def __del__(self) -> None:
        self.release()

    def _file(self, number: int) -> Path | None:
        return self._store.folder / f".owner-{number}" if isinstance(self._store, Disk) else None

    def _end_presence(self) -> None:
        if self._presence:
            self._presence.end()

    def _live_owner(self, number: int) -> str | None:
        record = self._read(number)
        who = owner.name_of(record) if record else "another process"
        if owner.is_me(record):
            return None
        if (alive := owner.is_alive(record, self._file(number))) is not None:
            return who if alive else None
        patience = lost_after() if record else 1  # without a record, its maker may be about to write it
        if record:
            warn(printable(f"waiting up to {patience:g} s to see whether {who} still uses {self._store}."))
        for _ in polling(patience, 0.25):
            if (now := self._read(number)) != record:
                return owner.name_of(now) if now else None
        return None

    def _read(self, number: int) -> dict[str, Any]:
        with swallow(FileNotFoundError, ValueError, TypeError, RecursionError):
            return {**json.loads(self._store.get(f".owner-{number}", _MOST_BYTES))}
        return {}

    def _record(self) -> bytes:
        self._beats += 1
        return json.dumps({**owner.me(), "token": self._token, "beats": f"{self._beats:012d}"}).encode()

    def _start_beating(self) -> None:
        pause = min(1 if isinstance(self._store, Disk) else 5, lost_after() / 4)  # requests cost money
        if not self._is_beating:
            with swallow(RuntimeError):  # Python is exiting
                arguments = weakref.WeakMethod(self._beat), pause
                threading.Thread(target=_repeat, args=arguments, name="nodewise-claim", daemon=True).start()
                self._is_beating = True

    def _beat(self) -> None:
        with self._lock:
            try:
                if (number := self._number) and self._read(number).get("token") == self._token:
                    self._store.put(f".owner-{number}", self._record(), new=False)
                self._is_reachable = True
            except (OSError, NodewiseError):
                self._is_reachable = False


def _repeat(method: weakref.WeakMethod[Any], pause: float) -> None:
    while True:
        time.sleep(pause)
        if not (action := method()):
            return
        action()
        del action
