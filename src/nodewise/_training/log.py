"""`nw.log`. The caller only notes the values in memory. A thread waits for devices, and for the disk."""

import functools
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, SupportsFloat, SupportsIndex

from .._base import exit_hooks
from .._base.arguments import unusable, whole_number
from .._base.debug import swallow
from .._base.errors import BadValue, NodewiseError
from .._base.text import clip, label, printable, warn
from .._base.variables import text
from .._collective.identity import is_main
from .._devices import accelerators
from .._devices.protocol import Accelerator
from .._jobs import logged, record
from .._schedulers import current
from .._watch import progress

_LONGEST_PAUSE = 1.0  # seconds between writes, which is also what a kill can lose
_PATIENCE = 3.0  # seconds for which a save or an exit waits for the write
_MOST_UNREAD = 100_000  # values that are still on a device
_NUMBER = "a number, or a tensor that holds one"

Reading = Callable[[], float]  # It waits until a device has the value.


def log(step: SupportsIndex, **numbers: SupportsFloat) -> None:
    """Keep these numbers in the job's record, for `nodewise jobs`, `nodewise status` and the job's page.

    Any rank may call it, and it waits for no other rank, device or disk. Only rank 0's values are kept, and only in
    a job or under `nodewise run`. A step that is logged again, as after a restart, replaces that and later ones.
    """
    step = whole_number(step, "step", 0)
    keeper = _own.keeper if _own.has_looked else _find_keeper()
    for name, value in numbers.items():
        shown = _shown(name)
        number = value if type(value) is float else _number(shown, value, is_kept=keeper is not None)
        if keeper:
            keeper.add(shown, step, number)


@functools.lru_cache(4 * logged.MOST_NAMES)
def _shown(name: str) -> str:
    shown = printable(name)
    if len(shown.encode()) > logged.LONGEST_NAME:
        raise BadValue(
            f"nw.log was given the name {clip(shown, 80)!r}. Use one of at most {logged.LONGEST_NAME} bytes."
        )
    return shown


def _number(name: str, value: Any, *, is_kept: bool) -> float | Reading:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        tensor = _local_tensor(name, value)
        return _read(tensor) if is_kept else 0.0
    is_one = getattr(value, "size", 1) == 1 and isinstance(value, Real | SupportsFloat)
    if is_one and hasattr(value, "devices"):  # An array of JAX never changes, so it can be read later.
        return lambda: float(value.item())
    if is_one:
        with swallow(TypeError, ValueError, OverflowError):
            number = value.item() if hasattr(value, "item") else value
            if not isinstance(number, str | bytes):
                return float(number)
    raise unusable(name, value, _NUMBER)


def _local_tensor(name: str, tensor: Any) -> Any:
    """The errors do not show the tensor, because that would wait for its device."""
    if tensor.numel() != 1 or tensor.is_complex():
        shape = label(tuple(tensor.shape))
        raise BadValue(f"nw.log was given {name}= a {tensor.dtype} tensor of shape {shape}. Give {_NUMBER}.")
    if not hasattr(tensor, "placements"):
        return tensor.detach()
    if not all(placement.is_replicate() for placement in tensor.placements):
        raise BadValue(
            f"nw.log was given {name}= a DTensor of which each rank has only a part. Give its .full_tensor()."
        )
    return tensor.detach().to_local()


def _read(tensor: Any) -> float | Reading:
    gpu = _gpu()
    return gpu.read_later(tensor) if gpu.holds(tensor) else float(tensor)


@functools.cache
def _gpu() -> Accelerator:
    return accelerators.gpu()


class _Keeper:
    """Holds this process's values, and has them written."""

    def __init__(self, find_folder: Callable[[], Path | None]) -> None:
        self._find_folder = find_folder
        self._curves = logged.Curves()
        self._lock = threading.RLock()  # A signal handler may log too.
        # Once a name has had a value on a device, all its values queue here, so that they keep their order.
        self._unread: deque[tuple[str, int, float | Reading]] = deque(maxlen=_MOST_UNREAD)
        self._queued_names: set[str] = set()
        self._has_news = threading.Event()
        self._is_urgent = threading.Event()
        self._waiters: deque[threading.Event] = deque()
        self._has_warned = False
        self._file: logged.CurveFile | None = None
        threading.Thread(target=self._run, name="nodewise-log", daemon=True).start()

    def add(self, name: str, step: int, number: float | Reading) -> None:
        if isinstance(number, float) and name not in self._queued_names:
            self._keep(name, step, number)
        else:
            self._queued_names.add(name)
            self._unread.append((name, step, number))
        if not self._has_news.is_set():
            self._has_news.set()

    def flush(self) -> None:
        written = threading.Event()
        self._waiters.append(written)
        self._is_urgent.set()
        self._has_news.set()
        written.wait(_PATIENCE)

    def hear(self, what: str, step: int) -> None:
        """The steps before a save are never repeated, and a requeue may end this process at any moment."""
        if what in ("saved", "unfinished"):
            self.flush()

    def _keep(self, name: str, step: int, number: float) -> None:
        with self._lock:
            self._curves.add(name, step, number)
        if name not in self._curves.points and not self._has_warned:
            self._has_warned = True
            warn(f"nw.log keeps {logged.MOST_NAMES} names, so {name!r} and any further ones are left out.")

    def _run(self) -> None:
        began = time.monotonic()
        while True:
            self._has_news.wait()
            self._has_news.clear()
            self._is_urgent.clear()
            waiters = [self._waiters.popleft() for _ in range(len(self._waiters))]
            self._take_from_devices()
            with swallow(OSError):
                self._write()
            for waiter in waiters:
                waiter.set()
            # A short run has few values, and should lose none of them to a kill.
            self._is_urgent.wait(min(_LONGEST_PAUSE, (time.monotonic() - began) / 20))

    def _take_from_devices(self) -> None:
        for _ in range(len(self._unread)):
            name, step, number = self._unread.popleft()
            with swallow(Exception):  # The script meets a broken device by itself.
                self._keep(name, step, number if isinstance(number, float) else number())

    def _write(self) -> None:
        with self._lock:
            copy = logged.Curves({name: list(points) for name, points in self._curves.points.items()})
        if logged.route.to_launcher:
            logged.route.to_launcher(logged.packed(copy))
            return
        if not self._file:
            folder = self._find_folder()
            if not folder:
                return
            self._file = logged.CurveFile(folder)
        self._file.write(copy)


@dataclass
class _OwnLog:
    has_looked: bool = False
    keeper: _Keeper | None = None


_own = exit_hooks.per_process(_OwnLog())


def _folder(launch: str | None) -> Path | None:
    return record.own_folder() if current.own_job() else record.folder(f"local-{(launch or '')[:8]}")


def _find_keeper() -> _Keeper | None:
    """Makes one, if this process's values are kept. A map's tasks are many, and none speaks for the job."""
    _own.has_looked = True
    launch = text(os.environ, "NODEWISE_RUN_ID")
    has_record = current.own_job() or launch
    with swallow(NodewiseError):
        if has_record and not text(os.environ, "NODEWISE_TASK") and is_main():
            keeper = _own.keeper = _Keeper(functools.partial(_folder, launch))
            progress.listen(keeper.hear)
            exit_hooks.at_exit(keeper.flush)
    return _own.keeper
