"""What `nodewise run` and `nw.spawn` were asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .._base import sockets
from .._base.errors import BadValue
from .._base.text import counted
from .._schedulers import current
from .._schedulers.container import Container
from .._schedulers.protocols import Allocation
from .._watch.limits import stall_limit

MOST_RANKS = 1024  # on one machine


@dataclass(frozen=True)
class Launch:
    command: Sequence[str]  # what would follow `python`
    per_node: int | None = None
    simulated: int | None = None
    restarts: int = 0
    spares: int = 0
    min_nodes: int | None = None
    stall_after: float | None = None  # infinity for `off`
    preload: Sequence[str] = ()
    log_dir: Path | None = None
    call: str | None = None  # for nw.spawn
    hosts: Sequence[str] = ()
    container: Container = Container()  # noqa: RUF009  (It is a tuple.)
    is_a_check: bool = False  # The ranks print one report, and their status 1 is its verdict.

    @property
    def pretend_nodes(self) -> int:
        """1 if this machine is not divided into any."""
        return self.simulated or 1

    def allocation(self, *, may_use_the_job: bool = True) -> Allocation | None:
        """Where the agents are to run. None for this machine."""
        if self.hosts and self.pretend_nodes > 1:
            raise BadValue(
                f"{self._spelled('simulate_nodes', self.simulated)} makes pretend nodes on this machine, so it cannot "
                "be given together with hosts. Leave one of the two out."
            )
        found = None
        if self.hosts:
            found = current.machines(self.hosts)
        elif may_use_the_job and not self.simulated:
            found = current.allocation()
        if self.container.step_options and (self.hosts or not found or not current.own_job()):
            raise BadValue(
                "--srun has options for the step of a Slurm job, and this run starts none. Use it in a job, or give "
                "--inside a command that starts the container."
            )
        return found.inside(self.container) if found else None

    def check(self, nodes: int) -> None:
        """Refuse bad values before anything starts."""
        ranks = (self.per_node or 1) * self.pretend_nodes
        if ranks > MOST_RANKS:
            raise BadValue(
                f"That is {ranks} ranks on one machine, and the limit is {MOST_RANKS}. Ask for fewer."
            )
        more = "or ask for more nodes: from Slurm, or with " + self._spelled("simulate_nodes", "K")
        if self.hosts:
            more = "or name more hosts"
        if self.spares >= nodes:
            raise BadValue(
                f"{self._spelled('spares', self.spares)} leaves no node for the ranks, since there "
                f"{'is' if nodes == 1 else 'are'} {counted(nodes, 'node')}. Lower it, {more}."
            )
        if (self.min_nodes or 1) > nodes - self.spares:
            raise BadValue(
                f"{self._spelled('min_nodes', self.min_nodes)} is more than the "
                f"{counted(nodes - self.spares, 'node')} that will hold ranks. Lower it, {more}."
            )
        # Each of these raises if its variable has a bad value.
        sockets.lost_after()
        sockets.connect_timeout()
        stall_limit(self.stall_after)

    def _spelled(self, name: str, value: object) -> str:
        return f"{name}={value}" if self.call else f"--{name.replace('_', '-')} {value}"
