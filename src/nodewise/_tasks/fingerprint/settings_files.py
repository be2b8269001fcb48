"""The settings files from which a program may have taken values. Nobody saw it read them, so we go by their names."""

import ast
import glob
import itertools
import os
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
_MOST_BYTES = 1 << 20


def digests(texts: dict[str, Source]) -> dict[str, str]:
    """Of those that these sources or the command line name, by their paths. What the program writes is left out."""
    words = {word for text in texts.values() for word in text.words()}
    names = {word for word in words if word.endswith((*_FORMATS, ".txt"))}
    names |= {word.rpartition("=")[2] for word in sys.argv[1:] if word.endswith(_FORMATS)}
    if "load_dotenv" in words:
        names.add(".env")
    names -= {word for text in texts.values() for word in _written(text)}
    paths = set()
    for base in {os.getcwd(), *map(os.path.dirname, texts)}:
        paths |= {os.path.join(base, name) for name in names}
        for folder in words & _FOLDERS:
            inside = glob.iglob(os.path.join(glob.escape(base), folder, "**"), recursive=True)
            paths |= {path for path in itertools.islice(inside, _MOST_FILES) if path.endswith(_FORMATS)}
    found = {}
    for path in sorted(filter(os.path.isfile, paths))[:_MOST_FILES]:
        with swallow(OSError), open(path, "rb") as file:
            found[os.path.abspath(path)] = xxh3_64_hexdigest(file.read(_MOST_BYTES))
    return found


def _written(text: Source) -> set[str]:
    """The words in the paths that it writes to, and in the variables that hold such a path."""
    nodes = list(text.nodes())
    words = words_in([path for node in nodes if isinstance(node, ast.Call) for path in _targets(node)])
    for node in reversed(nodes):
        if isinstance(node, ast.Assign) and words & words_in(node.targets):
            value = words_in([node.value])
            if value.isdisjoint(
                _READERS
            ):  # Otherwise the variable holds a file's contents, and not its path.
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
