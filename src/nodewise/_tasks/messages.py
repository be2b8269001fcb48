"""What passes between the caller, a node and its workers.

Items and results travel as pickles that only the two ends open, so a node needs none of the user's modules.
"""

import math
import struct
import time
from collections import deque
from collections.abc import Iterator
from typing import Final, NamedTuple, Protocol

from .parcel import Parcel

# How a try ended. The payload is the pickled result for DONE, and a packed error for the rest.
DONE = 0
RAISED = 1  # or timed out
KILLED = 2
NO_MEMORY = 3  # killed by SIGKILL, which is what the kernel sends when memory runs out
LOST = 4  # with its node
STOPPED = 5  # it was told to stop
OUTLASTED = 6  # it had two whole jobs, which were not enough, and it saved nothing
UNPREPARED = 7  # no worker could load its function or run its setup
OUT_OF_MEMORY = 8  # The kernel's count or the scheduler says that it was killed for memory.

# Ids, tasks and outcomes are plain tuples, because there are millions. The constants name their places.

# An executor's workers serve several works at once, so an id names both a work and an item. Any caller that has the
# same items gives a task the same id.
TaskId = tuple[int, int]
WORK: Final = 0  # the number of its `Work`, which is 0 for a plain map
INDEX: Final = 1  # of its item, or of a batch's first item
SETUP = -1  # the index that stands for a worker's setup

Task = tuple[TaskId, bytes]
ID: Final = 0
ITEM: Final = 1  # as a pickle

Outcome = tuple[TaskId, int, int, float, float, bytes, int]  # Its ID comes first too.
STATUS: Final = 1
WORKER: Final = 2
START: Final = 3
SECONDS: Final = 4
PAYLOAD: Final = 5
PEAK: Final = 6  # the most memory that it held, in bytes


def unstarted(id: TaskId, status: int = STOPPED, worker: int = 0, error: bytes = b"") -> Outcome:
    """The outcome of a task that a pool gives up before it has run."""
    return id, status, worker, time.monotonic(), 0.0, error, 0


# From a worker: status, start, seconds, peak memory and the size of the payload that follows.
ANSWER = struct.Struct("<BddQQ")
BROKE = 254  # as RAISED, from a worker whose GPU is of no more use to it. Only its pool sees this.
NOTICE = 255  # the status of an answer that is a warning for the user
# A worker sends these on its control socket.
STARTED = ord("s")
READY = ord("r")  # It has loaded a work.
READ_NOW = ord("!")  # Its pipe is full, or holds a notice.
SAVED = ord("v")
GPU_IDLE = ord("i")  # Its tasks use torch, but have not used its GPU so far.
GPU_USED = ord("g")
FINISHED = ord(".")  # It starts no more tasks of its batch.


class Size(NamedTuple):
    """What a task asks for, or what a node or a job has. A task has 0 for what it leaves unsaid."""

    gpus: int = 0
    cpus: int = 0
    memory: int = 0  # in bytes
    seconds: float = 0.0  # a job's time limit
    timeout: float = 0.0  # A task is killed after this long.


class Sized(bytes):
    """The payload of a task that has a size of its own."""

    size = Size()
    asked: Size | None = None  # If it has outgrown a job, this is what the user asks for it.


class Alone(Sized):
    """The payload of a task that gets its node to itself."""


class JobSize(NamedTuple):
    """What decides whether a task that has outgrown a worker job can have a larger one."""

    has: Size
    usual: Size  # what the user's own options give a job
    most: Size  # what the partition allows


class Needs(NamedTuple):
    workers_per_node: int | None = None
    cpus_per_task: int | None = None
    gpus_per_task: int = 0
    mem_per_task: int | None = None
    # The fields of `Size` in which tasks differ. Above, those count as unsaid, except that GPUs count as one.
    varying: tuple[str, ...] = ()

    @property
    def size(self) -> Size:
        """What every task asks for."""
        gpus = 0 if "gpus" in self.varying else self.gpus_per_task
        return Size(gpus, self.cpus_per_task or 0, self.mem_per_task or 0)


class Work(NamedTuple):
    """What every worker of a run is told."""

    functions: Parcel  # `fn` and `setup`
    batched: bool
    task_timeout: float | None
    log_dir: str | None
    folder: str
    path: list[str]
    argv: list[str]
    main_classes: frozenset[str]
    needs: Needs  # what each of its tasks must have
    grace: float | None = None
    needs_folder: bool = True  # the user's own Dask cluster need not have the caller's folder
    one_task_each: bool = False  # whether a worker ends after its first task
    is_watched: bool = False  # whether each result comes with what its task has used
    may_watch: bool = False  # whether its workers may get a work that is watched, as an executor's may
    number: int = 0


class Offer(NamedTuple):
    """What one process can give to workers. A host may have several such processes."""

    host: str
    cpus: int
    gpus: list[str]
    gpu_scope: str = ""  # on one host, equal names are the same GPU only within one scope
    mask: frozenset[int] = frozenset()  # the CPUs that its workers may use, if not its own
    memory: int | None = None  # in bytes, shared with the host's other offers
    job: str = ""  # offers from different worker jobs share nothing, even on one host
    # This is what its job asked for, if that is for tasks which the usual jobs cannot hold.
    larger: Size | None = None


class Slots(NamedTuple):
    """How an offer is divided among workers."""

    host: str
    threads: int
    gpus: list[str]  # for each worker, the names of its GPUs with commas between
    mask: frozenset[int] = frozenset()
    room: Size | None = None  # If tasks differ in size, they are packed into this.
    loose_gpus: tuple[str, ...] = ()  # These go to the tasks that ask for them.
    # These two are what the pool costs, whether or not its workers use it.
    cpus: int = 0
    memory: int = 0

    @property
    def size(self) -> int:
        return len(self.gpus)


class Drain(NamedTuple):
    """From a link: this pool is leaving, and the run goes on. It may come again, with less time or a warning."""

    reason: str
    grace: float
    warn: bool = False  # whether `should_stop` turns true in its tasks now
    expires: bool = False  # whether the reason is its job's time limit


class Order(NamedTuple):
    """From the caller to a node, which answers each with a report."""

    tasks: list[Task]
    start: tuple[Work, Slots] | None = None  # in the first order
    wait: float = 0.0  # how long the node may wait for news before it answers
    give_back: bool = False  # another node has idle workers
    grace: float | None = None  # finish: running tasks have this long
    warn: bool = True  # with `grace`: whether they are told to stop
    works: tuple[Work, ...] = ()  # see `Engine.add`
    cancelled: tuple[tuple[int, float], ...] = ()  # see `Engine.cancel`
    stacks: bool = False  # see `Engine.ask_for_stacks`


class Report(NamedTuple):
    """A node's news. Times are by its own monotonic clock, which read `now` when it reported."""

    slots: Slots
    now: float
    outcomes: list[Outcome]
    running: int = 0
    error: bytes | None = None  # packed; the run cannot go on
    stopping: bool = False  # it had a stop signal
    returned: tuple[TaskId, ...] = ()  # tasks that it has not started, for another node to take
    waited: float = 0.0  # for news, before this report
    ended: bool = False
    name: str = ""  # tells apart the pools of one run
    active: tuple[tuple[TaskId, float], ...] = ()  # the id and start of each task or setup that is not quick
    blocked: int = 0  # slots that can take no task now, though they run none
    saved: tuple[TaskId, ...] = ()  # tasks that have saved a checkpoint
    notices: tuple[str, ...] = ()  # warnings for the user
    stacks: tuple[tuple[TaskId, str], ...] | None = None  # by id, once after each request
    set_aside: bool = False
    refused: tuple[tuple[TaskId, str], ...] = ()  # tasks that fit nowhere, each with the reason
    busy_cores: int = 0  # from a pool that packs its tasks
    job: JobSize | None = None  # with the failures of a worker job

    @property
    def first_start(self) -> float:
        """Of the tasks that it tells of. It is infinite if there are none."""
        starts = [start for id, start in self.active if id[INDEX] != SETUP]
        starts += [outcome[START] for outcome in self.outcomes]
        return min(starts, default=math.inf)


class Engine(Protocol):
    """Runs tasks somewhere. Only `demand` and `wake` may be used from another thread."""

    @property
    def demand(self) -> int:
        """How many tasks should be waiting in the queue."""

    def wake(self) -> None:
        """End the wait in `step`, because the queue has new tasks."""

    def step(self, queue: deque[Task]) -> list[Report]:
        """Take tasks from the left of `queue`, and wait briefly for news."""

    def add(self, work: Work) -> None:
        """Accept tasks of this work too."""

    def cancel(self, number: int, grace: float) -> None:
        """Tell this work's tasks to stop, and end them after `grace`. Those not started come back as STOPPED."""

    def ask_for_stacks(self) -> None:
        """Have each pool put its tasks' stacks in a coming report."""

    def finish(self, grace: float) -> Iterator[Report]:
        """Tell running tasks to stop, give them this long, then end all workers. Must be read to its end."""
