"""Gives a process the `sys.path` of the caller whose functions it runs."""

import json
import os
import site
import sys
from collections.abc import Sequence
from pathlib import PurePath

# Set in a container, or under another Python: the folders that hold the caller's own Python and its packages.
CALLERS_INSTALLATION = "NODEWISE_CALLERS_PYTHON"


def installation() -> str:
    """In the caller, the value for that variable."""
    return json.dumps([sys.prefix, sys.base_prefix, site.getusersitepackages()])


def adopted_path(entries: Sequence[str]) -> list[str]:
    """The caller's entries. Another Python takes only the caller's own code from them, and keeps its own packages."""
    folders = json.loads(os.environ.get(CALLERS_INSTALLATION) or "[]")
    if not folders:
        return list(entries)

    def is_installed(entry: str) -> bool:
        path = PurePath(entry)
        is_library = any(part.startswith("python3") for part in path.parts)
        return is_library and any(path.is_relative_to(folder) for folder in folders)

    return list(dict.fromkeys([*(entry for entry in entries if not is_installed(entry)), *sys.path]))
