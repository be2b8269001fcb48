"""Digests of values, the same in every process: addresses, the hash seed and shared parts do not count."""

import copyreg
import enum
import functools
import gc
import marshal
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, repeat
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from xxhash import xxh3_128, xxh3_128_digest, xxh3_128_intdigest

from ..._base.debug import note_swallowed, swallow
from ..._base.libraries import is_library_file

_ATOMS = {type(None), bool, int, float, complex, str}
_PLAIN = _ATOMS | {list, tuple, dict}
_CACHES = weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet
_VIEWS: tuple[type, ...] = type({}.keys()), type({}.values()), type({}.items())
_STABLE = 2  # This is the last format of `marshal` that does not record which parts are one object.
_CHUNK = 1024
_LONG_TEXT = 1 << 18
_DEEPEST_PLAIN = 6


def is_users(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of the user's own code."""
    name = str(namespace.get("__name__"))
    if name == "__main__":
        return True
    path = namespace.get("__file__")
    if not path:
        path = next(iter(namespace.get("__path__") or ()), None)  # A namespace package has only folders.
    if path:
        return not is_library_file(str(path))
    # Code that `exec` made is the user's, unless it sits in a module of a library.
    package = sys.modules.get(name.partition(".")[0])
    if package and vars(package) is not namespace:
        return is_users(vars(package))
    return not namespace.get("__spec__")


def is_users_code(value: object) -> bool:
    if isinstance(value, FunctionType):
        return is_users(value.__globals__)
    if isinstance(value, type):
        namespace = getattr(sys.modules.get(value.__module__), "__dict__", {})
        if namespace.get("__file__") or namespace.get("__spec__") or value.__module__ == "__main__":
            return is_users(namespace)
        # Cython's and pybind11's own types have no real module either, but they are not written in Python.
        return "__weakref__" in vars(value) or FunctionType in map(type, vars(value).values())
    return isinstance(value, ModuleType) and is_users(vars(value))


def cell_values(fn: Any) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with swallow(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents


def _public_name(value: Any) -> str:
    """Without the private modules, which move between a library's releases."""
    package, *modules = str(getattr(value, "__module__", None)).split(".")
    public = [name for name in modules if not name.startswith("_")]
    if package == "nodewise":
        public = []  # Any of our modules may move.
    name = getattr(value, "__qualname__", None) or value.__name__
    return ".".join([package.lstrip("_"), *public, name])


def _is_plain(values: Iterable[Any]) -> bool:
    """Whether they hold only numbers, text, lists, tuples and dicts. It looks at a whole level at once."""
    level = list(values)
    for _ in range(_DEEPEST_PLAIN):
        kinds = set(map(type, level))
        if kinds <= _ATOMS:
            return True
        if not kinds <= _PLAIN:
            return False
        level = gc.get_referents(*level)
    return False


def unordered(values: Iterable[Any]) -> int | None:
    """A digest of plain values in which their order does not count."""
    values = list(values)
    if not _is_plain(values):
        return None
    return sum(map(xxh3_128_intdigest, map(marshal.dumps, values, repeat(_STABLE))))


class Hasher:
    """`refer` gives a name to each of the user's functions, classes and modules, and looks into them later.

    With `skim`, the digests mean nothing. It only finds that code, and so passes over large data.
    """

    def __init__(self, refer: Callable[[Any], str], skim: bool = False) -> None:
        self._refer = refer
        self._skim = skim
        self._open: dict[int, int] = {}  # It has the depth of each value that is being hashed, by id.
        # It holds each value too, so that its id stays its own.
        self._done: dict[int, tuple[Any, bytes]] = {}
        self._singletons: dict[str, dict[int, str]] = {}
        self.unknown: list[str] = []  # These are the types of the parts that could not be read.

    def __call__(self, value: Any) -> bytes:
        if type(value) in _ATOMS and not (type(value) is str and len(value) > _LONG_TEXT):
            return xxh3_128_digest(marshal.dumps(value, _STABLE))
        if id(value) in self._done:
            _, known = self._done[id(value)]
            return known
        if id(value) in self._open:  # It holds itself.
            return b"%d levels up" % (len(self._open) - self._open[id(value)])
        self._open[id(value)] = len(self._open)
        digest = xxh3_128()
        try:
            for piece in self._pieces(value):
                digest.update(piece)
        except Exception as error:
            if isinstance(error, RecursionError) and len(self._open) > 1:
                raise  # The outermost value answers for it, since the depth at which it comes may vary.
            note_swallowed(error)
            self.unknown.append(type(value).__qualname__)
            digest = xxh3_128(type(value).__qualname__.encode())
        finally:
            del self._open[id(value)]
        self._done[id(value)] = value, digest.digest()
        return digest.digest()

    def _pieces(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        yield kind.__name__.encode() if kind.__module__ == "builtins" else b"other"
        numpy = sys.modules.get("numpy")
        torch = sys.modules.get("torch")
        is_array = numpy and issubclass(kind, numpy.ndarray) and kind.__reduce__ is numpy.ndarray.__reduce__
        is_tensor = torch and issubclass(kind, torch.Tensor)
        is_data = kind in (str, bytes, bytearray, memoryview, mmap.mmap) or is_array or is_tensor
        is_container = kind in (list, tuple, dict, set, frozenset)
        if self._skim and (is_data or (is_container and len(value) > _CHUNK)):
            return
        if kind is str:
            for at in range(0, len(value), _LONG_TEXT):
                yield value[at : at + _LONG_TEXT].encode("utf-8", "surrogatepass")
        elif is_array:
            yield from self._array(value, numpy)
        elif is_tensor:
            yield from self._tensor(value, torch)
        elif is_data:
            yield value
        elif kind in (set, frozenset):
            # A sum does not depend on the order of its terms.
            total = unordered(value) or sum(map(xxh3_128_intdigest, map(self, value)))
            yield b"%x" % total
        elif kind is dict:
            yield from self._sequence(chain(value.keys(), value.values()))
        elif is_container:
            yield from self._sequence(iter(value))
        else:
            yield from map(self, self._stand_in(value))

    def _sequence(self, values: Iterator[Any]) -> Iterator[bytes]:
        while chunk := list(islice(values, _CHUNK)):
            yield marshal.dumps(chunk, _STABLE) if _is_plain(chunk) else b"".join(map(self, chunk))

    def _array(self, array: Any, numpy: Any) -> Iterator[Any]:
        yield self((array.dtype.descr, array.shape))
        if getattr(array, "filename", None) and isinstance(array.base, mmap.mmap):
            about = os.stat(array.filename)  # A mapped file may be far larger than memory.
            yield self((array.offset, about.st_size, about.st_mtime_ns))
        elif array.dtype.hasobject:
            yield self(array.tolist())
        else:
            if array.flags.f_contiguous and not array.flags.c_contiguous:
                yield b"F"
                array = array.T  # Its transpose can be read without a copy.
            yield numpy.ascontiguousarray(array).reshape(-1).view("u1")

    def _tensor(self, tensor: Any, torch: Any) -> Iterator[Any]:
        yield self((str(tensor.dtype), tuple(tensor.shape)))
        if tensor.layout != torch.strided:
            sparse = tensor.detach().to_sparse_coo().coalesce()
            yield self((sparse.indices(), sparse.values()))
        else:
            dense = tensor.dequantize() if tensor.is_quantized else tensor.detach()
            yield dense.cpu().resolve_conj().contiguous().reshape(-1).view(torch.uint8).numpy()

    def _stand_in(self, value: Any) -> Iterable[Any]:
        """Simpler values that say all that matters about this one."""
        if is_users_code(value):
            return [self._refer(value)]
        parts = _parts_of_code(value)
        if parts is None:
            parts = _parts_of_enum_or_view(value)
        if parts is None and not is_users_code(type(value)):
            parts = self._parts_of_library_object(value)
        if parts is None:
            parts = _parts_of_pickle(value)
        return parts

    def _parts_of_library_object(self, value: Any) -> list[Any] | None:
        kind = type(value)
        name = self._singleton(value)
        if name:
            return [name]
        if issubclass(kind, _CACHES):
            return []
        if issubclass(kind, os.PathLike):
            return ["path", os.fspath(value)]
        # `cache` and `jit` make these.
        if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
            return [kind, value.__wrapped__]
        return None

    def _singleton(self, value: object) -> str | None:
        """The name of an object such as `os.environ` or `random`'s own generator, which is part of its library."""
        home = str(type(value).__module__)
        if home not in self._singletons:
            names = {}
            for module_name in home, home.partition(".")[0], "sys":
                namespace = getattr(sys.modules.get(module_name), "__dict__", {})
                for name, each in list(namespace.items()):
                    if name != "_":  # `builtins._` is the last value at an interactive prompt.
                        names[id(each)] = f"{home}.{name}"
            self._singletons[home] = names
        return self._singletons[home].get(id(value))


def _parts_of_code(value: Any) -> list[Any] | None:
    """Those of a library's module, class or function, and of what binds a function to an object or a class."""
    kind = type(value)
    if issubclass(kind, ModuleType):
        return [value.__name__]
    if issubclass(kind, type):
        return [_public_name(value)]
    if kind is FunctionType:
        # A function that a library has made on request may be its wrapper around one of the user's.
        if "<locals>" in value.__code__.co_qualname and not _is_exported(value):
            return [_public_name(value), dict(cell_values(value)), value.__defaults__]
        return [_public_name(value)]
    if kind in (MethodType, BuiltinFunctionType):
        return [getattr(value, "__func__", value.__name__), value.__self__]
    if issubclass(kind, property):
        return [value.fget, value.fset, value.fdel]
    if kind in (staticmethod, classmethod, functools.cached_property):
        return [getattr(value, "__func__", None) or value.func]
    return None


def _parts_of_enum_or_view(value: Any) -> list[Any] | None:
    kind = type(value)
    if issubclass(kind, enum.Enum):
        return [kind, value.name, value.value]
    if kind is MappingProxyType:
        return [dict(value)]
    if kind in _VIEWS:
        return [list(value)]
    return None


def _parts_of_pickle(value: Any) -> list[Any]:
    """What pickle would store of it."""
    kind = type(value)
    if issubclass(kind, set | frozenset):  # Its pickle would list the members in the hash seed's order.
        return [kind, set(value), getattr(value, "__dict__", None)]
    reduce = copyreg.dispatch_table.get(kind)
    reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [kind, reduced]
    # A maker, its arguments and a state come first. Iterators over a list's and a dict's items may follow.
    parts = list(reduced[:3])
    for items in reduced[3:5]:
        parts.append(list(items) if items else items)
    return parts


def _is_exported(fn: FunctionType) -> bool:
    """Whether a library itself offers this decorated function."""
    module = sys.modules.get(fn.__module__)
    return bool(module) and vars(module).get(fn.__name__) is fn and not is_users(vars(module))
