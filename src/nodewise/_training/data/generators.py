"""Seeds, and global random generators that a sampler or a stream has to itself."""

import contextlib
import hashlib
import random
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")

GLOBALS = ("Python", "NumPy", "torch")  # Stored positions hold these names.
State = tuple[Any, ...]  # of those three global generators

_READ_AHEAD_SECONDS = 0.01
_READ_AHEAD_ITEMS = 64


def derive(*parts: object) -> int:
    """A seed for these parts. Stored positions count on this staying the same."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1


def seed_globals(seed: int, which: Collection[str] = GLOBALS) -> None:
    if "Python" in which:
        random.seed(seed)
    if "NumPy" in which:
        np.random.seed(seed % 2**32)
    if "torch" in which:
        torch.default_generator.manual_seed(seed)


def get_globals() -> State:
    numpy: Any = np.random.get_state()
    algorithm, words, *rest = numpy
    # NumPy takes its words back several times faster from a list than from an array.
    return random.getstate(), (algorithm, words.tolist(), *rest), torch.get_rng_state()


def set_globals(state: State) -> None:
    of_python, of_numpy, of_torch = state
    random.setstate(of_python)
    np.random.set_state(of_numpy)
    torch.set_rng_state(of_torch)


@contextlib.contextmanager
def globals_kept(seed: int | None = None) -> Iterator[None]:
    """Undo what the block does to the global generators. With `seed`, it starts from that."""
    state = get_globals()
    try:
        if seed is not None:
            seed_globals(seed)
        yield
    finally:
        set_globals(state)


def isolated(items: Iterator[T], seed: int | None, *, read_ahead: bool = False) -> Iterator[T]:
    """Run an iterator with global generators of its own, which start from `seed`, or as they are now.

    Swapping the generators takes about 0.1 ms. With `read_ahead`, quick items share one swap.
    """
    state = get_globals() if seed is None else None
    patience = _READ_AHEAD_SECONDS if read_ahead else 0
    has_ended = False
    while not has_ended:
        ready: deque[T] = deque()
        deadline = time.monotonic() + patience
        with globals_kept():
            if state is not None:
                set_globals(state)
            elif seed is not None:
                seed_globals(seed)
            for item in items:
                ready.append(item)
                if time.monotonic() >= deadline or len(ready) == _READ_AHEAD_ITEMS:
                    break
            else:
                has_ended = True
            state = get_globals()
        while ready:  # What has been handed out must not stay in memory, where it would seem to be waiting.
            yield ready.popleft()


def fresh_generators(owners: Iterable[object], seed: int) -> list[tuple[dict[str, Any], str, object]]:
    """For each generator that is an attribute of these objects: where it is, and a seeded one of its kind."""
    found = []
    for depth, owner in enumerate(owners):
        attributes = getattr(owner, "__dict__", {})
        for name, value in attributes.items():
            fresh = _like(value, derive(seed, depth, name))
            if fresh is not None:
                found.append((attributes, name, fresh))
    return found


def _like(value: object, seed: int) -> object:
    if isinstance(value, torch.Generator):
        return torch.Generator(value.device).manual_seed(seed)
    if isinstance(value, random.Random):
        return random.Random(seed)
    if isinstance(value, np.random.Generator):
        return np.random.default_rng(seed)
    if isinstance(value, np.random.RandomState):
        return np.random.RandomState(seed % 2**32)
    return None
