"""The files of the user's code that ranks will import, of which a host with its own disk may have another version."""

import ast
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from .._base.debug import swallow
from .agent.bootstrap import SPAWNED, search_folder

_MOST_FILES = 300  # Their paths must fit into one argument of a command.


def files_run_by(command: Sequence[str]) -> list[Path]:
    """The script, and the modules beside it or under the working folder that it imports."""
    entries = [Path(entry).absolute() for entry in sys.path if "-packages" not in entry]
    roots = [
        Path(search_folder(list(command))),
        *(root for root in entries if root.is_relative_to(Path.cwd())),
    ]
    if command[0] == SPAWNED:  # The function's own script travels with it.
        main = getattr(sys.modules.get("__main__"), "__file__", None)
        files = list(_imported(Path(main).absolute(), roots + entries[:1])) if main else []
    elif command[0] == "-m":
        files = list(_files_of(f"{command[1]}.__main__", roots))
    else:
        files = [Path(command[0]).absolute()]
    found: list[Path] = []
    for path in files:  # The list grows.
        if path not in found and len(found) < _MOST_FILES:
            found.append(path)
            files += _imported(path, roots)
    return found


def _imported(path: Path, roots: list[Path]) -> Iterator[Path]:
    with swallow(OSError, SyntaxError, ValueError, IndexError, RecursionError):
        with warnings.catch_warnings(action="ignore"):  # The ranks will show them.
            tree = ast.parse(path.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from _files_of(alias.name, roots)
            elif isinstance(node, ast.ImportFrom):
                places = [path.parents[node.level - 1]] if node.level else roots
                for alias in node.names:
                    yield from _files_of(f"{node.module or ''}.{alias.name}".lstrip("."), places)


def _files_of(name: str, roots: list[Path]) -> Iterator[Path]:
    """Those of a module and of the packages above it. nodewise's own go by their version."""
    for base in () if name.partition(".")[0] == "nodewise" else roots:
        for part in name.split("."):
            base /= part
            yield from filter(os.path.isfile, [base / "__init__.py", Path(f"{base}.py")])
