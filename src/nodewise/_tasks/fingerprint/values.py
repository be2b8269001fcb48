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

from ..._base.debug import swallow
from .source import is_library_file

_ATOMS = {type(None), bool, int, float, complex, str}
_PLAIN = _ATOMS | {list, tuple, dict}
_CACHES = weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet
_VIEWS: tuple[type, ...] = type({}.keys()), type({}.values()), type({}.items())
_STABLE = 2  # the last format of `marshal` that does not record which parts are one object
_CHUNK, _LONG_TEXT = 1024, 1 << 18


def is_users(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of the user's own code."""
    name = str(namespace.get("__name__"))
    if name == "__main__":
        return True
    if path := namespace.get("__file__") or next(iter(namespace.get("__path__") or ()), None):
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
        with swallow(ValueError):  # the variable has no value yet
            yield name, cell.cell_contents


def _public_name(value: Any) -> str:
    """Without the private modules, which move between a library's releases."""
    package, *modules = str(getattr(value, "__module__", None)).split(".")
    public = [] if package == "nodewise" else [name for name in modules if not name.startswith("_")]
    return ".".join([package.lstrip("_"), *public, getattr(value, "__qualname__", None) or value.__name__])


def _is_plain(values: Iterable[Any]) -> bool:
    """Whether they hold only numbers, text, lists, tuples and dicts. It looks at a whole level at once."""
    level = list(values)
    for _ in range(6):
        kinds = set(map(type, level))
        if kinds <= _ATOMS or not kinds <= _PLAIN:
            return kinds <= _ATOMS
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
        self._refer, self._skim = refer, skim
        self._open: dict[int, int] = {}
        self._done: dict[int, tuple[Any, bytes]] = {}  # holds the value, so that its id stays its own
        self._singletons: dict[str, dict[int, str]] = {}
        self.unknown: list[str] = []  # the types of the parts that could not be read

    def __call__(self, value: Any) -> bytes:
        if type(value) in _ATOMS and not (type(value) is str and len(value) > _LONG_TEXT):
            return xxh3_128_digest(marshal.dumps(value, _STABLE))
        if (known := self._done.get(id(value))) is not None:
            return known[1]
        if id(value) in self._open:
            return b"%d levels up" % (len(self._open) - self._open[id(value)])
        self._open[id(value)] = len(self._open)
        digest = xxh3_128()
        try:
            for piece in self._pieces(value):
                digest.update(piece)
        except Exception as error:
            if isinstance(error, RecursionError) and len(self._open) > 1:
                raise
            self.unknown.append(type(value).__qualname__)
            digest = xxh3_128(type(value).__qualname__.encode())
        finally:
            del self._open[id(value)]
        self._done[id(value)] = value, digest.digest()
        return digest.digest()

    def _pieces(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        yield kind.__name__.encode() if kind.__module__ == "builtins" else b"other"
        numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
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
            yield b"%x" % (unordered(value) or sum(map(xxh3_128_intdigest, map(self, value))))
        elif is_container:
            yield from self._sequence(chain(value, value.values()) if kind is dict else iter(value))
        else:
            yield from map(self, self._stand_in(value))

    def _sequence(self, values: Iterator[Any]) -> Iterator[bytes]:
        while chunk := list(islice(values, _CHUNK)):
            yield marshal.dumps(chunk, _STABLE) if _is_plain(chunk) else b"".join(map(self, chunk))

    def _array(self, array: Any, numpy: Any) -> Iterator[Any]:
        yield self((array.dtype.descr, array.shape))
        if getattr(array, "filename", None) and isinstance(array.base, mmap.mmap):
            about = os.stat(array.filename)  # a mapped file may be far larger than memory
            yield self((array.offset, about.st_size, about.st_mtime_ns))
        elif array.dtype.hasobject:
            yield self(array.tolist())
        else:
            by_column = array.flags.f_contiguous and not array.flags.c_contiguous
            yield b"F" * by_column
            yield numpy.ascontiguousarray(array.T if by_column else array).reshape(-1).view("u1")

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
        kind = type(value)
        if is_users_code(value):
            return [self._refer(value)]
        if issubclass(kind, ModuleType):
            return [value.__name__]
        if issubclass(kind, type):
            return [_public_name(value)]
        if kind is FunctionType:  # a library's, which may be its wrapper around the user's
            made = "<locals>" in value.__code__.co_qualname and not _is_exported(value)
            return [_public_name(value), *([dict(cell_values(value)), value.__defaults__] if made else [])]
        if kind in (MethodType, BuiltinFunctionType):
            return [getattr(value, "__func__", value.__name__), value.__self__]
        if issubclass(kind, property):
            return [value.fget, value.fset, value.fdel]
        if kind in (staticmethod, classmethod, functools.cached_property):
            return [getattr(value, "__func__", None) or value.func]
        if issubclass(kind, enum.Enum):
            return [kind, value.name, value.value]
        if kind is MappingProxyType or kind in _VIEWS:
            return [dict(value) if kind is MappingProxyType else list(value)]
        if not is_users_code(kind):
            if name := self._singleton(value):
                return [name]
            if issubclass(kind, _CACHES):
                return []
            if issubclass(kind, os.PathLike):
                return ["path", os.fspath(value)]
            if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):  # `cache`, `jit`
                return [kind, value.__wrapped__]
        if issubclass(kind, set | frozenset):  # their pickles list the members in the hash seed's order
            return [kind, set(value), getattr(value, "__dict__", None)]
        reduce = copyreg.dispatch_table.get(kind)
        state = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(state, str):
            return [kind, state]
        return [*state[:3], *(part and list(part) for part in state[3:5])]

    def _singleton(self, value: object) -> str | None:
        """The name of an object such as `os.environ` or `random`'s own generator, which is part of its library."""
        home = str(type(value).__module__)
        if home not in self._singletons:
            modules = filter(None, map(sys.modules.get, [home, home.partition(".")[0], "sys"]))
            names = [pair for module in modules for pair in list(vars(module).items())]
            # `builtins._` is the last value at an interactive prompt.
            self._singletons[home] = {id(each): f"{home}.{name}" for name, each in names if name != "_"}
        return self._singletons[home].get(id(value))


def _is_exported(fn: FunctionType) -> bool:
    """Whether a library itself offers this decorated function."""
    module = sys.modules.get(fn.__module__)
    return bool(module) and vars(module).get(fn.__name__) is fn and not is_users(vars(module))
