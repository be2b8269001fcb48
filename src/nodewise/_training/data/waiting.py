"""Which of the batches that a loader has handed out still wait in the script, as in a prefetcher.

The script does not say, so it is read from the order of fetches and backward passes. A *run* is some fetches and the
backward passes that follow them. A loop that fetches ahead has more fetches in its first run than its backward passes
account for. So has one that drops its first batch, and which batches are still in memory tells the two apart.
"""

import inspect
import itertools
import statistics
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..._base.errors import BadValue
from .. import updates
from .position import Position

MOST_WAITING = 1024
_MOST_PARTS = 4  # tensors of a batch that are watched
_USUAL_OF = 9  # runs


class Fetch:
    """One batch, and where the loader stood before it."""

    __slots__ = "_parts", "_plain", "before"

    def __init__(self, before: Position) -> None:
        self.before = before
        self._parts: list[Callable[[], object]] | None = None  # while it is being loaded
        self._plain: object = None  # a batch with no tensor, which cannot be watched

    def got(self, batch: Any) -> None:
        parts = [batch] if type(batch) is torch.Tensor else itertools.islice(_arrays_in(batch), _MOST_PARTS)
        self._parts = [weakref.ref(part) for part in parts]
        self._plain = None if self._parts else batch

    def let_go(self) -> None:
        self._plain = None

    def is_in_memory(self) -> bool:
        return self._parts is None or any(part() is not None for part in self._parts)

    def is_in_hand(self) -> bool:
        """Whether it is in a variable of the code that is saving. A prefetcher's own frame is not running."""
        parts = [self._plain, *(part() for part in self._parts or ())]
        wanted = {id(part) for part in parts if part is not None}
        frame = inspect.currentframe()
        while wanted and frame and (frame := frame.f_back):
            for value in list(frame.f_locals.values()):
                if id(value) in wanted or any(id(part) in wanted for part in _arrays_in(value)):
                    return True
        return False


def _arrays_in(value: Any, depth: int = 3) -> Iterator[Any]:
    kind = type(value)  # isinstance would wake lazy modules and proxies.
    if issubclass(kind, (torch.Tensor, np.ndarray)):
        yield value
    elif depth:
        if issubclass(kind, dict):
            value = dict.values(value)
        elif issubclass(kind, Mapping) or hasattr(kind, "__dataclass_fields__"):
            value = getattr(value, "__dict__", {}).values()
        elif not issubclass(kind, (list, tuple)):
            return
        for part in list(itertools.islice(value, 32)):
            yield from _arrays_in(part, depth - 1)


@dataclass(slots=True)
class _Run:
    fetches: int = 0
    backwards: int = 0
    steps: int = 0
    in_memory: int = 0  # how many of the latest batches were, at its first backward pass


class Waiting:
    """For one loader, since it was made or loaded. A prefetcher's thread may fetch while the script saves."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._usual: deque[tuple[int, int]] = deque(maxlen=_USUAL_OF)  # runs' fetches and backward passes
        # Nothing was trained before its first batch, as it would be for a validation's.
        self._is_training = True
        self._thread: threading.Thread | None = None  # that fetched last
        self.steps = 0  # the most that one optimizer has taken in the latest pass
        self._steps_of: Counter[int] = Counter()
        self._begin_afresh()
        updates.listeners.add(self)

    def _begin_afresh(self) -> None:
        self._fetches: deque[Fetch] = deque(maxlen=MOST_WAITING)
        self._first = self._run = self._worked = _Run()  # The last is the latest run with a backward pass.
        self._is_exhausted = False
        self._is_draining = False  # Training went on after the pass's end.
        self._drops_batches = False  # It is known that the first run's surplus was dropped, and not copied.
        self._unused = 0  # if each batch has one backward pass
        self._keeps_batches = False  # Waiting batches have been seen in memory.
        self._is_overdrawn = False

    def begin_pass(self, *, is_followed: bool) -> None:
        """A prefetcher that spans epochs asks for the next as soon as one ends. Any other is new."""
        with self._lock:
            self.steps = 0
            self._steps_of.clear()
            thread = threading.current_thread()
            is_same_thread = thread is self._thread and thread is not threading.main_thread()
            # A pass with no training, as for the data's mean, has left nothing waiting.
            goes_on = self._first.backwards > 0 and not self._is_draining
            if is_followed and self._is_exhausted and (is_same_thread or goes_on):
                self._is_exhausted = self._is_draining = False
                return
            if self._is_draining and self._run is self._first:  # It gathered the whole epoch.
                self._usual.append((self._run.fetches, self._run.backwards))
            self._begin_afresh()

    def begin_fetch(self, before: Position) -> Fetch:
        fetch = Fetch(before)
        with self._lock:
            self._thread = threading.current_thread()
            self._fetches.append(fetch)
            self._unused += 1
        return fetch

    def end_fetch(self, fetch: Fetch, batch: Any) -> None:
        with self._lock:
            fetch.got(batch)
            if len(self._fetches) > 1:  # Only the latest is looked for in the script's variables.
                self._fetches[-2].let_go()
            run = self._run
            if run.backwards:
                if run is not self._first:
                    self._usual.append((run.fetches, run.backwards))
                run = self._run = _Run()
            run.fetches += 1

    def cancel_fetch(self, fetch: Fetch | None, *, is_exhausted: bool) -> None:
        with self._lock:
            if fetch and self._fetches:
                self._fetches.pop()
                self._unused = max(self._unused - 1, 0)
            self._is_exhausted = is_exhausted

    def add_skip(self, batches: int) -> None:
        with self._lock:
            for fetch in self._fetches:
                fetch.before.skip += batches

    def on_backward(self) -> None:
        with self._lock:
            run = self._run
            if not run.fetches:
                self._is_training = self._is_training and self._thread is not None
                return
            if not run.backwards:
                run.in_memory = self._in_memory(max(self._first.fetches + run.fetches, self._unused))
                self._worked = run
                self._keeps_batches = self._keeps_batches or run.in_memory > 2
                if self._keeps_batches and run.in_memory:  # The script has dropped any before those.
                    self._unused = min(self._unused, run.in_memory)
            run.backwards += 1
            self._is_draining = self._is_exhausted
            self._is_overdrawn = self._is_overdrawn or not (self._unused or self._is_exhausted)
            self._unused = max(self._unused - 1, 0)
            while len(self._fetches) > max(self._first.fetches + run.fetches, self._unused):
                self._fetches.popleft()

    def on_step(self, optimizer: object) -> None:
        self._run.steps += 1
        self._steps_of[id(optimizer)] += 1
        self.steps = max(self.steps, self._steps_of[id(optimizer)])

    def _in_memory(self, most: int) -> int:
        latest = itertools.islice(reversed(self._fetches), min(most, 64 + self._run.fetches))
        count = sum(1 for _ in itertools.takewhile(Fetch.is_in_memory, latest))
        return most if count == 64 + self._run.fetches else count

    def oldest(self, *, is_under_way: bool, is_untrained: bool) -> Position | None:
        """Where the loader stood before the first batch that waits, if any does.

        `is_under_way` is whether the pass is. `is_untrained` is whether the script's step is still the resumed one.
        """
        with self._lock:
            if not self._first.backwards:
                count = self._unused if is_untrained and not self._is_exhausted else 0
            elif self._thread not in (threading.current_thread(), threading.main_thread()):
                count = self._count_in_thread(is_under_way)
            else:
                count = self._count(is_under_way and not self._is_exhausted)
            return self._fetches[-count].before if 0 < count <= len(self._fetches) else None

    def _count_in_thread(self, is_under_way: bool) -> int:
        """A thread's runs depend on timing, so only the totals can be used."""
        if self._is_overdrawn and self._is_training and is_under_way:
            raise BadValue(
                "A thread fetches this loader's batches ahead, and the loop makes more backward passes than it takes "
                "batches. So it is not known which batches still wait, and a resume would lose them. Loop over the "
                "loader itself, and give it num_workers= to load ahead."
            )
        return self._unused

    def _count(self, is_under_way: bool) -> int:
        run = self._run
        if self._is_exhausted and not self._is_draining:
            return 0
        fetches, backwards = self._usual_run()

        def left_of(each: _Run) -> int:
            return (each.fetches * backwards - each.backwards * fetches) // backwards

        lead = self._lead(left_of(self._first))
        if run is self._first:
            return lead
        if not run.backwards:  # The script saves before it trains on what it has fetched.
            return lead + (run.fetches if self._is_training and self._first.steps <= 2 else 0)
        is_finished = run.backwards >= backwards or run.steps == self._first.steps == 1
        left = min(left_of(run), 0) if is_finished else left_of(run)
        return lead + (max(left, 0) if is_under_way else left)

    def _usual_run(self) -> tuple[int, int]:
        """Its fetches and backward passes. Until a second run shows otherwise, each batch has one of those."""
        first, run = self._first, self._run
        if self._usual:
            return statistics.mode(reversed(self._usual))
        if run is first or (run.fetches, first.fetches) == (run.backwards, first.backwards):
            return 1, 1
        return run.fetches, first.backwards

    def _lead(self, surplus: int) -> int:
        """How many batches the loop stays ahead, if the first run had so many more than it used."""
        if surplus <= 0 or self._drops_batches:
            return 0
        run = self._worked
        used = run.fetches - surplus if run is self._first else run.fetches
        if run.in_memory > used:
            return min(surplus, run.in_memory - used)
        # Looking into a frame keeps its variables alive, so a yes must not be asked for again.
        self._drops_batches = self._fetches[-1].is_in_hand()
        return 0 if self._drops_batches else surplus
