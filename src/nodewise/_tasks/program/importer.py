"""Makes a worker import the user's modules from the code that the caller has sent, and not from their files."""

import marshal
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType

from ..parcel import ModuleCode

around_import: Callable[[ModuleType], AbstractContextManager[object]] = nullcontext

_wanted: Mapping[str, ModuleCode] = {}
_executed: dict[str, ModuleCode] = {}
_of_the_site: set[str] = set()  # Python had imported these at its start, as it does `sitecustomize`.


class _SentLoader(SourceFileLoader):
    def __init__(self, name: str, sent: ModuleCode) -> None:
        super().__init__(name, sent.path)
        self._sent = sent

    def get_code(self, fullname: str) -> CodeType:
        code: CodeType = marshal.loads(self._sent.code)
        return code

    def exec_module(self, module: ModuleType) -> None:
        with around_import(module):
            super().exec_module(module)
        _executed[self.name] = self._sent


class _SentFinder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        sent = _wanted.get(name)
        if sent is None:
            return None
        origin = sent.path
        folders = sent.folders
        # A node may have the package in another place, and its data and compiled modules lie there.
        own = None if os.path.exists(origin) else PathFinder.find_spec(name, path)
        if own and own.origin and folders is not None:
            origin = own.origin
            folders = list(own.submodule_search_locations or ())
        spec = ModuleSpec(name, _SentLoader(name, sent), origin=origin)
        spec.submodule_search_locations = folders
        spec.has_location = True
        return spec


def use(modules: Mapping[str, ModuleCode]) -> None:
    """A module that is here with other code is run again in place, as the caller's `reload` did."""
    global _wanted
    if modules is _wanted:
        return
    if _SentFinder not in sys.meta_path:
        sys.meta_path.insert(0, _SentFinder)
        _of_the_site.update(sys.modules)
    _wanted = modules
    for name, sent in modules.items():
        if name in sys.modules and name not in _of_the_site and not _has_run(name, sent):
            _SentLoader(name, sent).exec_module(sys.modules[name])


def _has_run(name: str, sent: ModuleCode) -> bool:
    ran = _executed.get(name)
    if ran is None or ran.path != sent.path:
        return False
    # Equal code may be written as different bytes.
    if ran.code != sent.code and marshal.loads(ran.code) != marshal.loads(sent.code):
        return False
    _executed[name] = sent
    return True
