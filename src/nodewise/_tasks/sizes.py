"""Tasks of different sizes, as pure decisions: what fits where, which task goes next, and how a task grows."""

import bisect
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from .._base.text import byte_size, counted, duration
from .messages import ITEM, OUT_OF_MEMORY, Alone, JobSize, Size, Sized, Slots, Task

ANY = 1 << 62  # A node or a job has this much of what has no limit, or no known one.
UNLIMITED = Size(ANY, ANY, ANY, math.inf)
UNTRACKED_MEMORY = 1 << 20  # Where the scheduler does not count memory, it gives each node this much.
JOBS_OWN_MEMORY = 512 << 20  # A worker job's own processes need this much beside its tasks.
MOST_GROWTH = 8  # That is three doublings.
# Later tasks may overtake one this often for each worker. Then a node stops taking others until that one has started.
PATIENCE = 8

_UNSAID = Size()


def sized(payload: bytes, size: Size) -> Sized:
    marked = Sized(payload)
    marked.size = size
    return marked


def alone(payload: bytes) -> Alone:
    marked = Alone(payload)
    marked.size = size_of(payload)
    return marked


def with_growth(payload: bytes, growth: Size) -> Sized:
    marked = sized(payload, at_least(size_of(payload), growth))
    marked.asked = asked_for(payload)
    return marked


def asked_for(payload: bytes) -> Size:
    return (payload.asked or payload.size) if isinstance(payload, Sized) else _UNSAID


def size_of(payload: bytes) -> Size:
    return payload.size if isinstance(payload, Sized) else _UNSAID


def fits(size: Size, room: Size) -> bool:
    return (
        size.gpus <= room.gpus
        and size.cpus <= room.cpus
        and size.memory <= room.memory
        and size.seconds <= room.seconds
    )


def without(room: Size, sizes: Iterable[Size]) -> Size:
    """What is left beside these tasks. It is negative where they ask for more than there is."""
    gpus, cpus, memory = room.gpus, room.cpus, room.memory
    for size in sizes:
        gpus -= size.gpus
        cpus -= size.cpus
        memory -= size.memory
    return Size(gpus, cpus, memory, room.seconds)


def at_least(*sizes: Size) -> Size:
    """The smallest size that each of these fits into."""
    return Size._make(map(max, zip(*sizes, strict=True)))


def of_batch(sizes: Sequence[Size]) -> Size:
    """One call takes all these items, so it needs the room of the largest, and the time of all."""
    timeouts = [size.timeout for size in sizes]
    return at_least(*sizes)._replace(timeout=sum(timeouts) if all(timeouts) else 0.0)


def threads_for(size: Size, slots: Slots) -> int:
    """A task that asks for GPUs and says nothing of CPUs gets the same share of both."""
    if not slots.room:
        return slots.threads
    if size.gpus and slots.loose_gpus and not size.cpus:
        return max(1, slots.room.cpus * size.gpus // len(slots.loose_gpus))
    return size.cpus or slots.threads


def why_too_large(size: Size, rooms: Sequence[Size], where: str) -> str | None:
    """The failure of a task that fits none of these rooms. `where` is such as "any node has"."""
    if any(fits(size, room) for room in rooms):
        return None
    most = at_least(*rooms)
    beyond = [name for name in _WORDS if getattr(size, name) > getattr(most, name)]
    if beyond:
        problem = f"{_described(size, beyond)}, and the most that {where} is {_described(most, beyond)}"
    else:
        asked = [name for name in _WORDS if getattr(size, name)]
        problem = f"{_described(size, asked)}, which is more than {where} at once"
    return f"it asks for {problem}. Ask for less, or run it on larger nodes."


def described(size: Size) -> str:
    return _described(size, [name for name in _WORDS if getattr(size, name)])


_WORDS: dict[str, Callable[..., str]] = {
    "cpus": lambda count: counted(count, "CPU"),
    "gpus": lambda count: counted(count, "GPU"),
    "memory": lambda size: f"{byte_size(size)} of memory",
    "seconds": lambda seconds: f"a time limit of {duration(seconds)}",
}


def _described(size: Size, names: list[str]) -> str:
    return " and ".join(_WORDS[name](getattr(size, name)) for name in names)


def grown(asked: Size, status: int, job: JobSize) -> Size | None:
    """The memory or the time for the next try of a task that outgrew this job, or None if it can have no more.

    `asked` is what the user asks for it.
    """
    if status == OUT_OF_MEMORY:
        memory = min(2 * job.has.memory, MOST_GROWTH * max(asked.memory, job.usual.memory), job.most.memory)
        return Size(memory=memory) if job.has.memory < memory else None
    seconds = min(2 * job.has.seconds, MOST_GROWTH * max(asked.timeout, job.usual.seconds), job.most.seconds)
    return Size(seconds=seconds) if job.has.seconds < seconds else None


class _Waiting(NamedTuple):
    task: Task
    size: Size
    turn: int  # In a plain queue, this many tasks would have been taken before it.


class Backlog:
    """Tasks that wait for room. The largest that fits goes first, which leaves the small ones to fill the gaps.

    Small tasks would then keep a node from ever having room for a large one. So the oldest task may be overtaken only
    so often, and then the room that it needs is kept free as it comes.
    """

    def __init__(self) -> None:
        self._waiting: OrderedDict[int, _Waiting] = OrderedDict()  # by the number of their arrival
        # Tasks that differ only in memory share a sorted list, of their memory and their negative number.
        self._kinds: dict[Size, list[tuple[int, int]]] = {}
        self._numbers = itertools.count()
        self._taken = 0
        self.total = Size()

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[Task]:
        return (waiting.task for waiting in self._waiting.values())

    def add(self, task: Task, size: Size | None = None) -> None:
        size = size or size_of(task[ITEM])
        number = next(self._numbers)
        self._waiting[number] = _Waiting(task, size, self._taken + len(self._waiting))
        kind = _kind(size)
        if kind not in self._kinds:
            self._kinds = dict(sorted({**self._kinds, kind: []}.items(), reverse=True))
        bisect.insort(self._kinds[kind], (size.memory, -number))
        total = self.total
        self.total = Size(total.gpus + size.gpus, total.cpus + size.cpus, total.memory + size.memory)

    def overdue(self, workers: int) -> Size | None:
        """The size of the oldest task, if it may be overtaken no more."""
        oldest = next(iter(self._waiting.values()), None)
        return oldest.size if oldest and self._taken > oldest.turn + PATIENCE * workers else None

    def take(self, free: Size, workers: int) -> Task | None:
        """The task to start next on one node, which has this much free."""
        overdue = self.overdue(workers)
        if overdue and fits(overdue, free):
            return self.take_oldest(free)
        return self.take_largest(without(free, [overdue]) if overdue else free)

    def take_oldest(self, room: Size) -> Task | None:
        """None if that one does not fit."""
        number = next(iter(self._waiting), None)
        if number is None or not fits(self._waiting[number].size, room):
            return None
        return self._remove(number)

    def take_largest(self, free: Size) -> Task | None:
        """A task that asks for none of what is lacking still fits."""
        free = at_least(free, _UNSAID)
        for kind, members in self._kinds.items():
            if fits(kind, free):
                place = bisect.bisect_right(members, (free.memory, 1))
                if place:
                    _, negative_number = members[place - 1]
                    return self._remove(-negative_number)
        return None

    def take_all(self, is_wanted: Callable[[Task], bool] = lambda task: True) -> list[Task]:
        numbers = [number for number, waiting in self._waiting.items() if is_wanted(waiting.task)]
        return list(map(self._remove, numbers))

    def _remove(self, number: int) -> Task:
        task, size, _ = self._waiting.pop(number)
        members = self._kinds[_kind(size)]
        del members[bisect.bisect_left(members, (size.memory, -number))]
        if not members:
            del self._kinds[_kind(size)]
        self._taken += 1
        self.total = without(self.total, [size])
        return task


def _kind(size: Size) -> Size:
    return Size(size.gpus, size.cpus, 0, size.seconds)
