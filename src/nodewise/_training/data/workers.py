"""Loader workers that outlive stop signals, and whose random draws follow the batch, not the worker."""

import copy
import functools
import itertools
import multiprocessing
import multiprocessing.resource_tracker
import os
import signal
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..._base import python_internals
from ..._base.processes import STOP_SIGNALS
from ..._devices import torch_private
from . import own_generators
from .generators import seed_globals

# Python ends leftover workers with SIGTERM and waits for them, and ours ignore that signal. So it is made to
# send this instead, which nothing else uses. SIGKILL will not do: torch reports it as a crash.
_DISMISS = signal.SIGVTALRM
_HANDLED = (*STOP_SIGNALS, _DISMISS)


def copy_of(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A copy keeps options that we do not know, and a subclass's behaviour."""
    inner = copy.copy(loader)
    torch_private.forget_workers(inner)
    vars(inner).update(
        generator=torch.Generator(), worker_init_fn=WorkerInit(loader.worker_init_fn, loader.collate_fn)
    )
    return inner


class Feed:
    """The inner loader's sampler. Persistent workers keep one for good, so it is refilled for each pass."""

    indices: Callable[[], Iterator[Any]]
    length: Callable[[], int]

    def __iter__(self) -> Iterator[Any]:
        return self.indices()

    def __len__(self) -> int:
        return self.length()


def start(loader: DataLoader[Any]) -> Iterator[Any]:
    """`iter(loader)`, for a loader whose `worker_init_fn` is a `WorkerInit`."""
    if not loader.num_workers:
        return iter(loader)
    if (loader.multiprocessing_context or multiprocessing).get_start_method() != "fork":
        # A stop signal ends a fork server, and its workers follow it. Spawning asks the same of a script.
        loader.multiprocessing_context = "spawn"
        multiprocessing.resource_tracker.ensure_running()  # Its first start unblocks SIGTERM.
    # A new worker inherits this mask, which shields it until it has its handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
    others = multiprocessing.active_children()
    try:
        batches = iter(loader)
        if isinstance(batches, Generator):  # A subclass's starts its workers only for its first batch.
            return itertools.chain(list(itertools.islice(batches, 1)), batches)
        return batches
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for worker in set(multiprocessing.active_children()) - set(others):
            python_internals.replace_terminate(worker, functools.partial(_dismiss, worker.pid))


def _dismiss(pid: int | None) -> None:
    for child in multiprocessing.active_children():  # Once it is reaped, its pid may be another's.
        if pid is not None and child.pid == pid:
            os.kill(pid, _DISMISS)
            child.join(5)
            child.kill()


@dataclass
class WorkerInit:
    """Runs in each new worker, and then calls the user's `worker_init_fn`."""

    users: Callable[[int], None] | None
    collate_fn: Any = None  # The worker does not otherwise show it.

    def __call__(self, worker_id: int) -> None:
        for number in STOP_SIGNALS:
            if number == signal.SIGTERM and not python_internals.can_replace_terminate():
                continue  # It is then the only way for Python to end this worker.
            # Programs that the dataset starts would inherit SIG_IGN, so a handler does nothing instead.
            signal.signal(number, lambda *_: None)
            signal.siginterrupt(number, False)
        signal.signal(_DISMISS, lambda *_: os._exit(0))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED)
        info: Any = torch.utils.data.get_worker_info()
        generators = own_generators.find(info.dataset, self.collate_fn)
        before = own_generators.digests(generators)
        if self.users is not None:
            self.users(worker_id)
            generators = own_generators.find(info.dataset, self.collate_fn)
        after = own_generators.digests(generators)
        _in_worker.inherited = {}
        _in_worker.reseeded = {}
        for path, generator in generators.items():
            kind = _in_worker.inherited if before.get(path) == after[path] else _in_worker.reseeded
            kind[path] = generator


@dataclass
class _InWorker:
    """The dataset's own generators, by their paths."""

    inherited: dict[str, Any] = field(default_factory=dict)  # as the script has seeded them
    reseeded: dict[str, Any] = field(default_factory=dict)  # by `worker_init_fn`, as a rule from torch's seed


_in_worker = _InWorker()


@dataclass
class Seeded:
    """An index on its way to a worker. Unpickling it there seeds the worker, and gives the plain index.

    That is the only moment between two batches that torch leaves to us. Wrapping the dataset would do too,
    but code in workers expects `get_worker_info().dataset` to be its own.
    """

    index: Any
    seed: int
    # This is for the dataset's own generators. An evaluation has none, since it may want the same draws in each pass.
    own_seed: int | None

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.index, self.seed, self.own_seed)


def _arrive(index: Any, seed: int, own_seed: int | None) -> Any:
    seed_globals(seed)
    if own_seed is not None:
        own_generators.seed(_in_worker.inherited, own_seed)
        own_generators.seed(_in_worker.reseeded, seed)
    return index
