"""Features that rest on another library's private names, and go off where those names are missing.

Each library's private names lie in one module, which declares a `Feature` for each thing that they make possible.
A feature that is off says so once, and never changes a result.
"""

import sys
from collections.abc import Callable

from .debug import note_swallowed
from .text import warn

_declared: list["Feature"] = []


class Feature:
    def __init__(self, library: str, without: str, probe: Callable[[], object] = lambda: True) -> None:
        """`library` is a module's name, or "Python". `without` completes "..., so " with what the user loses.

        `probe` looks for the names. It runs at most once, and the feature is off if it raises or returns False.
        """
        self._library = library
        self._without = without
        self._probe = probe
        self._works: bool | None = None  # None until it is known
        self._has_warned = False
        _declared.append(self)

    def is_on(self) -> bool:
        """Ask before each use. The first answer of no comes with a warning."""
        if self._look():
            return True
        self.turn_off()
        return False

    def turn_off(self) -> None:
        """For a name that is found to be missing only when it is used."""
        self._works = False
        if not self._has_warned:
            self._has_warned = True
            warn(self._explain())

    def _look(self) -> bool:
        if self._works is None:
            try:
                self._works = self._probe() is not False
            except Exception as error:
                note_swallowed(error)
                self._works = False
        return self._works

    def _explain(self) -> str:
        return f"This version of {self._library} lacks a private name that nodewise uses, so {self._without}."


def features_that_are_off() -> list[str]:
    """A sentence for each, for `nodewise doctor`. It covers the declared features of the libraries in use."""
    in_use = [one for one in _declared if one._library == "Python" or one._library in sys.modules]
    return [one._explain() for one in in_use if not one._look()]
