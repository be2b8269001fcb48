"""The caller's program in a worker. Pickles that the caller makes name the functions at the end of this module.

A worker imports the user's modules from the code that it was sent, and then puts the caller's value in the place of
each of its own that differs. So what cannot be pickled, such as a lock or a connection, comes from the import.
"""

import importlib
import marshal
import os
import pickle
import sys
from collections import ChainMap
from collections.abc import Callable
from functools import partial, reduce
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from ..._base.python_internals import give_to_children
from .. import library_settings, script_classes
from ..parcel import MISSING, Address, Parcel, Value, find, put, put_into, spelled, step_into
from . import importer, state
from .generators import KEY_SIZE, Seeds

# A call or an item carries a module's value only if its pickle has at most this many bytes.
SMALL = 256 << 10

_MOST_NAMESPACES = 32
_SCRIPT = "__main__"  # The address of a script's global is this, and then its name as a key.


class Lacking(NamedTuple):
    """A call's answer when it needs large values that were not sent with it."""

    addresses: list[Address]


class ValuesDiffer(NodewiseError):
    def __init__(self, addresses: list[Address]) -> None:
        super().__init__(
            f"{spelled(addresses[0])} is not what importing its module makes it, and it is too large to send or "
            "cannot be pickled. Make it in setup=, or write it to a file that the tasks read."
        )
        self.addresses = addresses

    def __reduce__(self) -> tuple[Any, ...]:
        return NodewiseError, self.args


class Program:
    """One work's part of a worker. An executor's worker has several, and changes between them."""

    def __init__(self, parcel: Parcel, has_gpus: bool = False) -> None:
        self.parcel = parcel
        self.seeds = Seeds(has_gpus)
        # Each pickle has its own copy of the script's globals. These are those of the work and of its running call.
        self.namespaces: list[dict[str, Any]] = []
        self.classes: list[type] = []
        # `setup` has made these, and no later pickle undoes that.
        self.filled: list[tuple[Address, Any]] = []
        self.latest = parcel
        self._addresses: dict[Address, None] = {}
        self._put_aside: list[tuple[Address, Any]] = []

    def use_code(self, parcel: Parcel) -> None:
        self.latest = parcel
        for name, value in parcel.variables:
            if value is None:
                os.environb.pop(name, None)
            else:
                os.environb[name] = value
        if parcel is self.parcel or not parcel.modules:
            importer.use(self.parcel.modules)
        else:
            importer.use(ChainMap(parcel.modules, self.parcel.modules))

    def open(self, parcel: Parcel) -> Any:
        """Load the work's own parcel, or that of one of its calls or items."""
        self.use_code(parcel)
        if parcel.values:
            _Overlay(parcel.values, _filled_in_modules(self)).apply()
            self._addresses |= {address: None for value in parcel.values for address in value.addresses}
        if parcel.subclasses:
            pickle.loads(parcel.subclasses)
        content = pickle.loads(parcel.content)
        library_settings.use(parcel.settings)  # This comes after the imports, which may choose others.
        if parcel.may_start_processes:
            give_to_children("nodewise", _ForChildren())
        return content

    def prepare(self, fn: Callable[..., Any], setup: Callable[[], Any] | None) -> Callable[..., Any]:
        """Run `setup`, and note what it has changed. Returns the function of a task."""
        if setup:
            before = [(address, state.picture(holder)) for address, holder in self._holders(self.parcel)]
            fn = partial(fn, setup())
            self.filled = [
                change for address, picture in before for change in state.changes(picture, address)
            ]
        self.find_generators(self.parcel, fn)
        if setup or self.parcel.values:
            self.seeds.add_libraries()
        if not self.parcel.may_start_processes:  # Only they would need the pickles again.
            self.parcel = self.latest = _without_large_pickles(self.parcel)
        return fn

    def find_generators(self, parcel: Parcel, content: Any) -> None:
        if not parcel.draws:
            return
        self.seeds.use(parcel.draws)
        roots = [content, *(value for _, value in self.filled)]
        for namespace in self.namespaces:
            roots += [value for name, value in namespace.items() if not name.startswith("__")]
        roots += [member for kind in self.classes for member in vars(kind).values()]
        roots += [find(value.addresses[0]) for value in parcel.values if value.addresses[0][0] in sys.modules]
        self.seeds.add(roots)

    def _holders(self, parcel: Parcel) -> list[tuple[Address, Any]]:
        holders: list[tuple[Address, Any]] = [((_SCRIPT,), namespace) for namespace in self.namespaces]
        return holders + [(address, find(address)) for address in parcel.holders if address[0] in sys.modules]

    def traces(self, parcel: Parcel) -> state.Traces:
        shared = [find(address) for address in parcel.holders if address[0] in sys.modules]
        return state.Traces([*shared, *self.classes])

    def leave(self) -> None:
        self._put_aside = [
            (address, find(address)) for address in self._addresses if address[0] in sys.modules
        ]

    def enter(self) -> None:
        """Bring back the code and the values that it had before another work's turn."""
        self.use_code(self.parcel)
        library_settings.use(self.parcel.settings)
        for address, value in self._put_aside:
            if value is not MISSING:
                put(address, value)
        self._put_aside = []


_programs: dict[int, Program] = {}
_current: Program | None = None
_overlays: list["_Overlay"] = []  # The one that is being applied is the last.


def current() -> Program:
    assert _current is not None
    return _current


def begin(number: int, parcel: Parcel, has_gpus: bool = False) -> Program:
    """Make a new work the current one."""
    if parcel.python != sys.version_info[:2]:
        if parcel.holders:
            major, minor = parcel.python
            raise NodewiseError(
                f"it runs Python {sys.version.split()[0]}, but the caller's code is for {major}.{minor}"
            )
        parcel = parcel._replace(modules={})
    if not _programs:
        vars(sys.modules[_SCRIPT])["__getattr__"] = _script_attribute
        importer.around_import = lambda module: current().seeds.importing(module)
    _programs[number] = Program(parcel, has_gpus)
    return switch_to(number)


def switch_to(number: int) -> Program:
    global _current
    script_classes.switch_to(number)
    program = _programs[number]
    if program is not _current:
        if _current:
            _current.leave()
        _current = program
        program.enter()
    return program


def seed_task(item: bytes) -> None:
    """`item` is the pickle that has just been loaded. If its task can draw, the pickle ends with the task's key."""
    if _current and _current.seeds.is_active:
        _current.seeds.begin_task(item[-KEY_SIZE:])


def forget(number: int) -> None:
    if _programs[number] is _current:
        switch_to(min(_programs.keys() - {number}, default=number))
    del _programs[number]
    script_classes.forget(number)


def _without_large_pickles(parcel: Parcel) -> Parcel:
    content = parcel.content if len(parcel.content) <= SMALL else pickle.dumps(None)
    return parcel._replace(
        content=content, values=[each for each in parcel.values if len(each.data or b"") <= SMALL]
    )


def _filled_in_modules(program: Program) -> list[tuple[Address, Any]]:
    """An executor's own `setup` has served all its works."""
    filled = program.filled
    if program is not _programs.get(0, program):
        filled = _programs[0].filled + filled
    return [(address, value) for address, value in filled if address[0] != _SCRIPT]


class _Overlay:
    """Puts the caller's values in place. One that another refers to goes first."""

    def __init__(self, values: list[Value], filled: list[tuple[Address, Any]]) -> None:
        self._waiting = {address: value for value in values for address in value.addresses}
        self._filled = filled
        self._differing: list[Address] = []
        self._absent: set[str] = set()

    def apply(self) -> None:
        _overlays.append(self)
        try:
            for address in list(self._waiting):
                self.settle(address)
        finally:
            _overlays.pop()
        for address, value in self._filled:
            put(address, value)
        if self._differing:
            raise ValuesDiffer(self._differing)

    def settle(self, address: Address) -> None:
        value = self._waiting.get(address)
        if value is None:
            return
        for each in value.addresses:
            self._waiting.pop(each, None)
        addresses = [each for each in value.addresses if self._is_wanted(each)]
        if not addresses:
            return
        chosen = self._choose(value, addresses)
        if chosen is not MISSING:
            for each in addresses:
                put(each, chosen)

    def _is_wanted(self, address: Address) -> bool:
        """A module that cannot be imported here is no fault until the task needs it, and then that says why."""
        if any(address[: len(filled)] == filled for filled, _ in self._filled):
            return False
        if address[0] not in sys.modules and address[0] not in self._absent:
            self._absent.add(address[0])
            with swallow(Exception):
                importlib.import_module(address[0])
        return address[0] in sys.modules

    def _choose(self, value: Value, addresses: list[Address]) -> Any:
        first = addresses[0]
        # What `setup` has put into a value may be large, and it is put there again afterwards.
        holds_filled = any(filled[: len(first)] == first for filled, _ in self._filled)
        own = find(first)
        if value.replaced_kind and (holds_filled or type(own).__qualname__ != value.replaced_kind):
            return MISSING  # A task cannot take a placeholder such as None for the caller's connection.
        if value.digest is not None and own is not MISSING and not (holds_filled and value.data):
            from .digests import digest_of

            if holds_filled or digest_of(own) == value.digest:
                return own
        if value.data is None:
            self._differing.append(first)
            return MISSING
        try:
            return pickle.loads(value.data)
        except Exception as error:
            error.add_note(f"That was the caller's value of {spelled(first)}.")
            raise


def _script_attribute(name: str) -> Any:
    """Pickle looks for the script's functions and classes in `__main__`, as when a task gives one to a pool."""
    for namespace in reversed(current().namespaces):
        if name in namespace and not name.startswith("__"):
            return namespace[name]
    for kind in reversed(current().classes):
        if kind.__qualname__ == name:
            return kind
    raise AttributeError(f"module '__main__' has no attribute {name!r}")


class _ForChildren:
    """Travels with each process that a task spawns, which has neither the script nor the caller's values."""

    def __reduce__(self) -> tuple[Any, ...]:
        program = current()
        return _begin_in_child, (program.parcel, program.latest)


def _begin_in_child(parcel: Parcel, latest: Parcel) -> _ForChildren:
    program = begin(0, parcel)
    with swallow(Exception):  # The child may need none of it.
        program.open(parcel)
        if latest is not parcel:
            program.open(latest)
    return _ForChildren()


def with_script(value: Any, functions: list[FunctionType], classes: list[type]) -> Any:
    """Ends a pickle that holds parts of the script. All its functions share one copy of the script's globals."""
    if _current is None:
        return value
    _current.classes += [kind for kind in classes if kind not in _current.classes]
    if not functions:
        return value
    namespace = functions[0].__globals__
    _current.namespaces.append(namespace)
    for function in functions:
        if function.__qualname__.isidentifier():
            namespace.setdefault(function.__qualname__, function)
    for (module, *steps), filled in _current.filled:
        if module == _SCRIPT:
            put_into(reduce(step_into, steps[:-1], namespace), steps[-1], filled)
    return value


def with_parcel(parcel: Parcel, is_shared: bool) -> Any:
    """A class or a function among a map's items, which may reach more than the map's function does."""
    program = _current
    if program is None:  # This is no worker.
        return pickle.loads(parcel.content)
    content = program.open(parcel)
    if is_shared:
        program.find_generators(parcel, content)
    elif parcel.draws:
        program.seeds.use(parcel.draws)
    del program.namespaces[1:-_MOST_NAMESPACES]  # Each item may bring one.
    return content


def fetch(address: Address) -> Any:
    """What stands in a pickle for something that one of the user's modules holds."""
    for overlay in _overlays[-1:]:
        for end in range(2, len(address) + 1):
            overlay.settle(address[:end])
    found = find(address)
    if found is MISSING:
        raise AttributeError(f"there is no {spelled(address)}")
    return found


def new_function(module: str, code: bytes, cells: int) -> FunctionType:
    """A function of the caller's whose globals are those of this worker's own module."""
    home: ModuleType = importlib.import_module(module)
    return FunctionType(marshal.loads(code), vars(home), closure=tuple(CellType() for _ in range(cells)))


def fill_function(function: FunctionType, carried: tuple[dict[str, Any], dict[str, Any]]) -> None:
    """This comes second, because what a function carries may refer to it."""
    attributes, cells = carried
    for name, value in attributes.items():
        setattr(function, name, value)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name in cells:
            cell.cell_contents = cells[name]


def with_authkey(key: bytes, data: bytes) -> Any:
    """A proxy of a `multiprocessing.Manager`, which admits only the processes that have its maker's key."""
    import multiprocessing

    multiprocessing.current_process().authkey = key
    return pickle.loads(data)
