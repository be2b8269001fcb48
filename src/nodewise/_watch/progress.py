"""What a rank tells its watcher: that it has moved on, and what it is spending its time on.

The counters are a row of doubles. In a job that is watched they lie on the rank's `board`, so they can be read
while the rank is stopped or holds the GIL. Each call here takes about a microsecond, and some more
where it leaves a mark for the device's clock.
"""

import array
import mmap
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from .._base.exit_hooks import per_process


class Sample(NamedTuple):
    """One rank's counters. The first four are seconds."""

    compute: float = 0
    data: float = 0  # waiting for a batch
    others: float = 0  # waiting for other ranks
    paused: float = 0  # in a `once` body, a save and the like
    state: float = 0  # the index of the one of those that it is in now
    since: float = 0  # when it entered that state, on its node's monotonic clock
    pauses: float = 0  # how many such blocks are open, in any thread
    saves: float = 0  # how many of them are `saving`
    announced: float = 0  # and how many are `working_alone`
    ticks: float = 0
    marks: float = 0  # those of the ticks that the same steps always repeat
    has_stepped: float = 0
    has_saved: float = 0
    has_finished: float = 0
    is_warned: float = 0  # a stop signal has reached it
    runs_ahead: float = 0  # Its host does not wait in torch's collectives, so only its device can time them.
    # The device's clock writes these.
    hidden_data: float = 0  # how much of `data` the device spent at work all the same
    hidden_others: float = 0  # the same for `others`
    gradient_seconds: float = 0  # how long the device has waited for the other ranks' gradients
    timed_passes: float = 0  # the backward passes in which that was measured
    # The sampler's thread writes these.
    sampled: float = 0  # when it last ran
    issued: float = 0  # collectives begun in torch's default group: by its device, where that is known
    completed: float = 0  # collectives finished in all of torch's groups
    begun: float = 0  # calls begun in the groups that run on the host. Sends and receives show only here.
    sampler_cpu: float = 0  # the seconds that this thread has used
    in_torch: float = 0  # whether it waits in one of them now
    is_joining: float = 0  # whether it is starting torch's default group
    is_device_late: float = 0  # whether its device has yet to reach one that its host has begun
    torch_seconds: float = 0  # how much of `compute` was such waiting
    # Whoever reads the counters fills in these.
    is_silent: float = 0
    is_stopped: float = 0
    efforts: float = 0  # It grows while the rank uses the CPU, a device or a disk. The rank may add to it.


INDEX = {name: index for index, name in enumerate(Sample._fields)}
# The states that a rank can be in. Each is the index of the counter for its seconds.
COMPUTE = INDEX["compute"]
DATA = INDEX["data"]
OTHERS = INDEX["others"]
PAUSED = INDEX["paused"]
_STATE = INDEX["state"]
_SINCE = INDEX["since"]
_PAUSES = INDEX["pauses"]
_TICKS = INDEX["ticks"]
_MARKS = INDEX["marks"]
_EFFORTS = INDEX["efforts"]
SIZE = 8 * len(INDEX)

# Marks, for `tick`.
BATCH = "batch"
REDUCTION = "reduction"

STEPPED = "stepped"  # the news that the first step is over

_SILENT_AFTER = 1.0  # seconds without the sampler's thread


class WaitTimer(Protocol):
    """What `device_clock` gives this module, which lies below it."""

    def begin_wait(self) -> None: ...

    def end_wait(self, state: int) -> None: ...


@dataclass
class _Own:
    counters: Any = field(default_factory=lambda: list(Sample(since=time.monotonic())))
    marks: Counter[Hashable] | None = field(default_factory=Counter)  # None once the first step is over
    thread: int = field(default_factory=lambda: threading.main_thread().ident or 0)
    outer: list[int] = field(default_factory=list)  # the states to go back to
    device_clock: WaitTimer | None = None
    own_reductions: int = 0
    lock: Any = field(default_factory=threading.Lock)
    listeners: list[Callable[[str, int], object]] = field(default_factory=list)


_own = per_process(_Own())


def tick(mark: Hashable = None) -> None:
    """Note progress. `mark` names something that a training loop repeats, such as `BATCH` or a call's line."""
    _own.counters[_TICKS] += 1
    if mark is None:
        return
    if mark is not REDUCTION:  # The sampler finds those in its own time.
        _own.counters[_MARKS] += 1
    marks = _own.marks
    if marks is None or _own.counters[_PAUSES]:
        return
    marks[mark] += 1
    if is_past_first_step(marks, mark):
        _own.marks = None
        put(has_stepped=True)
        _tell(STEPPED, 0)


def note_effort() -> None:
    """Others are at work for this process, so it is not idle. That is no progress."""
    _own.counters[_EFFORTS] += 1


def is_past_first_step(marks: Counter[Hashable], latest: Hashable) -> bool:
    """A step is over when something comes round again, or when gradients have been reduced for a batch."""
    if latest == REDUCTION and marks[BATCH] > 0:
        return True
    if latest in (REDUCTION, "should_stop"):
        return marks[latest] >= 2
    # Setting up may look at a batch or make a call twice, and trainers fetch one batch ahead.
    return marks[latest] >= 3


def has_stepped() -> bool:
    return _own.marks is None


def discount_reduction() -> None:
    """The next of torch's reductions is nodewise's own, and so no sign of a step."""
    _own.own_reductions += 1


def own_reductions() -> int:
    return _own.own_reductions


def use_device_clock(clock: WaitTimer) -> None:
    _own.device_clock = clock


def device_clock() -> WaitTimer | None:
    return _own.device_clock


class _TimedBlock:
    """A block whose time counts as one kind. Only the main thread's time is split."""

    def __init__(self, kind: int, counter: str | None = None) -> None:
        self._kind = kind
        self._counters = [_PAUSES, INDEX[counter]] if counter else [_PAUSES]

    def __enter__(self) -> None:
        if self._kind == PAUSED:
            _count_pause(self._counters, 1)
        if threading.get_ident() == _own.thread:
            outer = int(_own.counters[_STATE])
            _own.outer.append(outer)
            # Waiting for data inside a pause, as for an evaluation in a `once` body, is part of that pause.
            is_part_of_pause = self._kind == DATA and outer == PAUSED
            _switch(PAUSED if is_part_of_pause else self._kind)
            if _own.device_clock and outer == COMPUTE and self._kind != PAUSED:
                _own.device_clock.begin_wait()

    def __exit__(self, *_: object) -> None:
        if threading.get_ident() == _own.thread and _own.outer:  # a forked child has left no state
            outer = _own.outer.pop()
            if _own.device_clock and outer == COMPUTE and self._kind != PAUSED:
                _own.device_clock.end_wait(self._kind)
            _switch(outer)
        if self._kind == PAUSED:
            _count_pause(self._counters, -1)


# No progress is due in these three. They differ in how long the rank may also be idle.
paused = _TimedBlock(PAUSED)  # for ever, since it waits for something outside the job, as a map's caller does
working_alone = _TimedBlock(PAUSED, "announced")  # at least for the default limit: a `once` body and the like
saving = _TimedBlock(PAUSED, "saves")  # for the job's limit: a save or a resume
waiting_for_data = _TimedBlock(DATA)
waiting_for_others = _TimedBlock(OTHERS)


def _switch(state: int) -> None:
    counters = _own.counters
    now = time.monotonic()
    before = int(counters[_STATE])
    since = counters[_SINCE]
    counters[_STATE] = state
    counters[_SINCE] = now
    counters[before] += now - since


def _count_pause(counters: list[int], change: int) -> None:
    with _own.lock:
        for index in counters:
            _own.counters[index] = max(0, _own.counters[index] + change)
    if threading.get_ident() == _own.thread:
        tick()


def saved(step: int) -> None:
    """A checkpoint has been committed. Any thread may say so."""
    _tell("saved", step)


def resumed(step: int) -> None:
    _tell("resumed", step)


def went_back(step: int) -> None:
    """The run has gone back to this step's checkpoint, and given up what came after it."""
    _tell("went back", step)


def skipped(step: int) -> None:
    """This step's batches are left out. It may be said again after a restart."""
    _tell("skipped", step)


def finish(outcome: str = "finished") -> None:
    """The script is over, so no more progress is due. Only the first outcome counts."""
    if not own().has_finished:
        put(has_finished=True)
        _tell(outcome, 0)


def _tell(what: str, step: int) -> None:
    for listener in _own.listeners:
        listener(what, step)


def listen(listener: Callable[[str, int], object]) -> None:
    """Have `listener` called with news such as "saved" and its step, with `STEPPED`, and with the outcome."""
    _own.listeners.append(listener)


def put(**values: float) -> None:
    for name, value in values.items():
        _own.counters[INDEX[name]] = value


def add(name: str, amount: float) -> None:
    _own.counters[INDEX[name]] += amount


def own() -> Sample:
    return Sample(*_own.counters)


def share(fd: int) -> None:
    """Move the counters to the start of this file, and keep them there."""
    shared = memoryview(mmap.mmap(fd, SIZE)).cast("d")
    put(sampled=time.monotonic())
    with _own.lock:
        shared[:] = array.array("d", _own.counters)
        _own.counters = shared


def up_to_date(counters: Sequence[float]) -> Sample:
    """A rank's counters as its own node reads them, with the state that it is in counted up to now."""
    sample = Sample(*counters)
    values = list(counters)
    now = time.monotonic()
    if sample.since:  # Otherwise the rank has yet to take up its board.
        values[int(sample.state)] += now - sample.since
        values[INDEX["is_silent"]] = float(now - sample.sampled > _SILENT_AFTER)
    return Sample(*values)
