"""What passes between the caller, a node and its workers.

Items and results travel as pickles that only the two ends open, so a node needs none of the user's modules.
"""

import struct
from typing import NamedTuple

# How a try ended. The payload is the pickled result for DONE, and a packed error for the rest.
DONE, RAISED, KILLED, LOST = range(4)

# Plain tuples, because there are millions.
Task = tuple[int, bytes]  # index, payload
Outcome = tuple[int, int, int, float, float, bytes]  # index, status, worker, start, seconds, payload

# From a worker: status, start, seconds and the size of the payload that follows.
ANSWER = struct.Struct("<BddQ")
# A worker rings these on its socket.
STARTED, READY, READ_NOW, FINISHED = b"sr!."


class Needs(NamedTuple):
    workers_per_node: int | None = None
    cpus_per_task: int | None = None
    gpus_per_task: int = 0


class Work(NamedTuple):
    """What every worker of a run is told."""

    functions: bytes  # `fn` and `setup` in one pickle, so that they share their globals
    batched: bool
    task_timeout: float | None
    log_dir: str | None
    folder: str
    path: list[str]
    argv: list[str]
    main_classes: frozenset[str]


class Slots(NamedTuple):
    """How one node is divided among workers."""

    host: str
    threads: int
    gpus: list[str]  # CUDA_VISIBLE_DEVICES for each worker

    @property
    def size(self) -> int:
        return len(self.gpus)


class Report(NamedTuple):
    """A node's news. Times are by its own monotonic clock, which read `now` when it reported."""

    slots: Slots
    now: float
    outcomes: list[Outcome]
    running: int = 0
    returned: tuple[int, ...] = ()  # tasks that it did not get to soon, for another node to take
    stopping: bool = False  # it had a stop signal
    error: bytes | None = None  # packed; the run cannot go on
