"""One worker job as its run knows it, where such jobs come from, and who sees to them in the end."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Protocol

from ...._schedulers.jobs import JobPhase, QueuedJob, phase_of
from ...messages import Size
from .sizing import Sizing


class JobSource(Protocol):
    """Where worker jobs come from. It alone knows the scheduler's options."""

    limit: float  # each job's time limit, in seconds
    own_name: str | None  # a name that only this run's jobs have, unless the user has chosen another
    sizing: Sizing

    def prepare(self) -> None:
        """Ask the scheduler what must be known before the first job. Raises if no job could hold a task."""

    def submit(self, count: int, avoid: Collection[str], larger: Size | None = None) -> list[str]:
        """Queue that many jobs, which are to keep off those nodes, and return their ids."""

    def size_of(self, job: QueuedJob) -> Size | None:
        """What an earlier driver's job was submitted with, if it is a larger one."""

    def is_final(self, refusal: str, *, is_queued: bool) -> bool:
        """Whether no wait will help a job that is refused with these words, or is queued with this reason."""

    def last_words(self, job: str) -> str:
        """The end of a job's log, as the end of a message."""


class Caretaker(Protocol):
    """Sees to the jobs when the caller ends, as `Janitor` describes it."""

    def tell(self, jobs: list[str], name: str | None) -> None: ...

    def finish(self, patience: float) -> bool: ...


@dataclass
class WorkerJob:
    """Times are those of `time.monotonic`."""

    id: str
    limit: float
    submitted: float = field(default_factory=time.monotonic)
    state: str = "PENDING"  # as in `QueuedJob`
    reason: str = "None"
    seen: float = -math.inf  # when the queue was asked for those two
    started: float | None = None
    joined: bool = False
    is_inherited: bool = False  # from an earlier driver, so it may be leaving for lack of one
    is_leaving: bool = False  # by itself, in good order
    cancel_at: float = math.inf
    larger: Size | None = None  # if it is for tasks that the usual jobs cannot hold
    needed_at: float = field(default_factory=time.monotonic)  # when such a task last waited for it

    @property
    def phase(self) -> JobPhase:
        return phase_of(self.state)

    @property
    def is_live(self) -> bool:
        return self.phase not in (JobPhase.ENDING, JobPhase.ENDED)

    def seconds_to_join(self, now: float) -> float:
        """How long it has had for that. An inherited job counts as submitted when this driver took it over."""
        return now - max(self.started or now, self.submitted)

    def update(self, seen: QueuedJob | None, now: float) -> None:
        """`seen` is None if the queue has forgotten the job."""
        self.seen = now
        if seen is None:
            self.state = "COMPLETED"
            return
        self.reason = seen.reason
        self.limit = seen.limit
        if seen.phase is JobPhase.RUNNING:
            self.state = "RUNNING"
            self.started = now - seen.used
        else:
            self.state = seen.state
