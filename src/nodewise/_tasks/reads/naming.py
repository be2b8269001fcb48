"""The files that a value names, and whether a file is an item's own."""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..._base.debug import swallow

PATHLESS = {int, float, bool, bytes, type(None)}

_LONGEST_PATH = 4096
# A value may hold millions of parts. After this many that name no file, the rest is taken for data.
_MOST_MISSES = 64
_MOST_PARTS = 2000
_MOST_IN_FOLDER = 1000
_SEPARATORS = re.compile(r"""[\s=,;|&<>()`'"@]+""")
# Native code reads these, so Python does not see it.
_NATIVE = re.compile(
    r".*\.(?:safetensors|parquet|arrow|feather|h5|hdf5|nc|onnx|gguf|model|bin|pth?)|tokenizer\.json"
)
_WORD = re.compile(r"[^\W_]+")


class Owner:
    """An item owns the files that it names, and those that are named after one of its values, as `liver.fq` is."""

    def __init__(self, item: Any) -> None:
        self._names: list[set[str]] = []
        self._texts: list[str] = []
        waiting = [item]
        for _ in range(_MOST_MISSES):
            if not waiting:
                break
            part = waiting.pop()
            if isinstance(part, str | os.PathLike) or type(part) is int:
                self._texts.append(str(part)[:_LONGEST_PATH])
                name = os.path.basename(self._texts[-1].rstrip("/"))
                self._names.append(_words(os.path.splitext(name)[0]))
            elif isinstance(part, tuple):
                waiting += part[:_MOST_MISSES]
            else:
                waiting += _members(part)

    def owns(self, path: str) -> bool:
        words = _words(path)
        return any(name and name <= words for name in self._names)

    def names(self, path: str) -> bool:
        return os.path.abspath(path) in map(os.path.abspath, self._texts)

    def pattern_of(self, path: str) -> str:
        """A regular expression for the same file of any item, which from `liver.bed` matches `lung.bed` too."""
        words = _words(path)
        own = set().union(*(name for name in self._names if name <= words))
        marked = _WORD.sub(lambda word: "\0" if word[0].lstrip("0") in own else word[0], path)
        return "[^/]+".join(map(re.escape, re.split(r"\0(?:[^/\0]?\0)*", marked)))


def _words(text: str) -> set[str]:
    return {word.lstrip("0") for word in _WORD.findall(text)}


def paths_in(value: Any) -> Iterator[str]:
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
            if _exists(path):
                yield path
        else:
            other_parts += 1
            waiting += _members(part)


def words_in(text: str) -> list[str]:
    """The text, and each part of it that a command could take for a path."""
    return [text, *_SEPARATORS.split(text)]


def likely_files(value: Any) -> Iterator[str]:
    """The files that a setting names: by their paths, as words of a command, or as data in a folder that it names."""
    paths = list(paths_in(value))
    if isinstance(value, str) and len(value) < _LONGEST_PATH:
        paths += [word for word in words_in(value) if word.strip("./") and _exists(word)]
    for path in dict.fromkeys(paths):
        if os.path.isfile(path):
            yield path
        elif not os.path.samefile(path, "."):
            with swallow(OSError), os.scandir(path) as entries:
                for entry in itertools.islice(entries, _MOST_IN_FOLDER):
                    if _NATIVE.fullmatch(entry.name) and entry.is_file():
                        yield entry.path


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
