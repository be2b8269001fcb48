"""The code of the user's modules, as the caller has it."""

import dis
import functools
import io
import linecache
import marshal
import os
import re
import sys
import traceback
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType
from typing import Any

from ..._base.debug import swallow
from ..._base.libraries import is_library_file
from ..fingerprint import source
from ..parcel import ModuleCode

_UNREADABLE = OSError, ImportError, SyntaxError, ValueError, RecursionError


class UserModule:
    """One import of a module. Its file is read once, so later edits do not count until the caller reloads it."""

    def __init__(self, spec: ModuleSpec, code: CodeType) -> None:
        self.spec = spec
        self.code = code
        folders = spec.submodule_search_locations
        self.sent = ModuleCode(
            str(spec.origin), marshal.dumps(code), None if folders is None else list(folders)
        )

    @functools.cached_property
    def functions(self) -> frozenset[CodeType]:
        """A function of the caller's is not among them if the file was edited between its import and our reading."""
        return frozenset(source.nested(self.code))


class _Loaded:
    """The user's modules in `sys.modules`. An executor asks at every call, so it looks again only after a change."""

    def __init__(self) -> None:
        self._modules: dict[str, UserModule] = {}
        self._seen: tuple[int, str] = (0, "")

    def __call__(self) -> dict[str, UserModule]:
        names = list(sys.modules)
        seen = len(names), names[-1]
        is_same = all(_spec_of(name) is module.spec for name, module in self._modules.items())
        if seen != self._seen or not is_same:
            self._modules = dict(self._look(names))
            self._seen = seen
        return self._modules

    def _look(self, names: list[str]) -> Iterator[tuple[str, UserModule]]:
        for name in names:
            spec = _spec_of(name)
            known = self._modules.get(name)
            if known and known.spec is spec:
                yield name, known
            elif spec and spec.name == name and _is_users_source(spec):
                yield name, UserModule(spec, _code_of_loaded(spec))


loaded = _Loaded()


def _spec_of(name: str) -> ModuleSpec | None:
    """`importlib.reload` gives a module a new one. Asking a lazy module for an attribute would load it."""
    try:
        spec = object.__getattribute__(sys.modules[name], "__spec__")
    except (KeyError, AttributeError):
        return None
    return spec if isinstance(spec, ModuleSpec) else None


def _is_users_source(spec: ModuleSpec) -> bool:
    if not isinstance(spec.loader, SourceFileLoader) or not spec.origin or is_library_file(spec.origin):
        return False
    depth = spec.name.count(".") + (spec.submodule_search_locations is not None)
    return not _holds_installed_packages(os.path.normpath(os.path.join(spec.origin, *[".."] * (depth + 1))))


@functools.cache
def _holds_installed_packages(folder: str) -> bool:
    """As one that `pip install --target` has filled does, whatever its name."""
    with swallow(OSError):
        return any(name.endswith(".dist-info") for name in os.listdir(folder))
    return False


def _code_of_loaded(spec: Any) -> CodeType:
    """A file that is gone, or is in the midst of an edit, gives an empty module. The caller's values then fill it."""
    with swallow(*_UNREADABLE):
        code: CodeType = spec.loader.get_code(spec.name)
        return code
    return compile("", spec.origin, "exec")


def being_imported() -> set[str]:
    """The modules whose top level has led to this call. A worker that imported one would make the call again."""
    frames = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>"]
    return {str(frame.f_globals.get("__name__")) for frame in frames}


def not_yet_imported(name: str) -> UserModule | None:
    """A module that only tasks import. Nothing is run, because it may be too heavy for the caller."""
    parent, _, last = name.rpartition(".")
    folders: list[str] = []
    if parent:
        package = _spec_of(parent) or _search(parent)
        folders = list((package and package.submodule_search_locations) or ())
    spec = source.find_spec(last, folders, is_top_level=not parent)
    if spec is None:
        return None
    spec.name = name
    if not _is_users_source(spec):
        return None
    with swallow(*_UNREADABLE), io.open_code(str(spec.origin)) as file:
        return UserModule(spec, _compiled(file.read(), spec.origin))
    return None


def _search(name: str) -> ModuleSpec | None:
    spec = None
    for depth, part in enumerate(name.split(".")):
        folders: list[str] = list(spec.submodule_search_locations or ()) if spec else []
        spec = source.find_spec(part, folders, is_top_level=depth == 0)
    return spec


@functools.lru_cache(256)
def _compiled(text: bytes, path: str) -> CodeType:
    return compile(text, path, "exec", dont_inherit=True)


def script_text() -> str:
    script = sys.modules["__main__"]
    if getattr(script, "__file__", None):
        return "".join(linecache.getlines(str(script.__file__)))
    # A notebook keeps its cells as `In`, and `python -c` has its code on the command line.
    return "\n".join([*map(str, getattr(script, "In", ())), *sys.orig_argv])


def is_replaced_by_script(module: str, name: str) -> bool:
    """Whether the script assigns this global, as in `lib.DB = ...`, or calls a function of the module that does."""
    script = vars(sys.modules["__main__"])
    spellings = [module, *(alias for alias, value in list(script.items()) if value is sys.modules[module])]
    patterns = [rf"{re.escape(f'{spelling}.{name}')}\s*=(?!=)" for spelling in spellings]
    for function in loaded()[module].code.co_consts:
        if isinstance(function, CodeType) and stores(function, "STORE_GLOBAL", name):
            patterns += [rf"{re.escape(f'{spelling}.{function.co_name}')}\(" for spelling in spellings]
            if script.get(function.co_name) is vars(sys.modules[module]).get(function.co_name):
                patterns.append(rf"{re.escape(function.co_name)}\(")
    return bool(re.search(rf"(?m)^[^#\n]*(?<![\w.])(?:{'|'.join(patterns)})", script_text()))


def stores(code: CodeType, operation: str, name: str) -> bool:
    steps = (step for inner in source.nested(code) for step in dis.get_instructions(inner))
    return any(step.opname == operation and step.argval == name for step in steps)


def assigns(code: CodeType, name: str) -> bool:
    """Whether it may give this global a value or an entry, as one that fills a cache does."""
    if name not in source.names_in(code):
        return False
    steps = [step for inner in source.nested(code) for step in dis.get_instructions(inner)]
    own = [step for step in steps if step.argval == name and step.opname.endswith("_GLOBAL")]
    # In `name[key] = value`, the load and the store begin at the same place in the source.
    entries = {_start(step) for step in steps if step.opname == "STORE_SUBSCR"}
    return any(step.opname == "STORE_GLOBAL" or _start(step) in entries for step in own)


def _start(step: dis.Instruction) -> tuple[int | None, int | None] | None:
    return (step.positions.lineno, step.positions.col_offset) if step.positions else None
