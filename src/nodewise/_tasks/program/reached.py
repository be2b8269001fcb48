"""Follows a pickle's functions into the user's modules, and collects the values that they can reach there.

Pickle itself does the walking, so code is found wherever it lies in a value. A function is taken to reach each
variable whose name its code has, in its own module and in the modules that it can name.
"""

import argparse
import enum
import functools
import inspect
import marshal
import os
import pickle
import sys
from collections import deque
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from xxhash import xxh3_128_digest

from ..._base.debug import note_swallowed, swallow
from ..._base.pickling import CACHED_FUNCTION, PROTOCOL, TooLarge, by_value
from ..fingerprint.source import IMPORTS_BY_NAME, imports_in, names_in
from ..fingerprint.values import cell_values, is_users, is_users_code
from ..parcel import Address, ModuleCode, Value
from . import generators, place, unpacking, user_modules
from .digests import digest_of, home_of

Reduce = Callable[[Any], Any]

_METHODS = FunctionType, staticmethod, classmethod, property, functools.cached_property, CACHED_FUNCTION
_ATOMS = {type(None), bool, int, float, str, bytes}
_CARRIED = "__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__"
_BY_ANY_NAME = {"getattr", "vars", "__dict__", "getmembers"}
_BY_ANY_GLOBAL = {"globals", "eval", "exec"}
_DEEPEST = 6  # A value that cannot be sent whole is taken apart, down to an address of this length.
_WIDEST = 200
_MOST_DIGESTS = 4096

_digests: dict[bytes, bytes] = {}


class _Sealed:
    """Pickles as its value, and then tells the worker which parts of the script that has brought."""

    def __init__(self, value: Any, functions: list[FunctionType], classes: list[type]) -> None:
        self._arguments = value, functions, classes

    def __reduce__(self) -> tuple[Any, ...]:
        return unpacking.with_script, self._arguments  # The lists are filled while the value is pickled.


class Reach:
    """`on_generator` is asked about each random generator, and answers as `__reduce__` would, or with None.

    A module's value is sent if its pickle has at most `most` bytes. `known` has addresses that workers have already.
    """

    def __init__(self, on_generator: Reduce, most: int, known: frozenset[Address] = frozenset()) -> None:
        self.modules = user_modules.loaded()
        self.lazy: dict[str, ModuleCode] = {}  # Only tasks import these.
        self.holders: dict[Address, None] = {}
        self.names: set[str] = set()
        self.libraries: set[str] = set()
        # The code has the global generators of these libraries at hand.
        self.named_generators: set[str] = set()
        self.large: dict[Address, Any] = {}
        self.addresses: set[Address] = set(known)
        self._on_generator = on_generator
        self._most = most
        self._kinds = generators.kinds()
        # It holds each object too, so that its id stays its own.
        self._values: dict[int, tuple[Any, Value]] = {}
        self._waiting: deque[tuple[Address, Any]] = deque()
        self._codes: set[CodeType] = set()
        self._named_modules: set[str] = set()
        self._tried_imports: set[str] = set()
        self._generators_met = 0
        self._classes: dict[int, type] = {}
        self.subclasses = b""  # It is their pickle, if the code asks a class for them.

    def dumps(self, value: Any, reduce: Reduce = lambda _: None, most: int | None = None) -> bytes:
        """The script's own functions and classes go by value, and those of modules by name."""
        functions: list[FunctionType] = []
        classes: list[type] = []

        def reduce_part(part: Any) -> Any:
            reduced = reduce(part)
            if reduced:
                return reduced
            if type(part) is FunctionType and part.__globals__.get("__name__") == "__main__":
                functions.append(part)
            elif isinstance(part, type) and part.__module__ == "__main__":
                classes.append(part)
            return self.look_at(part)

        return by_value(_Sealed(value, functions, classes), reduce_part, most)

    def look_at(self, part: Any) -> Any:
        """Note what one part of a pickle leads to. It answers as `__reduce__` would, or with None."""
        kind = type(part)
        if issubclass(kind, ModuleType):
            self._note_module(part.__name__)
        elif kind is FunctionType or kind is CACHED_FUNCTION or issubclass(kind, type):
            self._note_code(part)
        elif generators.is_generator(part, self._kinds):
            library = generators.library_of(part)
            if library:
                self.named_generators.add(library)
                return generators.global_generator, (library,)
            self._generators_met += 1
            return self._on_generator(part)
        elif part is os.environ:
            # A copy would hide which variables a task reads, and have the caller's GPUs.
            return unpacking.fetch, (("os", "environ"),)
        elif kind is object:  # A module's sentinel is known by its identity.
            return self.by_address(part)
        else:
            self._note_library(kind.__module__)
            return reduce_proxy(part)
        return None

    def by_address(self, part: Any) -> Any:
        """Stands for an object that one of the user's modules holds, so that a worker takes its own."""
        importing = user_modules.being_imported()
        for module in self.modules.keys() - importing:
            for name, value in list(vars(sys.modules[module]).items()):
                if value is part and not name.startswith("__"):
                    self._want((module, name), part)
                    return unpacking.fetch, ((module, name),)
        return None

    def values(self) -> list[Value]:
        """All that the pickles so far can reach. Each value that is taken may name more."""
        while True:
            while self._waiting:
                self._take(*self._waiting.popleft())
            if self.names & IMPORTS_BY_NAME:
                self._named_modules |= self.modules.keys() - user_modules.being_imported()
            for module in list(self._named_modules):
                self._want_names(module, None if self.names & _BY_ANY_NAME else self.names)
            if "__subclasses__" in self.names:
                self._take_subclasses()
            if not self._waiting:
                return [value for _, value in self._values.values()]

    def _take_subclasses(self) -> None:
        """Nothing refers to them, so a worker would have none but those that its imports happen to define."""
        found = [kind for kind in self._classes.values() if is_users_code(kind)]
        for kind in found:
            subclasses: list[type] = type.__subclasses__(kind)
            found += [subclass for subclass in subclasses if subclass not in found]
        with swallow(Exception):
            self.subclasses = self.dumps(found)

    def is_own_cache(self, value: Value) -> bool:
        """A value that cannot be sent, and that tasks or `setup` make for themselves, need not be the caller's."""
        _, name, *_ = value.addresses[0]
        if value.replaced_kind and any(user_modules.stores(code, "STORE_ATTR", name) for code in self._codes):
            return True
        return value.data is None and any(user_modules.assigns(code, name) for code in self._codes)

    def _note_library(self, module: object) -> None:
        self.libraries.add(str(module).partition(".")[0])

    def _note_module(self, name: str) -> None:
        if name in self.modules:
            self._named_modules.add(name)
            self.holders[(name,)] = None
        elif name in generators.LIBRARIES[:2]:
            self.named_generators.add(name)
        elif _is_namespace_package(name):
            self._named_modules.add(name)
        self._note_library(name)

    def _note_code(self, code: Any) -> None:
        home = home_of(code)
        if isinstance(code, type):
            self._classes[id(code)] = code
        if home and home[0] in self.modules:
            self._want(home, code)
        elif type(code) is FunctionType and not home and is_users(code.__globals__):
            self._read(code.__code__, code.__globals__.get("__package__"))  # Its globals travel with it.
        else:
            self._note_library(code.__module__)

    def _read(self, code: CodeType, package: str | None) -> None:
        if code in self._codes:
            return
        self._codes.add(code)
        self.names |= names_in(code)
        for name in imports_in(code, package or ""):
            if name not in self._tried_imports:
                self._tried_imports.add(name)
                self._import(name)

    def _import(self, name: str) -> None:
        self._note_module(name)
        parent = name.rpartition(".")[0]
        is_in_a_module = parent in sys.modules and not hasattr(sys.modules[parent], "__path__")
        module = None if name in sys.modules or is_in_a_module else user_modules.not_yet_imported(name)
        if module:
            self.lazy[name] = module.sent
            self._read(module.code, module.spec.parent)

    def _follow(self, function: FunctionType) -> None:
        """For a function that will have the globals of the worker's own module."""
        module = function.__globals__["__name__"]
        names = names_in(function.__code__)
        self._read(function.__code__, function.__globals__.get("__package__"))
        self.holders[(module,)] = None
        self._want_names(module, None if names & _BY_ANY_GLOBAL else names)

    def _want_names(self, module: str, names: set[str] | frozenset[str] | None) -> None:
        namespace = vars(sys.modules[module])
        for name in sorted(namespace if names is None else namespace.keys() & {*names, "__getattr__"}):
            if name == "__getattr__" or not name.startswith("__"):
                self._want((module, name), namespace[name])

    def _want(self, address: Address, value: Any) -> None:
        if address not in self.addresses:
            self.addresses.add(address)
            self._waiting.append((address, value))

    def _is_of_a_module(self, value: Any) -> bool:
        if type(value) is not FunctionType:
            return False
        module = value.__globals__.get("__name__")
        return module in self.modules and vars(sys.modules[module]) is value.__globals__

    def _take(self, address: Address, value: Any) -> None:
        module = self.modules.get(address[0])
        if issubclass(type(value), ModuleType):
            self._take_module(address, value)
        elif not module or (len(address) == 2 and place.describes_the_place(module, address[1], value)):
            return
        elif isinstance(value, type) and home_of(value) == address:
            self._take_class(address, value)
        elif self._is_as_defined(address, value):
            self._follow(value)
            for name in "__defaults__", "__kwdefaults__":
                if getattr(value, name):
                    self._want((*address, name), getattr(value, name))
        elif id(value) in self._values and type(value) not in _ATOMS:
            _, known = self._values[id(value)]
            known.addresses.append(address)
        else:
            self._take_value(address, value)

    def _take_module(self, address: Address, module: ModuleType) -> None:
        """The script may have chosen it, as in `lib.backend = numpy`. Asking a lazy module for its name loads it."""
        name = object.__getattribute__(module, "__dict__").get("__name__")
        self._note_module(name)
        is_importable = name != "__main__" and sys.modules.get(name) is module
        if address[0] in self.modules and is_importable and name != address[-1]:
            self._values[-len(self._values)] = module, Value([address], None, by_value(module))

    def _is_as_defined(self, address: Address, value: Any) -> bool:
        """Whether it is a plain function, which the worker's import of the module gives as it is."""
        if not self._is_of_a_module(value) or value.__closure__ or vars(value) or home_of(value) != address:
            return False
        return value.__code__ in self.modules[address[0]].functions

    def _take_class(self, address: Address, kind: type) -> None:
        self.holders[address] = None
        self._classes[id(kind)] = kind
        for base in kind.__mro__[1:]:
            self._note_code(base)
        for name, member in list(vars(kind).items()):
            if _is_users_member(kind, name, member):
                self._want((*address, name), member)

    def _take_value(self, address: Address, value: Any) -> None:
        is_reference = isinstance(value, type | FunctionType) and home_of(value) not in (None, address)
        inner = inspect.unwrap(value) if isinstance(value, _METHODS) and callable(value) else value
        if self._is_of_a_module(inner):
            self._follow(inner)  # A library's wrapper around it may not let itself be pickled.
        generators_before = self._generators_met
        data = None
        try:
            data = self.pickled(value, None if is_reference else value, self._most)
        except Exception as error:
            note_swallowed(error)
            if self._take_apart(address, value):
                return
            if not isinstance(error, TooLarge):
                self._note_if_replaced(address, value)
                return
            self.large[address] = value
        is_certain = is_reference or self._generators_met > generators_before
        digest = None if is_certain and data else _digest(value, data)
        key = -len(self._values) if type(value) in _ATOMS else id(value)
        self._values[key] = value, Value([address], digest, data)

    def _note_if_replaced(self, address: Address, value: Any) -> None:
        """A worker would use its own import's connection, say, where the script has opened another."""
        kind = type(value)
        module, name, *steps = address
        is_lock = kind.__module__ in ("_thread", "threading")  # One is as good as another.
        if not steps and not is_lock and user_modules.is_replaced_by_script(module, name):
            self._values[id(value)] = value, Value([address], None, None, kind.__qualname__)

    def pickled(self, value: Any, subject: Any, most: int | None) -> bytes:
        """A module's value. `subject` goes by value, even if it is a function that has a home."""
        if type(value) in _ATOMS and (most is None or sys.getsizeof(value) < most):
            return pickle.dumps(value, PROTOCOL)
        return self.dumps(value, functools.partial(self._reduce_in_module, subject), most)

    def _reduce_in_module(self, subject: Any, part: Any) -> Any:
        kind: type = type(part)
        if kind not in (FunctionType, CACHED_FUNCTION):
            return None
        home = home_of(part)
        if home and home[0] not in self.modules:
            return None
        if home and part is not subject:
            self._want(home, part)
            return unpacking.fetch, (home,)
        if kind is CACHED_FUNCTION:
            return functools.lru_cache(**part.cache_parameters()), (part.__wrapped__,)
        if self._is_of_a_module(part):
            self._follow(part)
            return _reduce_function(part)
        # It is a wrapper under the name of what it wraps, and cloudpickle would send only that name.
        if home:
            copy = FunctionType(part.__code__, part.__globals__, None, part.__defaults__, part.__closure__)
            copy.__kwdefaults__ = part.__kwdefaults__
            return functools.update_wrapper, (copy, inspect.unwrap(part))
        return None

    def _take_apart(self, address: Address, value: Any) -> bool:
        """Send the parts of a value that holds a lock, say, or something large. Says whether it has parts."""
        kind = type(value)
        self._note_code(kind)
        if kind is dict and all(type(key) in _ATOMS for key in value):
            parts: dict[Any, Any] = {(key,): part for key, part in value.items()}
        elif kind in (SimpleNamespace, argparse.Namespace) or kind.__module__ in self.modules:
            parts = dict(getattr(value, "__dict__", {}))
        else:
            return False
        if not parts or len(parts) > _WIDEST or len(address) >= _DEEPEST:
            return False
        for step, part in parts.items():
            self._want((*address, step), part)
        return True


def reduce_proxy(part: Any) -> Any:
    managers = sys.modules.get("multiprocessing.managers")
    if managers is None or not issubclass(type(part), managers.BaseProxy):
        return None
    key = sys.modules["multiprocessing"].current_process().authkey
    return unpacking.with_authkey, (bytes(key), pickle.dumps(part))


def _reduce_function(function: FunctionType) -> tuple[Any, ...]:
    code = function.__code__
    made = function.__globals__["__name__"], marshal.dumps(code), len(code.co_freevars)
    carried = {name: getattr(function, name) for name in _CARRIED}, dict(cell_values(function))
    return unpacking.new_function, made, carried, None, None, unpacking.fill_function


def _is_namespace_package(name: str) -> bool:
    """Such a one has no code, but it may lead to the user's modules."""
    namespace = getattr(sys.modules.get(name), "__dict__", {})
    return "__path__" in namespace and not namespace.get("__file__") and is_users(namespace)


def _is_users_member(kind: type, name: str, member: Any) -> bool:
    """What Python or a library has generated for a class is left as the worker's import makes it."""
    if isinstance(member, _METHODS):
        function = getattr(member, "__func__", None) or getattr(member, "fget", None) or member
        inner = inspect.unwrap(function) if callable(function) else getattr(member, "func", None)
        if type(inner) is not FunctionType:
            return False
        is_generated = name.startswith("__") and inner.__code__.co_filename == "<string>"
        return is_users(inner.__globals__) and not is_generated and not name.startswith("__annotate")
    is_data = not hasattr(type(member), "__get__") and not issubclass(kind, enum.Enum)
    return is_data and not name.startswith(("__", "_abc_", "_is_protocol"))


def _digest(value: Any, data: bytes | None) -> bytes:
    """An executor needs it at every call, so it is remembered by the digest of the pickle."""
    if data is None:
        return digest_of(value)
    key = xxh3_128_digest(data)
    digest = _digests.get(key)
    if digest is None:
        if len(_digests) > _MOST_DIGESTS:
            _digests.clear()
        digest = _digests[key] = digest_of(value)
    return digest
