"""Keeps the wanted number of worker jobs in Slurm's queue.

Slurm's commands may take a minute, so they all run in one thread here. The link only sets what it wants, and reads
what was last seen.
"""

import math
import re
import threading
import time
from dataclasses import dataclass, field

from ...._base.errors import NodewiseError
from ...._base.sockets import connect_timeout
from ...._base.text import counted, printable, warn
from ...._base.waiting import Notices, polling
from ...._schedulers.slurm import queue, requeueing, sbatch_options
from ...._schedulers.slurm.controller import SlurmError
from . import job_policy
from .janitor import Janitor
from .job_script import JobScript

_LONGEST_PAUSE = 30.0  # between two queries
_LONGEST_BACK_OFF = 300.0
_BENEFIT_OF_DOUBT = 10.0  # after the first job has died, for others that are starting
# After these, unlike after a refusal, sbatch's job may exist.
_NO_ANSWER = re.compile(
    r"timed out|unable to contact|connection (refused|reset)|temporarily|zero bytes|backup controller|gave no job id",
    re.IGNORECASE,
)


@dataclass
class Job:
    id: str
    limit: float
    submitted: float = field(default_factory=time.monotonic)
    state: str = "PENDING"
    reason: str = "None"
    seen: float = -math.inf  # when Slurm was asked for those
    started: float | None = None
    joined: bool = False
    is_leaving: bool = False  # by itself, in good order
    cancel_at: float = math.inf

    @property
    def is_live(self) -> bool:
        return self.state != "COMPLETING" and not queue.has_ended(self.state)


class JobQueue:
    def __init__(self, script: JobScript, most: int) -> None:
        self.jobs: dict[str, Job] = {}  # until they have ended
        self.avoid: set[str] = set()  # nodes
        self.error: BaseException | None = None
        self._script, self._most = script, most
        self._demand: tuple[int, int, list[Job]] = 0, 1, []
        self._limit = sbatch_options.time_limit(script.options, {}) or math.inf
        self._anyone_joined = self._closed = self._unsure = False
        self._array_most, self._failures, self._submit_at = most, 0, 0.0
        self._event = self._asked = self._needed = time.monotonic()
        self._outage: tuple[float, Notices] | None = None
        self._first_death: tuple[float, str] | None = None
        self._woken, self._janitor = threading.Event(), Janitor()
        self._thread = threading.Thread(target=self._main, name="nodewise-slurm", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def want(self, waiting: int, slots_each: int, joined: list[Job]) -> None:
        before, self._demand = self._wanted, (waiting, slots_each, joined)
        if self._wanted > before:
            self._woken.set()

    @property
    def _wanted(self) -> int:
        # A job that Slurm has ended may still be handing back its tasks. It must not be replaced twice.
        waiting, slots_each, joined = self._demand
        return job_policy.jobs_wanted(waiting, sum(job.is_live for job in joined), slots_each, self._most)

    def wind_down(self) -> None:
        """Queued jobs would only start in the place of those that now end."""
        self._demand, self._needed = (0, 1, []), -math.inf
        self._woken.set()

    def join(self, name: str) -> Job:
        """A job may be new to us: Slurm can take one without saying so."""
        job = self.jobs.setdefault(name, Job(name, self._limit))
        job.joined, job.state, job.started = True, "RUNNING", job.started or time.monotonic()
        self._anyone_joined, self._failures = True, 0
        self.look_soon()
        return job

    def look_soon(self) -> None:
        """Queries follow an event closely, and then ever more rarely."""
        self._event = time.monotonic()
        self._woken.set()

    def close(self) -> None:
        self._closed = True
        self._woken.set()
        if self._thread.is_alive():
            self._thread.join(3)  # it may be about to learn a new job's id
        self._brief_janitor()
        if not self._janitor.finish(10):
            warn(
                "Slurm does not answer. The run's jobs will be cancelled when it does, or exit as they start."
            )

    def _main(self) -> None:
        try:
            while not self._closed:
                try:
                    self._step(time.monotonic())
                except SlurmError as error:
                    self._note_outage(error)
                self._brief_janitor()
                self._woken.wait(0.25)
                self._woken.clear()
        except Exception as error:
            self.error = error

    def _step(self, now: float) -> None:
        if self._outage:  # a request would only wait in the controller's backlog, and take effect much later
            if now < self._asked + min(_LONGEST_PAUSE, 1 + (self._asked - self._outage[0]) / 2):
                return
            self._look()
        elif (self.jobs or self._unsure) and now > self._asked + min(
            max(1, self._asked - self._event), _LONGEST_PAUSE
        ):
            self._look()
        live = [job for job in list(self.jobs.values()) if job.is_live]
        self._judge_first_death(now, any(job.started for job in live))
        if len(live) <= self._wanted:
            self._needed = now
        # A queued job has a place in the queue to lose, so it outlasts a short lull.
        keep = self._wanted if now > self._needed + job_policy.IDLE_LEAST else self._most
        surplus = sorted(live, key=lambda job: not job.started)[keep:]
        if due := [job for job in live if now >= job.cancel_at] + [job for job in surplus if not job.started]:
            queue.cancel(*(job.id for job in due))
            for job in due:
                self.jobs.pop(job.id, None)
        elif len(live) >= self._wanted:
            self._array_most = self._most
        elif now >= self._submit_at and not self._first_death:
            self._submit(len(live))

    def _look(self) -> None:
        self._asked = now = time.monotonic()
        found = queue.own_jobs()
        self._outage = None
        if self._unsure:
            for each in found.values():
                if each.name == self._script.own_name and each.state == "PENDING":
                    self.jobs.setdefault(each.id, Job(each.id, self._limit))
        dead = []
        for job in list(self.jobs.values()):
            if job.started and job.started > now:  # it has joined since we asked
                continue
            seen = found.get(job.id)
            job.state, job.seen = seen.state if seen else "COMPLETED", now
            if job.state in requeueing.RUNNING:
                job.state = "RUNNING"
            if seen:
                job.reason, job.limit = seen.reason, seen.limit
                job.started = now - seen.used if job.state == "RUNNING" else job.started
            if job.state == "PENDING" and job.started:  # requeued, so it will join anew
                self.jobs[job.id] = Job(job.id, job.limit)
            elif queue.has_ended(job.state):
                del self.jobs[job.id]
                if not job.joined and job.state != "PREEMPTED":
                    how = f" as {seen.state}, with status {seen.status}," if seen else ""
                    dead.append((job, f"ended{how} before it joined the run"))
            elif job.state == "RUNNING" and seen and not job.joined and seen.used > connect_timeout():
                job.cancel_at = now
                dead.append(
                    (job, f"did not join the run within {connect_timeout():g} s (NODEWISE_CONNECT_TIMEOUT)")
                )
        if dead:
            (job, what), others = dead[0], len(dead) - 1
            also = f", as did {counted(others, 'other')}" if others else ""
            message = f"Worker job {job.id} {what}{also}. {self._script.last_words(job.id)}"
            if self._anyone_joined:
                self._back_off(message)
            else:
                self._first_death = self._first_death or (now, message)

    def _judge_first_death(self, now: float, others_are_starting: bool) -> None:
        if self._first_death:
            when, message = self._first_death
            if self._anyone_joined:
                self._first_death = None
                self._back_off(message)
            elif not others_are_starting or now > when + _BENEFIT_OF_DOUBT:
                raise NodewiseError(message)

    def _submit(self, live: int) -> None:
        before = None
        for _ in polling(1):  # the caller is still reading items, and one array is better than several
            if self._wanted in (before, self._most):
                break
            before = self._wanted
        if self._closed or (count := min(self._wanted - live, self._array_most)) < 1:
            return
        was_unsure, self._unsure = self._unsure, True
        self._brief_janitor()
        try:
            names = self._script.submit(count, sorted(self.avoid))
        except SlurmError as error:
            # A limit on the queue or on arrays refuses the whole array, and may allow a smaller one.
            self._array_most = max(1, count // 2)
            if _NO_ANSWER.search(str(error)):
                raise
            self._unsure = was_unsure
            if count == 1:
                self._note_refusal(printable(str(error), keep="\n"), live)
        else:
            if self._closed:  # meanwhile, so the janitor may have finished already
                queue.cancel(*names)
            for name in names:
                self.jobs.setdefault(name, Job(name, self._limit))
            self._unsure, self._asked = was_unsure, time.monotonic()
            self.look_soon()
        self._woken.set()

    def _note_refusal(self, said: str, live: int) -> None:
        if not live and not self._anyone_joined:
            raise NodewiseError(f"Slurm refused the worker jobs:\n{said}")
        self.avoid = set()  # they may have been all that fit
        self._back_off(f"Slurm refuses another worker job, beside the {live} that the run has:\n{said}")

    def _back_off(self, message: str) -> None:
        self._failures += 1
        pause = min(2.0 ** min(self._failures, 10), _LONGEST_BACK_OFF)
        self._submit_at = time.monotonic() + pause
        warn(f"{message}\nThe run goes on, and submits no job for {pause:g} s.")

    def _note_outage(self, error: SlurmError) -> None:
        self._asked = now = time.monotonic()
        since, notices = self._outage = self._outage or (now, Notices(0))
        if notices.is_due(now - since + 15):
            warn(printable(f"Slurm does not answer, and will be asked again. Running tasks go on. {error}"))

    def _brief_janitor(self) -> None:
        names = [job.id for job in list(self.jobs.values()) if job.is_live and not job.is_leaving]
        by_name = ["--me", "--state=PENDING", f"--name={self._script.own_name}"]
        self._janitor.tell([names] * bool(names) + [by_name] * bool(self._unsure and self._script.own_name))
