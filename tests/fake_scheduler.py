"""A scheduler in memory, behind the same protocols as Slurm. Tests get it from the `scheduler` fixture.

Nothing happens by itself: time passes only in `advance`, and a job starts only in `start` or `enter`.

    job = scheduler.enter(hosts=["a", "b"], limit=600)  # this process is that job's script, on "a"
    scheduler.lose("b")  # the job holds "b" for `patience` seconds more
    scheduler.be_busy(30)  # the queue's calls raise SchedulerSilent for that long
    scheduler.advance(600)
    assert job.state == "TIMEOUT" and scheduler.requests == []
"""

import contextlib
import math
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field, fields

from nodewise._base import sockets
from nodewise._schedulers import current
from nodewise._schedulers.errors import SchedulerError, SchedulerMissing, SchedulerSilent
from nodewise._schedulers.jobs import JobPhase, OwnJob, QueuedJob, phase_of
from nodewise._schedulers.protocols import Holdings, StepCommand, Submitted


def pretend_time(monkeypatch, name, function):
    """Replace a function of `time` for this thread alone.

    Earlier tests leave threads that sleep in a loop, such as a lease's. Each would run a shared clock on at full speed.
    """
    owner, usual = threading.current_thread(), getattr(time, name)

    def either(*arguments):
        return (function if threading.current_thread() is owner else usual)(*arguments)

    monkeypatch.setattr(time, name, either)


@dataclass
class FakeJob:
    """Tests may set any field."""

    id: str
    hosts: list[str] = field(default_factory=lambda: ["node1"])
    limit: float = math.inf
    state: str = "PENDING"
    reason: str = "None"
    restarts: int = 0
    exit_code: int = 0
    name: str = ""
    is_batch: bool = True
    may_requeue: bool = True
    is_exclusive: bool = False  # Then a requeue must wait until its lost hosts have been given up.
    excluded: list[str] = field(default_factory=list)
    stdout: str = ""
    stderr: str = ""
    script: str = ""
    comment: str = ""
    script_host: str = ""  # It stays the same when that host is lost.
    started: float | None = None
    ended: float | None = None

    @property
    def phase(self):
        return phase_of(self.state)


class FakeScheduler:
    """A `ClusterScheduler`, and the handles by which a test moves it."""

    def __init__(self):
        self.now = 0.0
        self.patience = 300.0  # until a lost host is given up
        self.kill_wait = 0.0  # for how long a job that is ended stays COMPLETING
        self.memory = math.inf  # for how long the queue remembers a job that has ended
        self.keeps_accounts = False
        self.is_installed = True
        self.refusal = None  # With a message here, `submit` is refused.
        self.jobs = {}
        self.requests = []  # what has been asked for and granted, such as ("requeue", "1")
        self.calls = []  # the name of each call to the queue, answered or not
        self.own = None  # the OwnJob
        self.node = None
        self.hosts = None  # of the allocation. Set them with no job to have an allocation with no queue.
        self._lost = {}  # since when
        self._busy_until = -math.inf
        self._busy_takes = 0.0
        self._acts_while_busy = False
        self._ending = {}  # for each job that is COMPLETING, until when, and the state that follows

    def install(self, monkeypatch):
        monkeypatch.setattr(current, "scheduler", lambda: self)

    def drive_time(self, monkeypatch):
        """Make `time.monotonic` read this clock and `time.sleep` move it, so that one thread's waits take no time."""
        pretend_time(monkeypatch, "monotonic", lambda: self.now)
        # The last sliver of a wait can be too small to change a float, and that wait would never end.
        pretend_time(monkeypatch, "sleep", lambda seconds: self.advance(max(seconds, 1e-6)))

    def add(self, **facts):
        """A job that waits in the queue."""
        job = FakeJob(**{"id": str(len(self.jobs) + 1), **facts})
        self.jobs[job.id] = job
        return job

    def start(self, job):
        job.state = "RUNNING"
        job.reason = "None"
        job.script_host = job.hosts[0]
        job.started = self.now
        job.ended = None

    def enter(self, job=None, node=None, step=None, **facts):
        """Put this process in a running job, which is a new one unless it is given."""
        job = job or self.add(**facts)
        if job.phase is not JobPhase.RUNNING:
            self.start(job)
        self.own = OwnJob(job.id, job.id, "fake", job.restarts, job.is_batch, len(job.hosts), step)
        self.hosts = list(job.hosts)
        self.node = node or job.hosts[0]
        return job

    def end(self, job, state="COMPLETED", exit_code=0, reason="None"):
        """End its run. It is COMPLETING for `kill_wait` seconds, and then has that state."""
        job.state = "COMPLETING"
        job.exit_code = exit_code
        job.reason = reason
        self._ending[job.id] = self.now + self.kill_wait, state
        self._finish_endings()

    def lose(self, host):
        self._lost.setdefault(host, self.now)

    def restore(self, host):
        del self._lost[host]

    def is_lost(self, host):
        return host in self._lost

    def be_busy(self, seconds=math.inf, each_takes=0.0, acts=False):
        """No call is answered for so long, and each takes its time. With `acts`, requests take effect even so."""
        self._busy_until = self.now + seconds
        self._busy_takes = each_takes
        self._acts_while_busy = acts

    def advance(self, seconds):
        self.now += seconds
        for job in self.jobs.values():
            if job.phase is not JobPhase.RUNNING:
                continue
            job.hosts = [host for host in job.hosts if not self._is_given_up(host)]
            if not job.hosts:
                self.end(job, "NODE_FAIL")
            elif self.now >= job.started + job.limit:
                self.end(job, "TIMEOUT", reason="TimeLimit")
        self._finish_endings()

    def _is_given_up(self, host):
        return self.now >= self._lost.get(host, math.inf) + self.patience

    def _finish_endings(self):
        for name, (until, state) in list(self._ending.items()):
            if self.now >= until:
                del self._ending[name]
                job = self.jobs[name]
                job.state = state
                job.ended = self.now if job.phase is JobPhase.ENDED else None

    def answer(self, call, request=None):
        """Fail as the queue would now, or else carry out the request, if there is one, and return its result."""
        self.calls.append(call)
        if not self.is_installed:
            raise SchedulerMissing(f"`{call}` failed: it is not installed")
        if self.now >= self._busy_until:
            return request and request()
        if request and self._acts_while_busy:
            request()
        self.advance(self._busy_takes)
        raise SchedulerSilent(f"`{call}` failed: no answer")

    def own_job(self, env):
        return self.own

    def allocation(self, env):
        is_in_step = self.own and self.own.step is not None
        return FakeAllocation(self, list(self.hosts)) if self.hosts and not is_in_step else None

    def queue(self, cluster):
        return FakeQueue(self)

    def given_hosts(self, env):
        return list(self.hosts) if self.own else []

    def node_name(self, env):
        return self.node

    def node_number(self, env):
        return self.hosts.index(self.node) if self.node in (self.hosts or []) else 0

    def address(self, host):
        return "127.0.0.1"

    def daemon_port(self):
        return 0  # Nothing can listen there, so a probe is refused. Pretend the probe itself for a lost host.

    def tasks_behind(self, program, env):
        return None

    def unused_tasks(self, env):
        return None

    def holdings(self, env):
        return Holdings(dict.fromkeys(self.hosts or [], 1), [], False)

    def held_gpus(self, env):
        return {}

    def withholds_gpus(self, env):
        return False


class FakeAllocation:
    """An `Allocation`. The copies of a step are real processes on this machine."""

    def __init__(self, scheduler, hosts):
        self._scheduler = scheduler
        self.hosts = hosts
        self.cpus = [1] * len(hosts)

    def inside(self, container):
        return self

    def probe(self, host):
        return sockets.probe(self._scheduler.address(host), self._scheduler.daemon_port())

    def step(self, command, hosts=None, name="", *, is_pool=False):
        chosen = [host for host in self.hosts if host in (hosts or self.hosts)]
        self._scheduler.requests.append(("step", *chosen))
        if any(map(self._scheduler.is_lost, chosen)):
            return StepCommand(["false"], dict(os.environ))
        return StepCommand([sys.executable, "-P", __file__, ",".join(chosen), *command], dict(os.environ))

    def living_hosts(self):
        try:
            held = FakeQueue(self._scheduler).hosts(self._scheduler.own.id) if self._scheduler.own else []
        except SchedulerError:
            held = []
        return [host for host in self.hosts if host in held] or self.hosts

    def is_paused(self):
        own = self._scheduler.own
        return bool(own) and self._scheduler.jobs[own.id].phase is JobPhase.PAUSED


class FakeQueue:
    """A `Queue`."""

    name = "The fake scheduler"

    def __init__(self, scheduler):
        self._scheduler = scheduler

    def is_installed(self):
        return self._scheduler.is_installed

    def submit(self, script, options, env):
        def request():
            if self._scheduler.refusal:
                raise SchedulerError(self._scheduler.refusal)
            values = dict(word.split("=", 1) for word in options if "=" in word)
            job = self._scheduler.add(script=script, name=values.get("--job-name", ""))
            self._scheduler.requests.append(("submit", job.id))
            return Submitted(job.id)

        return self._scheduler.answer("submit", request)

    def jobs(self):
        self._scheduler.answer("jobs")
        return {job.id: self._seen(job) for job in self._remembered()}

    def history(self, jobs=()):
        known = self._scheduler.jobs.values() if self._scheduler.keeps_accounts else []
        return {job.id: self._seen(job) for job in known if not jobs or job.id in jobs}

    def describe(self, job):
        self._scheduler.answer("describe")
        parts = [self._seen(part) for part in self._remembered()]
        return [part for part in parts if job in (part.id, part.whole_id)]

    def hosts(self, job):
        self._scheduler.answer("hosts")
        found = self._find(job)
        return [] if found.phase in (JobPhase.WAITING, JobPhase.ENDED) else list(found.hosts)

    def time_left(self, job):
        self._scheduler.answer("time_left")
        found = self._find(job)
        if found.phase is not JobPhase.RUNNING or found.limit == math.inf:
            return None
        return int(found.started + found.limit - self._scheduler.now)

    def script(self, job):
        self._scheduler.answer("script")
        return self._find(job).script or None

    def comment(self, job):
        self._scheduler.answer("comment")
        return self._find(job).comment

    def set_comment(self, job, comment):
        def request():
            found = self._find(job)
            if found.phase is JobPhase.ENDED:
                return False
            found.comment = comment
            self._scheduler.requests.append(("set_comment", job))
            return True

        return self._scheduler.answer("set_comment", request)

    def has_lost(self, job, host):
        return host not in self.hosts(job)

    def requeue_must_wait(self, job):
        self._scheduler.answer("requeue_must_wait")
        return self._find(job).is_exclusive

    def avoid(self, job, hosts, needed):
        def request():
            found = self._find(job)
            new = [host for host in hosts if host not in found.excluded and self._seen(found).is_queued]
            found.excluded += new
            return new

        return self._scheduler.answer("avoid", request)

    def requeue(self, job, if_running=False):
        def request():
            found = self._find(job)
            if if_running and found.phase is not JobPhase.RUNNING:
                return
            if not (found.is_batch and found.may_requeue) or found.phase is JobPhase.WAITING:
                raise SchedulerError(f"`requeue` failed: job {job} cannot be requeued")
            found.restarts += 1
            self._scheduler.end(found, "PENDING", reason="BeginTime")
            self._scheduler.requests.append(("requeue", job))

        self._scheduler.answer("requeue", request)

    def end_step(self, job, step):
        self._scheduler.answer("end_step", lambda: self._scheduler.requests.append(("end_step", job, step)))

    def cancel(self, *jobs):
        self._cancel(lambda job: job.id in jobs)

    def cancel_waiting(self, name):
        self._cancel(lambda job: job.name == name and job.phase is JobPhase.WAITING)

    def _cancel(self, is_meant):
        def request():
            for job in self._remembered():
                if is_meant(job) and job.phase is not JobPhase.ENDED:
                    self._scheduler.end(job, "CANCELLED")
                    self._scheduler.requests.append(("cancel", job.id))

        self._scheduler.answer("cancel", request)

    def _remembered(self):
        oldest = self._scheduler.now - self._scheduler.memory
        return [job for job in self._scheduler.jobs.values() if job.ended is None or job.ended > oldest]

    def _find(self, name):
        for job in self._remembered():
            if job.id == name:
                return job
        raise SchedulerError(f"there is no job {name}")

    def _seen(self, job):
        shared = {each.name: getattr(job, each.name) for each in fields(QueuedJob) if hasattr(job, each.name)}
        if job.started is not None and job.phase is not JobPhase.WAITING:
            until = self._scheduler.now if job.ended is None else job.ended
            shared |= {"host": job.script_host, "used": until - job.started}
        return QueuedJob(**shared, number=job.id)


def _run_step(hosts, command):
    """The copies run with the real Slurm behind `current`, so they learn of their node from its variables."""
    copies = []
    for number, host in enumerate(hosts):
        env = {**os.environ, "SLURMD_NODENAME": host, "SLURM_NODEID": str(number)}
        copies.append(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, env=env)
        )

    def pass_on_input():
        while data := os.read(0, 1 << 16):
            for copy in copies:
                with contextlib.suppress(BrokenPipeError):
                    copy.stdin.write(data)
        for copy in copies:
            copy.stdin.close()

    def pass_on_output(copy):
        for line in copy.stdout:
            with writing:
                sys.stdout.buffer.write(line)
                sys.stdout.buffer.flush()

    writing = threading.Lock()
    for copy in copies:
        threading.Thread(target=pass_on_output, args=[copy]).start()
    signal.signal(signal.SIGTERM, lambda *_: [copy.kill() for copy in copies])
    threading.Thread(target=pass_on_input, daemon=True).start()
    return max(abs(copy.wait()) for copy in copies)


if __name__ == "__main__":
    sys.exit(_run_step(sys.argv[1].split(","), sys.argv[2:]))
