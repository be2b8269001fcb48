"""The seam between nodewise and a scheduler. Nothing above this folder knows which scheduler is behind it.

An `Allocation` is a set of hosts to work on, and a `Queue` holds jobs. Machines that are reached by ssh have
only the first. A host is always given by the scheduler's own name for it, which need not be a host name.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from .._base.sockets import Answer
from .._base.variables import Env
from .container import Container
from .jobs import OwnJob, QueuedJob

# Variables for a step that `can_refuse`.
REFUSAL_FILE = "NODEWISE_REFUSAL_FILE"  # a file descriptor, to which it writes why a host is unfit
SNAPSHOT = "NODEWISE_STEP_SNAPSHOT"  # a folder that must lead each copy's PYTHONPATH
EDITED_FILE = "NODEWISE_STEP_EDITED"  # With a file's name here, a host that cannot see that folder is unfit.
CHECKSUMS = (
    "NODEWISE_STEP_CHECKSUMS"  # JSON, with files' CRC-32. A host that has another version of one is unfit.
)


class StepCommand(NamedTuple):
    """What to run on this machine to start a step. The caller may add variables to `env`."""

    argv: list[str]
    env: dict[str, str]
    starter: str = "the step"  # what messages call it
    can_refuse: bool = False  # It checks each host at the start, and ends if one is unfit.
    rejoins: bool = False  # A host that is lost and returns gets a new copy, with all the input so far.
    # If the copies may be unable to reach the scheduler: the start of a command that runs beside each, and can.
    outside: Sequence[str] = ()


class Submitted(NamedTuple):
    id: str  # empty if the options asked only for a trial
    cluster: str = ""  # empty for the one that is asked by default


class Holdings(NamedTuple):
    """All that a job was given, whatever this process's share of it is."""

    cpus: dict[str, int]  # on each host for which that is known
    idle_hosts: list[str]  # those that no allocation reaches, as in a heterogeneous job
    uses_one_thread_per_core: bool  # Then the other threads count among its CPUs, and are idle on purpose.


class Allocation(Protocol):
    """Hosts that this process may spread work over."""

    @property
    def hosts(self) -> list[str]:
        """All that were given, with any that have been lost since."""

    @property
    def cpus(self) -> list[int]:
        """How many each of those hosts has, or 0 if only the host itself knows."""

    def inside(self, container: Container) -> "Allocation":
        """The same hosts, with steps that run in this container."""

    def step(
        self,
        command: Sequence[str],
        hosts: Sequence[str] | None = None,
        name: str = "",
        *,
        is_pool: bool = False,
    ) -> StepCommand:
        """One process that runs `command` once on each of `hosts`, with all that the allocation has there.

        Each copy gets the process's variables and all of its input, and their output is merged by lines. A copy's
        `node_number` is the place of its host among the step's, in the allocation's order. The step outlives a
        failed copy or a lost host, but ends if a host cannot be reached at the start. `command` begins with this
        process's Python, has no lone colon for a word, and must end when its input does. `is_pool` says that the copies
        do not depend on each other. Raises if no step can be started from here.
        """

    def probe(self, host: str) -> Answer:
        """Ask a host itself for a sign of life. This takes seconds if it is off."""

    def living_hosts(self) -> list[str]:
        """The hosts that the scheduler has not given up, which can take it minutes. All, if it does not say."""

    def is_paused(self) -> bool:
        """Whether the scheduler has stopped the processes on the hosts for a while. False if it does not say."""


class Queue(Protocol):
    """The jobs of one cluster. Each call may take a minute, and raises a `SchedulerError` if it fails."""

    @property
    def name(self) -> str:
        """The scheduler's, for messages."""

    def is_installed(self) -> bool:
        """Whether it can be asked from this machine at all. This asks it nothing."""

    def submit(self, script: str, options: Sequence[str], env: Env) -> Submitted:
        """Queue a batch script. `options` are the user's, in the scheduler's own words."""

    def jobs(self) -> dict[str, QueuedJob]:
        """All of the user's jobs by id, in one question. The queue forgets one some minutes after its end."""

    def history(self, jobs: Collection[str] = ()) -> dict[str, QueuedJob]:
        """What the site's accounts say of these jobs, or else of the user's last week. Never raises."""

    def describe(self, job: str) -> list[QueuedJob]:
        """The parts of any user's job, in detail. There are none if the queue has forgotten it or hides it."""

    def hosts(self, job: str) -> list[str]:
        """The hosts that the job holds now."""

    def time_left(self, job: str) -> int | None:
        """The seconds until its time limit. None if it has no limit, or is not running."""

    def script(self, job: str) -> str | None:
        """Its batch script, or None if the scheduler has none or does not show it."""

    def comment(self, job: str) -> str:
        """Text that lasts as long as the job, through its requeues. The user may have put some there."""

    def set_comment(self, job: str, comment: str) -> bool:
        """False if the job has ended. One that ran out of time takes a comment again once it is requeued."""

    def has_lost(self, job: str, host: str) -> bool:
        """Whether the scheduler, too, cannot reach this host of the job. Asking prompts it to look."""

    def requeue_must_wait(self, job: str) -> bool:
        """Whether the job would never start again if it were requeued while it still holds a lost host."""

    def requeue(self, job: str, *, if_running: bool = False) -> None:
        """End the job's run, and queue it again. Unless it is `if_running`, this revives even a cancelled job."""

    def avoid(self, job: str, hosts: Sequence[str], needed: int) -> list[str]:
        """Keep a job that waits off those of these hosts that it can do without. Returns those that are new."""

    def end_step(self, job: str, step: str) -> None:
        """Kill the step's processes on all hosts, even if the caller is one of them."""

    def cancel(self, *jobs: str) -> None:
        """End these jobs for good. One that has ended already is no error."""

    def cancel_waiting(self, name: str) -> None:
        """Cancel those of the user's jobs with this name that have not started."""


class ClusterScheduler(Protocol):
    """All that a scheduler provides. The function of the same name in `current` says what each is for."""

    def own_job(self, env: Env) -> OwnJob | None: ...

    def allocation(self, env: Env) -> Allocation | None: ...

    def queue(self, cluster: str) -> Queue: ...

    def given_hosts(self, env: Env) -> list[str]: ...

    def node_name(self, env: Env) -> str | None: ...

    def node_number(self, env: Env) -> int: ...

    def address(self, host: str) -> str: ...

    def daemon_port(self) -> int: ...

    def tasks_behind(self, program: str, env: Env) -> list[int] | None: ...

    def unused_tasks(self, env: Env) -> str | None: ...

    def holdings(self, env: Env) -> Holdings: ...

    def held_gpus(self, env: Env) -> dict[str, int]: ...

    def withholds_gpus(self, env: Env) -> bool: ...
