"""Gives each task its own draws from every random generator that it can reach.

A task's seed is made of the generator's state at the call, of the task's item, and of how often that state was sent
before. So it is the same on any worker, a seeded script can be repeated, and a second map does not repeat the first.
"""

import contextlib
import gc
import importlib
import pickle
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from xxhash import xxh3_128_digest, xxh3_128_intdigest

from ..._base.debug import swallow
from ..parcel import Draws

# The pickle of an item is followed by this many bytes of its key, which `pickle.loads` passes over.
KEY_SIZE = 16
LIBRARIES = "random", "numpy.random", "torch"  # Each has a global generator.

_KINDS = {
    "random": ["Random"],
    "numpy.random": ["Generator", "RandomState", "BitGenerator"],
    "torch": ["Generator"],
}
_MOST_SIGHTINGS = 1024
_MOST_SEARCHED = 100_000
_PLAIN = {int, float, str, bytes, bool, type(None)}


def kinds() -> tuple[type, ...]:
    """Those of the libraries that are loaded."""
    found = [
        getattr(sys.modules.get(library), name, None) for library, names in _KINDS.items() for name in names
    ]
    return tuple(filter(None, found))


def is_generator(value: object, known: tuple[type, ...]) -> bool:
    return issubclass(type(value), known) and type(value).__name__ != "SystemRandom"  # That one has no state.


def global_generator(library: str) -> Any:
    module = importlib.import_module(library)
    return module.default_generator if library == "torch" else module.random.__self__


def library_of(generator: object) -> str | None:
    """The library whose global generator this is."""
    for library in LIBRARIES:
        if library in sys.modules and global_generator(library) is generator:
            return library
    return None


def state_of(generator: Any) -> bytes:
    """A digest."""
    if type(generator).__module__.startswith("torch"):
        return xxh3_128_digest(bytes(generator.get_state().tolist()))
    return xxh3_128_digest(pickle.dumps(generator.__reduce__()[2:]))


def seeder(generator: Any) -> Callable[[int], object]:
    """What gives it a new state in place, from a number of 128 bits."""
    if hasattr(generator, "manual_seed"):
        return lambda seed: generator.manual_seed(seed >> 64)
    if hasattr(generator, "getstate"):
        return generator.seed  # type: ignore[no-any-return]
    if hasattr(generator, "get_state"):
        return partial(_seed_legacy, generator)
    # Setting only its state would leave `spawn` with the same children in every task.
    return getattr(generator, "bit_generator", generator).__init__  # type: ignore[no-any-return]


def _seed_legacy(generator: Any, seed: int) -> None:
    with swallow(TypeError):  # It wraps another kind of bit generator, which is found and seeded by itself.
        generator.seed([seed >> shift & 0xFFFFFFFF for shift in (0, 32, 64, 96)])


def _restorer(generator: Any) -> Callable[[], object]:
    if hasattr(generator, "getstate"):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())


def reseeded(data: bytes, count: int) -> Any:
    """What stands in a pickle for a generator that earlier tasks were given too."""
    generator = pickle.loads(data)
    seeder(generator)(xxh3_128_intdigest(b"%b%d" % (state_of(generator), count)))
    return generator


class Sightings:
    """Counts how often a generator was sent while it had one state. It remembers the latest generators only."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # It holds each generator too, so that its id stays its own.
        self._seen: OrderedDict[tuple[int, bytes, str], tuple[Any, int, dict[str, int]]] = OrderedDict()

    def before(self, generator: Any, function: str = "", folder: str | None = None) -> int:
        """A map with a `resume` folder that was counted before gets the same number, since it is the same map."""
        key = id(generator), state_of(generator), function
        with self._lock:
            _, count, folders = self._seen.pop(key, (generator, 0, {}))
            number = folders.setdefault(folder, count) if folder else count
            self._seen[key] = generator, max(count, number + 1), folders
            if len(self._seen) > _MOST_SIGHTINGS:
                self._seen.popitem(last=False)
        return number


def advance(library: str) -> None:
    """Take one draw from a global generator, as a loop over the items would have taken many."""
    module = sys.modules[library]
    if library == "torch":
        module.rand((), device="cpu")
    else:
        module.random()


class Seeds:
    """In a worker, the generators that one work's tasks can reach."""

    def __init__(self, has_gpus: bool = False) -> None:
        self._has_gpus = has_gpus
        self._draws: Draws | None = None
        self._key = b""
        self._libraries: dict[str, tuple[Callable[[int], object], bytes]] = {}
        self._objects: dict[int, tuple[Callable[[int], object], bytes]] = {}
        self.is_active = False

    def use(self, draws: Draws) -> None:
        self._draws = draws
        self.is_active = True
        self._use_libraries(draws.libraries)

    def _use_libraries(self, states: dict[str, bytes]) -> None:
        for library, state in states.items():
            with swallow(ImportError):
                generator = global_generator(library)
                # torch's own function seeds the GPUs too, and is far slower.
                seeded = sys.modules[library] if library == "torch" and self._has_gpus else generator
                self._libraries[library] = seeder(seeded), state or state_of(generator)

    def add_libraries(self) -> None:
        """`setup` or a module may have imported and seeded one that the caller lacks."""
        if self._draws:
            new = [name for name in LIBRARIES if name in sys.modules and name not in self._libraries]
            self._use_libraries(dict.fromkeys(new, b""))

    def add(self, roots: Iterable[Any]) -> list[int]:
        """Look for generators in these values, and return the ids of the new ones."""
        found = _search(list(roots), self._draws.tasks if self._draws else 0)
        new = [each for each in found if id(each) not in self._objects and not library_of(each)]
        for generator in new:
            self._objects[id(generator)] = seeder(generator), state_of(generator)
            self.is_active = True
        return list(map(id, new))

    @contextlib.contextmanager
    def importing(self, module: ModuleType) -> Iterator[None]:
        """Only a worker's first task pays for an import, and it must draw what it would have drawn as a later one."""
        if not self._key:
            yield
            return
        known = set(self._libraries)
        restorers = [_restorer(global_generator(library)) for library in known]
        yield
        for restore in restorers:
            restore()
        self.add_libraries()
        self._seed([each for library, each in self._libraries.items() if library not in known])
        values = [value for name, value in vars(module).items() if not name.startswith("__")]
        self._seed([self._objects[new] for new in self.add(values)])

    def begin_task(self, key: bytes) -> None:
        self._key = key + (self._draws.salt if self._draws else b"")
        self._seed([*self._libraries.values(), *self._objects.values()])

    def _seed(self, generators: list[tuple[Callable[[int], object], bytes]]) -> None:
        for seed, state in generators:
            seed(xxh3_128_intdigest(state + self._key))


def _search(level: list[Any], tasks: int) -> list[Any]:
    """Modules, classes and the globals of functions are not looked into, since they lead to everything."""
    known = kinds()
    found = []
    seen: set[int] = set()
    while known and level and len(seen) < _MOST_SEARCHED:
        following = []
        for value in level[:_MOST_SEARCHED]:
            if type(value) in _PLAIN or id(value) in seen or issubclass(type(value), type | ModuleType):
                continue
            seen.add(id(value))
            if is_generator(value, known):
                found.append(value)
            if type(value) is FunctionType:
                following += [value.__defaults__, value.__kwdefaults__, value.__closure__, vars(value)]
            elif not hasattr(type(value), "bit_generator") and not _has_one_for_each(value, tasks, known):
                following += gc.get_referents(value)[:_MOST_SEARCHED]
        level = following
    return found


def _has_one_for_each(value: Any, tasks: int, known: tuple[type, ...]) -> bool:
    """Such a list, as `rng.spawn(len(items))` gives, already has a stream for each task."""
    if type(value) not in (list, tuple, dict) or tasks < 2 or len(value) != tasks:
        return False
    members = value.values() if type(value) is dict else value
    is_by_name = type(value) is dict and any(isinstance(key, str) for key in value)
    return not is_by_name and all(is_generator(member, known) for member in members)
