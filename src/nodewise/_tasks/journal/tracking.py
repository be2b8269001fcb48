"""What a result depends on: its function's fingerprint, and the files that its item and the result name."""

import dataclasses
import functools
import itertools
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..._base import files
from ..._base.debug import swallow
from ..._base.redaction import secret_variables, secrets_in, values_in, without_secrets
from ..failures import Failure
from .keys import argument_names, function_name, unwrap
from .staleness import Fingerprint

PATHLESS = {int, float, bool, bytes, type(None)}

_LONGEST_PATH = 4096
# A value may hold millions of parts. After this many that name no file, the rest is taken for data.
_MOST_MISSES = 64
_MOST_PARTS = 2000

Stamps = dict[str, list[int]]  # It has each file's size and its time of modification.


class Tracker:
    """Tracks a Python function. `nodewise map` has a subclass for shell commands."""

    spelling = 'on_change="{}"'
    remakes_outputs = False  # If true, a missing output is made again whatever `on_change` says.

    def __init__(
        self, fn: Callable[..., Any], setup: Callable[..., Any] | None, fingerprint: Fingerprint
    ) -> None:
        self.fn = fn
        self.setup = setup
        self.fingerprint = fingerprint
        _, args, keywords = unwrap(fn)
        # Each setting has a name and a value. The values are never stored, and serve to be taken out of what is.
        self.settings: list[tuple[str, Any]] = [("", (args, keywords))]
        self.hidden: set[str] = set()  # This text is taken out whatever it looks like.

    def describe(self) -> dict[str, Any]:
        return {"name": function_name(self.fn), "given": argument_names(self.fn)}

    def redacted(self, text: str) -> str:
        """A task's error or output, without the secrets that it may quote from the settings or the variables."""
        return without_secrets(text, self._variables, self._secrets)

    def redacted_item(self, text: str) -> str:
        """An item is shown as it is, so that the user can find it, but for what is certainly a secret."""
        return without_secrets(text, self._variables)

    @functools.cached_property
    def _variables(self) -> dict[str, str]:
        return secret_variables(os.environ)

    @functools.cached_property
    def _secrets(self) -> set[str]:
        found = set(self.hidden)
        for name, value in self.settings:
            with swallow(Exception):  # A user's object may refuse to be looked into.
                found |= secrets_in(name, value) | values_in(value)
        return found

    def output_of(self, failure: Failure) -> str:
        """What the task printed."""
        return failure.output

    def inputs(self, item: Any) -> Stamps:
        return stamps(paths_in(item))

    def outputs(self, item: Any, result: Any, from_afar: bool) -> Stamps:
        """A mount may not show at once what a task `from_afar`, on another node, has written."""
        return stamps(paths_in(result, from_afar), folders=True)

    def rewritten(self, last: bool = False) -> list[str]:
        """Those of the fingerprint's files that have changed since the last call, and so are not code."""
        return []


def stamps(paths: Iterable[str], folders: bool = False) -> Stamps:
    found = {}
    for path in paths:
        try:
            about = os.stat(path)
        except (OSError, ValueError):
            continue
        if stat.S_ISREG(about.st_mode):
            found[path] = [about.st_size, about.st_mtime_ns]
        elif folders and stat.S_ISDIR(about.st_mode):
            found[path] = []
    return found


def paths_in(value: Any, from_afar: bool = False) -> Iterator[str]:
    """The paths in a value, in its containers and dataclasses too. Text counts if a file has that name."""
    waiting = [value]
    misses = 0  # This many pieces of text have named no file.
    other_parts = 0  # This many parts have been no path.
    while waiting and other_parts < _MOST_PARTS:
        part = waiting.pop()
        if isinstance(part, str):
            # A bare word is often a label. It counts only if it is the whole value, and never as a folder.
            is_bare = "/" not in part and "." not in part
            if misses >= _MOST_MISSES or (is_bare and part is not value):
                other_parts += 1
            elif _exists(part) and not (is_bare and os.path.isdir(part)):
                yield part
            else:
                other_parts += 1
                misses += 1
        elif isinstance(part, os.PathLike):
            path = os.fsdecode(part)
            if _exists(path) or (from_afar and "\0" not in path and files.exists(Path(path).absolute())):
                yield path
        else:
            other_parts += 1
            waiting += _members(part)


def _members(value: Any) -> list[Any]:
    """Those of a container or a dataclass, unless none can hold a path. The last is looked at first."""
    if not isinstance(value, tuple | list | set | frozenset | Mapping):
        if dataclasses.is_dataclass(type(value)):
            return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        return []
    members = _values(value) if isinstance(value, Mapping) else value
    if set(map(type, members)) <= PATHLESS:
        return []
    if isinstance(value, set | frozenset):
        return sorted(members, key=str)
    return list(members)[::-1]


def _values(mapping: Mapping[Any, Any]) -> Any:
    """A lazy mapping, such as a config with a missing setting, may refuse to give some of its values."""
    if isinstance(mapping, dict):
        return mapping.values()
    values = []
    for name in itertools.islice(mapping, _MOST_PARTS):
        with swallow(Exception):
            values.append(mapping[name])
    return values


def _exists(path: str) -> bool:
    try:
        return len(path) < _LONGEST_PATH and os.access(path, os.F_OK)
    except ValueError:
        return False
