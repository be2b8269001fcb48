"""Packs a map's function and items, or an executor's call, with all of the caller's program that they can reach."""

import functools
import os
import pickle
import posix
import sys
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any

from xxhash import xxh3_128_digest

from ..._base import pickling
from ..._base.debug import note_swallowed, swallow
from ..._base.pickling import CACHED_FUNCTION, NUMBERS, PROTOCOL, TooLarge
from ..._collective.identity import locate
from .. import library_settings, script_classes
from ..fingerprint.item_code import code_in
from ..fingerprint.source import names_in
from ..journal.keys import function_name, unwrap
from ..parcel import Address, Draws, ModuleCode, Parcel, Value
from ..payloads import LARGEST_ITEM, reduce_view
from ..reads.places import describes_the_place
from . import generators, reached, unpacking, user_modules
from .digests import home_of
from .reached import Reach, Reduce

_LARGEST_VALUE = 256 << 20  # A map sends a module's value if its pickle has at most this many bytes.
_DRAWS_NOTHING = {*sys.stdlib_module_names, "__main__", "nodewise", "cloudpickle", "None"} - {
    "random",
    "statistics",
}
_STARTS_PROCESSES = {"multiprocessing", "concurrent", "torch"}
_TORCH_DRAWS = {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "multinomial", "bernoulli"}
_SAMPLED_ITEMS = 100

_sightings = generators.Sightings()


def pack_work(
    fn: Callable[..., Any], setup: Callable[..., Any] | None, folder: str | None, items: Sequence[Any] = ()
) -> Parcel:
    """The function and `setup` are one pickle, so that they share their globals. `items` are those known so far."""
    name = function_name(fn)
    counts: dict[int, int] = {}

    def count(generator: Any) -> None:
        if id(generator) not in counts:
            counts[id(generator)] = _sightings.before(generator, name, folder)

    reach = Reach(count, _LARGEST_VALUE)
    content = _dumps(reach, (fn, setup))
    # Items that reach more than these do bring it along themselves.
    sample = items[:_SAMPLED_ITEMS]
    reach.libraries |= {str(type(item).__module__).partition(".")[0] for item in sample}
    for code in {id(code): code for item in sample for code in code_in(item)}.values():
        with swallow(Exception):  # That item fails when its turn comes.
            reach.dumps(code)
    values = _needed(reach)
    draws = _draws(reach, name, folder, bool(counts))
    if draws:
        libraries = dict.fromkeys(draws.libraries, b"") if _seeds(setup) else draws.libraries
        draws = Draws(b"%b%d" % (draws.salt, sum(counts.values())), libraries, len(items))
    modules = {name: module.sent for name, module in reach.modules.items()} | reach.lazy
    return _parcel(reach, content, modules, values, draws)


def _needed(reach: Reach) -> list[Value]:
    return [value for value in reach.values() if not reach.is_own_cache(value)]


def _parcel(
    reach: Reach, content: bytes, modules: dict[str, ModuleCode], values: list[Value], draws: Draws | None
) -> Parcel:
    may_start_processes = not _STARTS_PROCESSES.isdisjoint(reach.libraries)
    holders = list(reach.holders)
    settings = library_settings.chosen()
    return Parcel(content, modules, values, holders, draws, may_start_processes, reach.subclasses, settings)


def _dumps(reach: Reach, value: Any, reduce: Reduce = lambda _: None, most: int | None = None) -> bytes:
    """An object that cannot be pickled may be a module's, as a logger with a lock is. A worker then takes its own."""
    try:
        return reach.dumps(value, reduce, most)
    except TooLarge:
        raise
    except Exception as error:
        note_swallowed(error)
    return reach.dumps(value, lambda part: reduce(part) or _reduce_unpicklable(reach, part), most)


def _reduce_unpicklable(reach: Reach, part: Any) -> Any:
    if isinstance(part, type | FunctionType | ModuleType):
        return None
    package = str(type(part).__module__).partition(".")[0]
    names = [name for name, each in getattr(sys.modules.get(package), "__dict__", {}).items() if each is part]
    stand_in = reach.by_address(part)
    if not stand_in and names and package not in ("__main__", "builtins"):
        stand_in = unpacking.fetch, ((package, names[0]),)
    if stand_in:
        try:
            pickling.by_value(part)
        except Exception:
            return stand_in
    return None


def _seeds(setup: Callable[..., Any] | None) -> bool:
    """Whether it seeds the global generators, so that its state of them counts, and not the caller's."""
    code = getattr(unwrap(setup)[0], "__code__", None)
    return code is not None and any("seed" in name for name in names_in(code))


def _uses_libraries(reach: Reach) -> bool:
    own = {name.partition(".")[0] for name in [*reach.modules, *reach.lazy]}
    return bool(reach.libraries - _DRAWS_NOTHING - own)


def _draws(reach: Reach, function: str, folder: str | None, has_generators: bool) -> Draws | None:
    """Any library may draw from the global generators. Tasks that use none are spared the cost of seeding them."""
    if not (has_generators or reach.named_generators or _uses_libraries(reach)):
        return None
    named = set(reach.named_generators)
    if "numpy" in reach.libraries and "random" in reach.names:
        named.add("numpy.random")
    if "torch" in reach.libraries and not _TORCH_DRAWS.isdisjoint(reach.names):
        named.add("torch")
    states = {}
    for library in _libraries_in_use(reach, named):
        generator = generators.global_generator(library)
        state = generators.state_of(generator)
        # Counting cannot see that a script has seeded it again. But a draw would change what the script draws next,
        # so it is taken only where a loop would surely have drawn, where no journal depends on those draws, and
        # where no other rank's generator would be left behind.
        if library in named and not folder and locate().world_size == 1:
            generators.advance(library)
        else:
            state += b"%d" % _sightings.before(generator, function, folder)
        states[library] = state
    return Draws(function.encode(errors="replace"), states)


def _libraries_in_use(reach: Reach, named: set[str]) -> list[str]:
    """A worker imports these, so a heavy one is left out unless the tasks use it."""
    used = set(named)
    if _uses_libraries(reach):
        used |= {"random", "numpy.random"} & sys.modules.keys()
    if "torch" in reach.libraries and "torch" in sys.modules:
        used.add("torch")
    return sorted(library for library in used if library.partition(".")[0] in sys.modules)


def _shared_generator(sightings: generators.Sightings, generator: Any) -> Any:
    """One that a single task gets keeps its stream. Each further task that gets it has a stream of its own."""
    count = sightings.before(generator)
    return (generators.reseeded, (pickle.dumps(generator, PROTOCOL), count)) if count else None


def _changed_modules(reach: Reach, base: dict[str, ModuleCode]) -> dict[str, ModuleCode]:
    """Those that the workers lack. If they are many, a worker finds those that are not reached on its disk."""
    modules = {
        name: module.sent for name, module in reach.modules.items() if base.get(name) is not module.sent
    }
    if sum(len(module.code) for module in modules.values()) > unpacking.SMALL:
        reachable = {address[0] for address in reach.addresses}
        modules = {name: module for name, module in modules.items() if name in reachable or name in base}
    return modules | reach.lazy


class ItemPacker:
    """For one map's items. The user's classes and functions among them are packed and loaded once, not per item.

    An item beyond the limit raises `pickling.TooLarge`.
    """

    def __init__(self, work: Parcel) -> None:
        self.may_draw = work.draws is not None
        self._work = work
        self._known = frozenset(address for value in work.values for address in value.addresses)
        # It holds the code, so that its id stays its own.
        self._packed: dict[int, tuple[Any, bytes | None]] = {}
        self._on_generator = functools.partial(_shared_generator, generators.Sightings())
        self._is_generator: dict[type, bool] = {}
        cloudpickle = sys.modules["cloudpickle"]  # The work was packed with it.
        self._needs_cloudpickle = bool(cloudpickle.list_registry_pickle_by_value())

    def dumps(self, item: Any) -> bytes:
        kind = type(item)
        if kind in NUMBERS:
            return pickle.dumps(item, PROTOCOL)
        if kind in (str, bytes):
            if len(item) > LARGEST_ITEM:
                raise TooLarge
            return pickle.dumps(item, PROTOCOL)
        if not self._needs_cloudpickle:
            try:
                return pickling.dumps(item, self._reduce, most=LARGEST_ITEM)  # This is ten times quicker.
            except TooLarge:
                raise
            except Exception as error:
                note_swallowed(error)
        return pickling.by_value(item, self._reduce, LARGEST_ITEM)

    def _reduce(self, part: Any) -> Any:
        kind = type(part)
        if kind in (FunctionType, CACHED_FUNCTION) or issubclass(kind, type):
            return self._reduce_code(part)
        if kind not in self._is_generator:
            self._is_generator[kind] = generators.is_generator(part, generators.kinds())
        if self._is_generator[kind]:
            return self._on_generator(part)
        return reached.reduce_proxy(part) or reduce_view(part)

    def _reduce_code(self, code: Any) -> Any:
        if id(code) not in self._packed:
            if type(code) is FunctionType and "<" in code.__qualname__:
                # There may be a new closure in each item, so it is not remembered.
                return unpacking.with_parcel, (self._pack(code, is_shared=False), False)
            home = home_of(code)
            data = None
            if code.__module__ == "__main__" or (home and home[0] in user_modules.loaded()):
                data = pickle.dumps(_Opened(self._pack(code, is_shared=True)), PROTOCOL)
            self._packed[id(code)] = code, data
        _, data = self._packed[id(code)]
        return data and (script_classes.rebuild, (data,))

    def _pack(self, code: Any, is_shared: bool) -> Parcel:
        """A worker loads what `is_shared` once, and seeds its generators for each task."""
        found: list[Any] = []
        reach = Reach(found.append if is_shared else self._on_generator, unpacking.SMALL, self._known)
        content = _dumps(reach, code, reduce_view, LARGEST_ITEM)
        values = _needed(reach)
        draws = self._work.draws or _draws(reach, "", None, bool(found))
        self.may_draw |= draws is not None
        parcel = _parcel(reach, content, _changed_modules(reach, self._work.modules), values, draws)
        # Items may be packed later, and in another thread.
        return parcel._replace(settings=self._work.settings)


class _Opened:
    """Pickles as the content of its parcel."""

    def __init__(self, parcel: Parcel) -> None:
        self._parcel = parcel

    def __reduce__(self) -> tuple[Any, ...]:
        return unpacking.with_parcel, (self._parcel, True)


class CallPacker:
    """For an executor's calls. Each has the values of its own moment. `base` is what its workers began with."""

    def __init__(self, base: Parcel) -> None:
        self._base = base
        self.variables = ChangedVariables()
        self._large: dict[Address, tuple[bytes | None, bytes]] = {}  # the digest and the pickle of each

    def pack(self, call: Any, reduce: Reduce) -> tuple[Parcel, dict[Address, bytes]]:
        """It also gives the pickles of the large values, which only a worker that lacks them is sent.

        A call beyond the limit raises `pickling.TooLarge`.
        """
        reach = Reach(functools.partial(_shared_generator, _sightings), unpacking.SMALL)
        content = _dumps(reach, call, lambda part: reduce(part) or reduce_view(part), LARGEST_ITEM)
        values = reach.values()
        draws = _draws(reach, "", None, self._base.draws is not None)
        if draws and self._base.draws:
            # `setup` may have made generators, or seeded the global ones. Each call has its own key for those.
            seeded = {library: b"" for library, state in self._base.draws.libraries.items() if not state}
            unchanged = {
                library: state for library, state in draws.libraries.items() if library not in seeded
            }
            draws = Draws(self._base.draws.salt, unchanged)
        large = {}
        for value in values:
            if value.data is None and not value.replaced_kind:
                with swallow(Exception):
                    large[value.addresses[0]] = self._pickle_of_large(reach, value.addresses[0], value.digest)
        values = [value for value in values if large.get(value.addresses[0]) or not reach.is_own_cache(value)]
        parcel = _parcel(reach, content, _changed_modules(reach, self._base.modules), values, draws)
        return parcel._replace(variables=self.variables()), large

    def _pickle_of_large(self, reach: Reach, address: Address, digest: bytes | None) -> bytes:
        if self._large.get(address, (None,))[0] != digest:
            self._large[address] = digest, b""  # One that cannot be sent is tried only once.
            value = reach.large[address]
            self._large[address] = digest, reach.pickled(value, value, _LARGEST_VALUE)
        return self._large[address][1]


class ChangedVariables:
    """An executor's workers got the caller's environment at their start. This gives what they may have missed."""

    def __init__(self) -> None:
        # `os.environ` keeps its variables there, where they are quick to compare.
        self._seen = dict(posix.environ)
        self._changed: dict[bytes, bytes | None] = {}

    def __call__(self) -> tuple[tuple[bytes, bytes | None], ...]:
        if posix.environ != self._seen:
            now = dict(posix.environ)
            names = {name for name, _ in now.items() ^ self._seen.items()}
            changed = {name: now.get(name) for name in names if not describes_the_place(os.fsdecode(name))}
            self._changed = self._changed | changed
            self._seen = now
        return tuple(self._changed.items())


def key_of_number(number: int) -> bytes:
    """What stands for a task in its seeds, where its item has no key."""
    return xxh3_128_digest(b"#%d" % number)
