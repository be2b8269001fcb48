"""In the caller: the state that a variable, a package or a program has now, and whether a recorded use still holds."""

import functools
import os
import shutil
import sys
from typing import NamedTuple

from xxhash import xxh3_64_digest

from ..._base.debug import swallow
from . import uses
from .findings import program_state
from .packages import Versions
from .places import Places
from .uses import ABSENT, ARGV, PRESENT


class Surroundings(NamedTuple):
    """What a caller has given its tasks, apart from files."""

    folder: str
    variables: dict[str, bytes]  # These are their states, and not their values.
    packages: set[str]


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

    def surroundings(self) -> Surroundings:
        variables = {name: self.state(uses.VARIABLE, name) for name in self._values}
        return Surroundings(self.folder, variables, self._versions.installed())

    def holds_since(self, then: Surroundings, kind: str, name: str, state: bytes) -> bool:
        """For a use as a worker reports it, in which a variable or a package has no state yet."""
        if kind == uses.VARIABLE:
            return self.state(kind, name) == then.variables.get(name, ABSENT)
        if kind == uses.PACKAGE:
            return then.packages.issuperset(self._versions.of(name).split())
        if kind in (uses.UNWATCHED, uses.BYPRODUCT):
            return True
        return self.holds(uses.AS_RECORDED.get(kind, kind), name, state)

    def holds(self, kind: str, name: str, state: bytes) -> bool:
        if kind in (uses.FILE, uses.SCRIPT, uses.OUTPUT):
            return uses.is_unchanged(name, state, kind == uses.SCRIPT)
        if kind == uses.PROGRAM and state != PRESENT:
            path = self._which(name)
            return uses.is_unchanged(path, state) if path else state == ABSENT
        return self.state(kind, name) == state
