"""The random generators that a dataset, its helpers or a `collate_fn` keep for themselves."""

import json
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..._base.debug import swallow
from .generators import derive
from .helpers import reachable

_KINDS = random.Random, np.random.Generator, np.random.RandomState, torch.Generator


def find(dataset: Any, collate_fn: Any) -> dict[str, Any]:
    """By their paths. The global ones are left out, and so is one that has no state."""
    functions: list[Any] = [random.random, np.random.rand]
    known = {id(torch.default_generator), *(id(getattr(each, "__self__", None)) for each in functions)}
    found = {}
    for path, value in reachable({"dataset": dataset, "collate_fn": collate_fn}):
        is_generator = issubclass(type(value), _KINDS) and not isinstance(value, random.SystemRandom)
        if is_generator and id(value) not in known:
            known.add(id(value))
            found[path] = value
    return found


def capture(generators: Mapping[str, Any]) -> dict[str, Any]:
    return {path: _state_of(generator) for path, generator in generators.items()}


def _state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state()


def as_text(state: Any) -> str:
    """NumPy's integers are too large for most formats, so a stored position has each state as JSON."""
    return state if isinstance(state, str) else json.dumps(state, default=lambda array: array.tolist())


def digests(generators: Mapping[str, Any]) -> dict[str, int]:
    """Of each generator's present state, by its path."""
    states = capture(generators)
    return {path: derive(as_text(state)) for path, state in states.items()}


def restore(generators: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    """One that the script has since replaced by another kind is left as it is."""
    for path in generators.keys() & states.keys():
        generator = generators[path]
        state = json.loads(as_text(states[path]))
        with swallow(TypeError, ValueError, RuntimeError):
            if isinstance(generator, random.Random):
                version, words, gauss = state
                generator.setstate((version, tuple(words), gauss))
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            elif isinstance(generator, np.random.RandomState):
                generator.set_state(state)
            else:
                generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))


def seed(generators: Mapping[str, Any], number: int) -> None:
    for path, generator in generators.items():
        own = derive(number, path)
        if isinstance(generator, random.Random):
            generator.seed(own)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        elif isinstance(generator, np.random.RandomState):
            kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
            generator.set_state(np.random.RandomState(kind(own)).get_state(legacy=False))
        else:
            generator.manual_seed(own)


class OwnGenerators:
    """Those in the rank's own process, whose states a position holds. Workers' copies are seeded for each batch."""

    def __init__(self, loader: Any, rank: int, *, is_replayed: bool, is_shared: bool) -> None:
        """`is_replayed` is for a stream that a resume reads again, and `is_shared` for one that all ranks read.

        `loader` is None if it has a state of its own, which then covers its generators.
        """
        self._loader = loader
        self._rank = rank
        self._is_replayed = is_replayed
        self._is_shared = is_shared
        self.listed: list[Any] = []  # A generator among these is restored by its `Checkpoints`.
        self._found: dict[str, Any] = {}
        self._at_start: dict[str, Any] = {}  # of the pass, for those that a resume draws from again
        self._loaded: dict[str, Any] = {}  # for the pass that carries the loaded epoch on

    def look(self) -> None:
        loader = self._loader
        if loader is not None and not loader.num_workers:
            listed = set(map(id, self.listed))
            found = find(loader.dataset, loader.collate_fn)
            self._found = {path: each for path, each in found.items() if id(each) not in listed}

    def load(self, by_rank: Mapping[int, dict[str, Any]], *, is_mid_epoch: bool) -> None:
        """In mid-epoch they wait for the pass, since the script may yet set its dataset up for that epoch."""
        first = by_rank.get(0, {}) if self._is_shared else {}
        states = by_rank.get(self._rank, first)
        self._at_start = {}
        self._loaded = states if is_mid_epoch else {}
        if states and not is_mid_epoch:
            self.look()
            restore(self._found, states)

    def begin_pass(self, *, is_mid_epoch: bool) -> None:
        self.look()
        if is_mid_epoch:
            restore(self._found, self._loaded)
        else:
            self._loaded = {}
        replayed = {path: each for path, each in self._found.items() if path.startswith("dataset")}
        self._at_start = capture(replayed) if self._is_replayed else {}

    def states(self, *, is_mid_epoch: bool, has_begun: bool) -> dict[int, dict[str, Any]]:
        states = capture(self._found)
        if is_mid_epoch:
            states |= self._at_start if has_begun else self._loaded
        return {self._rank: states}
