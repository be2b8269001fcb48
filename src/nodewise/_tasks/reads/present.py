"""In the caller: the state that a variable, a package or a program has now, and whether a recorded use still holds."""

import functools
import os
import shutil
import sys

from xxhash import xxh3_64_digest

from ..._base.debug import swallow
from . import uses
from .findings import program_state
from .packages import Versions
from .places import Places
from .uses import ABSENT, ARGV, PRESENT


class Present:
    """It is made before any task runs, and keeps the variables and the versions of that moment."""

    def __init__(self) -> None:
        self.folder = os.getcwd()
        self.places = Places(self.folder)
        self._values = {**os.environ, ARGV: "\0".join(sys.argv[1:])}
        self._versions = Versions()
        self._which = functools.cache(shutil.which)

    def state(self, kind: str, name: str) -> bytes:
        if kind == uses.VARIABLE:
            value = self._values.get(name)
            return ABSENT if value is None else xxh3_64_digest(os.fsencode(f"{name}={value}"))
        if kind == uses.PACKAGE:
            return self._versions.of(name).encode(errors="replace")
        if kind == uses.PROGRAM:
            return program_state(self._which(name), self.places)
        if kind == uses.FOLDER:
            with swallow(OSError):
                return uses.listing(os.listdir(name))
            return ABSENT
        return uses.state_of(name, uses.stat_of(name), kind == uses.SCRIPT)

    def holds(self, kind: str, name: str, state: bytes) -> bool:
        if kind in (uses.FILE, uses.SCRIPT, uses.OUTPUT):
            return uses.is_unchanged(name, state, kind == uses.SCRIPT)
        if kind == uses.PROGRAM and state != PRESENT:
            path = self._which(name)
            return uses.is_unchanged(path, state) if path else state == ABSENT
        return self.state(kind, name) == state
