"""Installed packages: which ones a task uses, and their versions."""

import functools
import os
import re
import sys

from ..._base.debug import swallow

_INSTALLED = re.compile(r"(.*/(?:site|dist)-packages)/([A-Za-z]\w*)(?:/|\.(?:py|.*so)$)")
_METADATA = re.compile(r"([^-]+)-([^-]+).*\.(?:dist|egg)-info")
# nodewise itself imports these, so whether a worker has loaded one says nothing of its task.
_OWN_NEEDS = {"nodewise", "chardet", "click", "cloudpickle", "msgspec", "psutil", "rich", "tblib", "xxhash"}


def package_of(path: str) -> str | None:
    """The top-level name under which this file is installed. One of another environment comes with its folder."""
    found = _INSTALLED.match(path)
    if not found or found[2] in _OWN_NEEDS or found[2] == "sitecustomize":
        return None
    return found[2] if found[1] in sys.path else f"{found[1]}/{found[2]}"


def imported() -> set[str]:
    """The packages that this process has imported."""
    names = set()
    for name, module in list(sys.modules.items()):
        if "." not in name:
            with swallow(AttributeError, TypeError):  # An attribute would wake a module that loads lazily.
                namespace = object.__getattribute__(module, "__dict__")
                path = namespace.get("__file__") or f"{next(iter(namespace.get('__path__', ())), '')}/"
                names.add(package_of(path))
    return {name for name in names if name}


class Versions:
    """As they were when this was made, which is before any task has run."""

    def __init__(self) -> None:
        self._folders = [folder for folder in sys.path if folder.endswith("-packages")]
        self._listed = functools.cache(_metadata_folders)
        self._providers = functools.cache(self._read_providers)
        for folder in self._folders:
            self._listed(folder)

    def of(self, package: str) -> str:
        """It is empty if the package is not installed."""
        other_folder, _, name = package.rpartition("/")
        for folder in [other_folder] if other_folder else self._folders:
            # Most packages are imported under their own name, which spares us reading every list of files.
            entry = self._listed(folder).get(name.lower())
            entries = [entry] if entry else self._providers(folder).get(name)
            if entries:
                return " ".join(sorted(entry.rpartition(".")[0] for entry in entries))
        return ""

    def installed(self) -> set[str]:
        """Each distribution with its version, as in `of`."""
        entries = [entry for folder in self._folders for entry in self._listed(folder).values()]
        return {entry.rpartition(".")[0] for entry in entries}

    def _read_providers(self, folder: str) -> dict[str, set[str]]:
        providers: dict[str, set[str]] = {}
        for entry in self._listed(folder).values():
            for listing in "top_level.txt", "RECORD":
                with swallow(OSError), open(os.path.join(folder, entry, listing), errors="replace") as file:
                    for name in set(re.findall(r"^\w+", file.read(), re.MULTILINE)):
                        providers.setdefault(name, set()).add(entry)
                    break
        return providers


def _metadata_folders(folder: str) -> dict[str, str]:
    with swallow(OSError):
        matches = filter(None, map(_METADATA.fullmatch, sorted(os.listdir(folder))))
        return {match[1].lower(): match[0] for match in matches}
    return {}
