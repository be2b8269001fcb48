"""What is known of a job: by a process inside it (`OwnJob`), and by the queue (`QueuedJob`)."""

import enum
import math
import re
from dataclasses import dataclass

UNKNOWN = "UNKNOWN"  # the state of a job that nothing remembers


@dataclass(frozen=True)
class OwnJob:
    """The job that this process is in, as its environment describes it."""

    id: str  # names this job and no other to the queue, such as 7, or 7_0 in an array
    number: str  # what the job's folder is named after; each element of an array has its own
    cluster: str | None = None
    restarts: int = 0  # how often the job had been requeued when this process started
    is_batch: bool = False  # a job that is not, such as an interactive one, cannot be requeued
    node_count: int = 1  # as the job was given them, with any that it has lost since
    step: str | None = None  # the step of the job that this process is in
    user: str | None = None  # its owner's uid, which holds even in a container where all seem to be root
    started: str | None = None  # tells this run of the job from one of another job with the same id


class JobPhase(enum.Enum):
    WAITING = enum.auto()
    RUNNING = enum.auto()
    PAUSED = enum.auto()
    ENDING = enum.auto()  # its processes are being ended, for good or for a requeue
    ENDED = enum.auto()
    UNKNOWN = enum.auto()


_PHASES = {
    "RUNNING": JobPhase.RUNNING,
    # A running job passes through these two, and stays in them while one of its nodes does not answer.
    "SIGNALING": JobPhase.RUNNING,
    "RESIZING": JobPhase.RUNNING,
    "SUSPENDED": JobPhase.PAUSED,
    "STOPPED": JobPhase.PAUSED,
    "COMPLETING": JobPhase.ENDING,
    "BOOT_FAIL": JobPhase.ENDED,
    "CANCELLED": JobPhase.ENDED,
    "COMPLETED": JobPhase.ENDED,
    "DEADLINE": JobPhase.ENDED,
    "FAILED": JobPhase.ENDED,
    "NODE_FAIL": JobPhase.ENDED,
    "OUT_OF_MEMORY": JobPhase.ENDED,
    "PREEMPTED": JobPhase.ENDED,
    "TIMEOUT": JobPhase.ENDED,
    UNKNOWN: JobPhase.UNKNOWN,
}


def phase_of(state: str) -> JobPhase:
    """A state that is not listed counts as waiting, so that nobody takes such a job for gone."""
    return _PHASES.get(state, JobPhase.WAITING)


@dataclass(frozen=True)
class QueuedJob:
    """One job, one element of an array or one component of a heterogeneous job, as the queue last saw it.

    `state` and `reason` have the words that users see in `nodewise jobs`. They are Slurm's, and another scheduler
    translates its own into them. Decide by `phase` and the other properties, and not by those words.
    """

    id: str = ""  # such as 7, 7_0 in an array, or 7+0 in a heterogeneous job
    number: str = ""  # as in `OwnJob`
    state: str = UNKNOWN
    reason: str = "None"
    restarts: int = 0  # how often it has been requeued
    exit_code: int = 0
    signal: int = 0  # the one that ended its script
    host: str = ""  # the node that runs its script; empty until it has started

    # Only `Queue.jobs` fills in all of these.
    name: str = ""
    used: float = 0.0  # seconds
    limit: float = math.inf
    submitted: float = 0.0  # or last requeued, in seconds since the epoch; 0 if it is not known

    # Only `Queue.describe` fills in these.
    is_batch: bool = True
    may_requeue: bool = True
    stdout: str = ""  # the path of its log
    stderr: str = ""

    @property
    def whole_id(self) -> str:
        """The id of the array or the heterogeneous job that this is part of, or else its own."""
        return re.split("[_+]", self.id)[0]

    @property
    def phase(self) -> JobPhase:
        return phase_of(self.state)

    @property
    def has_ended(self) -> bool:
        return self.phase is JobPhase.ENDED

    @property
    def has_timed_out(self) -> bool:
        """While a job is ending, only its reason tells a time limit from a cancel."""
        return self.state == "TIMEOUT" or (self.phase is JobPhase.ENDING and self.reason == "TimeLimit")

    @property
    def is_queued(self) -> bool:
        """Whether it awaits a start. One that was requeued does so even while its last run is ending."""
        return self.state in ("PENDING", "REQUEUED") or self.reason == "BeginTime"

    @property
    def status(self) -> int:
        """As a shell would give it. Only a job that completed gives 0."""
        if self.state == "OUT_OF_MEMORY":
            return 137  # Slurm gives the signal as 125, which is none.
        if self.state == "COMPLETED" or self.exit_code:
            return self.exit_code
        if 0 < self.signal < 128:
            return 128 + self.signal
        return 1
