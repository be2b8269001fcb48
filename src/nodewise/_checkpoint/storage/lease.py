"""The lease on a store of checkpoints. Its owner may write there, and others may read.

The lease is the highest `.owner-N` file, and its heartbeat is a count in that file.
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

from ..._base.debug import debug, note_swallowed, swallow
from ..._base.errors import NodewiseError
from ..._base.exit_hooks import at_exit
from ..._base.sockets import lost_after
from ..._base.text import printable, warn
from ..._lease import liveness, owner
from ..._lease.liveness import Sighting
from ..._lease.locks import Locks
from ..._watch import progress
from .disk import Disk
from .store import Store

_FILE = re.compile(r"\.owner-([0-9]{1,18})")
_MOST_BYTES = 4096
_BEAT_ON_DISK = 1.0  # seconds
_BEAT_AT_URL = 5.0  # Requests cost money.

_leases: "weakref.WeakValueDictionary[tuple[int, str], StoreLease]" = weakref.WeakValueDictionary()


class InUse(NodewiseError):
    """Another job that is still going saves there."""


def lease_on(store: Store) -> "StoreLease":
    """This process's one lease on a store. It is released at exit, or when nothing refers to it any more."""
    _release_at_exit(os.getpid())
    return _leases.setdefault((os.getpid(), store.address()), StoreLease(store))


@functools.cache
def _release_at_exit(pid: int) -> None:
    def release() -> None:
        for lease in list(_leases.values()):
            lease.release()

    at_exit(release)


class StoreLease:
    """Call `hold` before each write. That is how an owner that was wrongly given up finds out."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._pid = os.getpid()
        self._token = secrets.token_hex(8)
        self._number: int | None = None  # of our file, while we believe that we own the store
        self._locks: Locks | None = None
        self._turn = threading.RLock()
        self._beats = 0
        self._is_beating = False
        self._is_reachable = True

    def hold(self) -> None:
        """Make sure that this process is the owner. Raises InUse if it cannot be."""
        with self._turn:
            while True:
                numbers = [int(found[1]) for found in map(_FILE.fullmatch, self._store.names()) if found]
                last = max(numbers, default=0)
                if last == self._number and self._is_ours(last):
                    return
                self._number = None
                self._unlock()
                if numbers:
                    self._refuse_if_owned(last)
                with swallow(FileExistsError):  # Another job was quicker, so look again.
                    self._take(last + 1, numbers)

    def release(self) -> None:
        number = self._number
        self._number = None
        if not number or self._pid != os.getpid():  # In this order, as `os` may be gone when `__del__` runs.
            return
        if not self._is_reachable:
            self._unlock()
        # A beat that is stuck on a dead mount keeps its turn, and must not keep the process from ending.
        elif self._turn.acquire(timeout=lost_after()):
            try:
                self._unlock()
                with swallow(OSError, NodewiseError):
                    if self._is_ours(number):
                        self._store.delete(_name(number))
            finally:
                self._turn.release()

    def __del__(self) -> None:
        self.release()

    def _refuse_if_owned(self, number: int) -> None:
        def waiting(who: str) -> None:
            warn(
                printable(f"waiting up to {lost_after():g} s to see whether {who} still uses {self._store}.")
            )

        seen = self._look(number)
        if seen is None or (seen.owner and owner.is_me(seen.owner)):
            return
        look = functools.partial(self._look, number)
        with progress.paused:  # This wait has its own limit.
            who = liveness.live_owner(seen, look, self._file(number), lost_after(), waiting)
        if who:
            raise InUse(
                printable(f"{self._store} is in use by a job that is still going ({who}). ")
                + "Wait for it or end it, or save to another place."
            )
        debug(f"lease: taking over {self._store} from {owner.name_of(seen.owner)}")

    def _take(self, number: int, earlier: list[int]) -> None:
        self._store.put(_name(number), self._next_record(), new=True)
        self._number = number
        self._is_reachable = True
        if file := self._file(number):
            self._locks = Locks(file, self._token)
        for each in earlier:
            self._store.delete(_name(each))
        self._start_beating()

    def _unlock(self) -> None:
        if self._locks:
            self._locks.end()

    def _file(self, number: int) -> Path | None:
        return self._store.folder / _name(number) if isinstance(self._store, Disk) else None

    def _look(self, number: int) -> Sighting | None:
        try:
            data = self._store.get(_name(number), _MOST_BYTES)
        except FileNotFoundError:
            return None
        with swallow(ValueError, TypeError, RecursionError):
            return Sighting({**json.loads(data)}, data)
        return Sighting(None, data)

    def _is_ours(self, number: int) -> bool:
        seen = self._look(number)
        return bool(seen and seen.owner and seen.owner.get("token") == self._token)

    def _next_record(self) -> bytes:
        """All have one length, because each is written over the last."""
        self._beats += 1
        return json.dumps({**owner.me(), "token": self._token, "beats": f"{self._beats:012d}"}).encode()

    def _start_beating(self) -> None:
        if self._is_beating:
            return
        usual = _BEAT_ON_DISK if isinstance(self._store, Disk) else _BEAT_AT_URL
        arguments = weakref.WeakMethod(self._beat), min(usual, lost_after() / 4)
        with swallow(RuntimeError):  # Python is exiting.
            threading.Thread(target=_repeat, args=arguments, name="nodewise-lease", daemon=True).start()
            self._is_beating = True

    def _beat(self) -> None:
        with self._turn:
            number = self._number
            try:
                if number and self._is_ours(number):
                    self._store.put(_name(number), self._next_record(), new=False)
                self._is_reachable = True
            except (OSError, NodewiseError) as error:
                note_swallowed(error)
                self._is_reachable = False


def _name(number: int) -> str:
    return f".owner-{number}"


def _repeat(method: weakref.WeakMethod[Any], pause: float) -> None:
    """It keeps no reference between calls, so it ends with the method's object."""
    while True:
        time.sleep(pause)
        action = method()
        if not action:
            return
        action()
        del action
