"""The settings files from which a program may have taken values. Nobody saw it read them, so we go by their names."""

import ast
import glob
import itertools
import os
import re
import sys
from collections.abc import Iterator

from xxhash import xxh3_64_hexdigest

from ..._base.debug import swallow
from .source import Source, words_in

_FORMATS = ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".env", ".gin"
_FOLDERS = {"conf", "config", "configs", "settings"}
_WRITERS = {"write_text", "write_bytes", "to_json", "FileHandler", "basicConfig"}
_READERS = {"open", "load", "safe_load", "read_text", "read_bytes"}
_MOST_FILES = 300
_MOST_FOLDERS = 100
_MOST_BYTES = 1 << 20
_LARGEST_UNNAMED = 64 << 10


def digests(texts: dict[str, Source]) -> dict[str, str]:
    """Of those that these sources, their variables or the command line name. What the program writes is left out."""
    words = {word for text in texts.values() for word in text.words()}
    written = {word for text in texts.values() for word in _written(text)}
    given = {word.rpartition("=")[2] for word in sys.argv[1:]}
    given |= {value for name, value in os.environ.copy().items() if name in words}
    names = {word for word in words if word.endswith((*_FORMATS, ".txt"))}
    names |= {word for word in given if word.endswith(_FORMATS)}
    if "load_dotenv" in words:
        names.add(".env")
    names -= written
    bases = [os.getcwd(), *map(os.path.dirname, texts)]
    paths = set()
    for base in set(bases):
        paths |= {os.path.join(base, name) for name in names}
        for folder in words & _FOLDERS:
            inside = glob.iglob(os.path.join(glob.escape(base), folder, "**"), recursive=True)
            paths |= {path for path in itertools.islice(inside, _MOST_FILES) if path.endswith(_FORMATS)}
    existing = sorted(filter(os.path.isfile, paths))
    # A name that leads to no file is the end of a path that is put together at run time, as in f"{model}.yaml".
    ends = {
        re.split(r"[/}]|%\w", name)[-1]
        for name in names
        if name.endswith(_FORMATS) and not any(os.path.join(base, name) in existing for base in bases)
    }
    if ends:
        folders = [*sorted(filter(os.path.isdir, given | {word for word in words if len(word) > 1})), *bases]
        outputs = tuple(word for word in written if word.endswith(_FORMATS))
        existing += [path for path in _ending_in(tuple(ends), folders) if not path.endswith(outputs)]
    found = {}
    for path in existing[:_MOST_FILES]:
        with swallow(OSError), open(path, "rb") as file:
            found[os.path.abspath(path)] = xxh3_64_hexdigest(file.read(_MOST_BYTES))
    return found


def _ending_in(ends: tuple[str, ...], folders: list[str]) -> Iterator[str]:
    """The small files of such names in and below these folders, the nearest first. Large folders hold data."""
    waiting = list(dict.fromkeys(map(os.path.abspath, folders)))
    for folder in itertools.islice(waiting, _MOST_FOLDERS):  # The list grows.
        with swallow(OSError), os.scandir(folder) as listing:
            entries = list(itertools.islice(listing, _MOST_FILES + 1))
            if len(entries) > _MOST_FILES:
                continue
            for entry in sorted(entries, key=lambda entry: entry.name):
                if entry.is_dir(follow_symlinks=False):
                    if not entry.name.startswith((".", "__")) and entry.path not in waiting:
                        waiting.append(entry.path)
                elif (
                    entry.name.endswith(ends) and entry.is_file() and entry.stat().st_size <= _LARGEST_UNNAMED
                ):
                    yield entry.path


def _written(text: Source) -> set[str]:
    """The words in the paths that it writes to, and in the variables that hold such a path."""
    nodes = list(text.nodes())
    words = words_in([path for node in nodes if isinstance(node, ast.Call) for path in _targets(node)])
    for node in reversed(nodes):
        if isinstance(node, ast.Assign) and words & words_in(node.targets):
            value = words_in([node.value])
            # Otherwise the variable holds a file's contents, and not its path.
            if value.isdisjoint(_READERS):
                words |= value
    return words


def _targets(call: ast.Call) -> Iterator[ast.expr]:
    """The parts of a call that may name a file which it writes."""
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    modes = {
        each.value.strip("bt+")
        for each in arguments
        if isinstance(each, ast.Constant) and type(each.value) is str
    }
    if name in _WRITERS or (name == "open" and modes & {"w", "a", "x"}):
        is_of_path = name.startswith("write_") or (name == "open" and isinstance(call.func, ast.Attribute))
        yield from [call.func] if is_of_path else arguments
